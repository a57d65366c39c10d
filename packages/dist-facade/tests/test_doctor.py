"""The command, where no backend is installed."""

import json
import os
import subprocess
import sys

import pytest


def keras_dist(*arguments, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "dist_facade", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_problems_are_named_without_a_framework_or_a_secret():
    config = {"cluster": {"worker": ["me:hunter22@host"]}, "task": {"type": "worker"}}
    environment = {"TF_CONFIG": json.dumps(config), "KERAS_BACKEND": "[b]s3cr3t-value"}
    environment["API_KEY"] = "s3cr3t-value"
    table, data = (keras_dist("doctor", *form, **environment) for form in ([], ["--json"]))
    backend, cluster = json.loads(data.stdout)["problems"]
    assert backend.startswith("KERAS_BACKEND='[b]***', which keras-dist does not support")
    assert cluster.startswith("TF_CONFIG holds '***@host'")
    assert backend in table.stdout
    assert "cores" in table.stdout
    imported = {line.split("|")[-1].strip() for line in table.stderr.splitlines()}
    assert not imported & {"jax", "keras", "tensorflow"}
    assert table.returncode == data.returncode == 1


@pytest.mark.parametrize("command", [[], ["launch"], ["doctor"], ["check"]])
def test_help_has_examples(command):
    assert "Examples:\n" in keras_dist(*command, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["doctor", "--device", "gpus"], "device='gpus' is unknown"),
        (["check", "absent.py"], "There is no file 'absent.py'"),
        (["check", "--backend", "torch", __file__], "--backend='torch' is unknown"),
    ],
)
def test_bad_arguments(arguments, message):
    finished = keras_dist(*arguments)
    assert message in finished.stderr
    assert finished.returncode == 2
