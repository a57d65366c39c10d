"""Connects this process's JAX to the others'."""

from ._join import (
    connect_processes,
    join,
    place_value,
    read_whole,
    start_gloo_as_batch,
    write_own_copy,
)
