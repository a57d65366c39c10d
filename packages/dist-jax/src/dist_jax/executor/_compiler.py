"""XLA's compiler: JAX's persistent cache lets a second run skip it, and its uses are counted."""

import functools
import hashlib
import re
from typing import Any

import jax
from dist_common.contract import Need
from dist_common.detection import machine_key
from dist_common.verdicts import MAX_PROGRAM_BYTES, program_folder
from jax.experimental.compilation_cache import compilation_cache

_MIN_COMPILE_SECONDS = 0.03
_CALLBACK_SETTINGS = re.compile(r"(custom_call @\w*(?:callback|Inspect|CustomSPMD)\w*\(.*?\)).*")
# They quote the logs' keys, and so the automatic names of metrics.
_RESULT_NAMES = re.compile(r'jax\.result_info = "[^"]*"')


@functools.cache
def enable_compile_cache() -> None:
    if jax.config.jax_compilation_cache_dir:
        return
    # Unlike machines that share a home folder must not run each other's machine code.
    if folder := program_folder(machine_key()):
        compilation_cache.set_cache_dir(str(folder))
        jax.config.update("jax_compilation_cache_max_size", MAX_PROGRAM_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _MIN_COMPILE_SECONDS)
        compilation_cache.reset_cache()


def digest(traced: Any) -> str:
    """Of a program with its constants. Calls back into Python hold this process's addresses."""
    text = _CALLBACK_SETTINGS.sub(r"\1", traced.lower().as_text())
    return hashlib.sha256(_RESULT_NAMES.sub("", text).encode()).hexdigest()


def need_of(traced: Any, work: float) -> Need | None:
    """None where the compiler does not tell."""
    if (found := traced.lower().compile().memory_analysis()) is None:
        return None
    results = max(0, found.output_size_in_bytes - found.alias_size_in_bytes)
    fixed = found.argument_size_in_bytes + results
    return Need(fixed + found.temp_size_in_bytes, fixed, work)


class _Compilations:
    count = 0

    def __call__(self, event: str, duration_secs: float, **details: str | int) -> None:
        self.count += event == "/jax/core/compile/backend_compile_duration"


compilations = _Compilations()
jax.monitoring.register_event_duration_secs_listener(compilations)
