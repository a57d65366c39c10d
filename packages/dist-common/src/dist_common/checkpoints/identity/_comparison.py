"""How two identities differ, in words. What one of them does not know yet is not compared."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ._behaviour import behave_alike
from ._start import UNSEEDED

Facts = Mapping[str, Any]


def differences(then: Facts, now: Facts, is_final: bool) -> Iterator[str]:
    """Until `is_final`, `now` may still lack what takes a first batch."""
    for name, value in now["settings"].items():
        if then["settings"].get(name, value) != value:
            yield f"{name} was {then['settings'][name]} and is {value}"
    is_seeded = _starts_seeded(then)
    if set(then["inputs"]) != set(now["inputs"]):
        yield "only one of them has validation data"
    for name in (name for name in now["inputs"] if name in then["inputs"]):
        yield from _of_input(name, then["inputs"][name], now["inputs"][name], is_seeded, is_final)
    if then["steering"] != now["steering"]:
        yield "a schedule or callback of yours that changes the training has changed"
    if then["numbers"] != now["numbers"]:
        yield "a number or array that your own layers, losses or steps use has changed"
    elif is_final:
        alike = behave_alike(then.get("behaviour"), now.get("behaviour"))
        if alike is False or (alike is None and then["code"] != now["code"]):
            yield "your own layers, losses or steps compute something else"
    if "start" in now:
        yield from _of_start(then.get("start", {}), now["start"])


def _of_input(
    name: str, then: list[Facts], now: list[Facts], is_seeded: bool, is_final: bool
) -> Iterator[str]:
    if len(then) != len(now):
        yield f"the {name} came in {len(then)} per_process parts and comes in {len(now)}"
        return
    for before, after in zip(then, now, strict=True):
        pairs = list(zip(before.get("first", []), after.get("first", []), strict=False))
        repeats = not (before.get("is_random") and after.get("is_random"))
        by_sample = "sample" in before and "sample" in after
        key = "sample" if by_sample else "content"
        if before["size"] != after["size"]:
            yield f"the {name} had {before['size']} and has {after['size']}"
        elif before.get(key) != after.get(key):
            yield f"the {name} has other content"
        elif by_sample or (pairs and all(one == other for one, other in pairs)):
            continue
        elif pairs and repeats:
            yield f"the {name} begins with other batches"
        elif "is_random" in after and not (pairs or is_final):
            continue  # Equal first batches may yet settle it.
        elif before.get("code") != after.get("code"):
            yield f"the code that makes the {name} has changed"
        elif is_seeded and before.get("incidental") != after.get("incidental"):
            yield f"the {name} has another order or seed"


def _of_start(then: Mapping[str, str], now: Mapping[str, str]) -> Iterator[str]:
    for name in {**then, **now}:
        before, after = then.get(name, "nothing"), now.get(name, "nothing")
        old, new = _parts_of(before), _parts_of(after)
        if any(old.get(key, value) != value for key, value in new.items()):
            yield f"{name} started from {before} and starts from {after}"
            return


def _parts_of(origin: str) -> dict[str, str]:
    """An initializer's settings, to which a release of Keras may add, and the text around them."""
    settings = origin[origin.find("(") + 1 : max(0, origin.rfind(")"))]
    around = origin.replace(f"({settings})", "()")
    return {"": around} | dict(re.findall(r"(\w+)=(.*?)(?=, \w+=|$)", settings))


def is_reproducible(facts: Facts) -> bool:
    """Whether doing the same work again gives the same result."""
    parts = (part for found in facts["inputs"].values() for part in found)
    return _starts_seeded(facts) and not any(part.get("is_random") for part in parts)


def _starts_seeded(facts: Facts) -> bool:
    return not any(origin.endswith(UNSEEDED) for origin in facts.get("start", {}).values())
