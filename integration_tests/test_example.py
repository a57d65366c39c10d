"""The README's example, as a user runs it."""

import re
from pathlib import Path

from .harness import run_python

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "digits.py"


def test_digits_reach_95_percent(request, replicas):
    device = request.config.getoption("device")
    output = run_python(EXAMPLE, "--device", device, "--devices", replicas).stdout
    assert f"on {replicas} {device.upper()}" in output
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) >= 95
    assert re.search(r"Time taken: [\d.]+ seconds", output)
