"""Everything that can be known without starting a framework."""

from dataclasses import dataclass

from ._hardware import Hardware, detect_hardware


@dataclass(frozen=True)
class Facts:
    hardware: Hardware


def detect() -> Facts:
    return Facts(detect_hardware())
