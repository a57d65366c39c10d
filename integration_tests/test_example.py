"""The example and the manual's snippets, as a user runs them."""

import re
from pathlib import Path

import pytest

from .harness import run_python

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "docs" / "examples" / "digits.py"


def accuracy_in(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])


@pytest.mark.fresh_process
def test_the_manuals_snippets_run(tmp_path):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    snippets = [
        s for page in pages for s in re.findall(r"(?s)```python\n(.*?)```", page.read_text())
    ]
    # The one that makes virtual devices has to be the first scope of its process.
    snippets.sort(key=lambda snippet: "num_devices" not in snippet)
    assert len(snippets) >= 5
    run_python("-c", f"for snippet in {snippets!r}: exec(snippet, {{}})", cwd=tmp_path)


def test_digits_reach_95_percent(request, replicas):
    device = request.config.getoption("device")
    output = run_python(EXAMPLE, "--device", device, "--devices", replicas).stdout
    assert f"on {replicas} {device.upper()}" in output
    assert accuracy_in(output) >= 95
    assert re.search(r"Time taken: [\d.]+ seconds", output)
