import errno
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from dist_common import _checkpoint_files
from dist_common._checkpoint_files import CheckpointFiles
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.fixture
def files(tmp_path):
    files = CheckpointFiles(tmp_path, 0)
    assert files.open() is None
    for step in range(1, 6):
        files.write({"step": step, "weights": np.full(1000, step, ml_dtypes.bfloat16)})
    return files


def checkpoints(folder):
    return sorted(folder.glob("*.ckpt"))


def test_the_last_three_are_kept_and_other_files_are_left(files, tmp_path):
    foreign = [
        tmp_path / name for name in ("notes.txt", "fit-0000-best.ckpt.bak", "fit-0000-1.npy")
    ]
    for path in foreign:
        path.touch()
    files.write({"step": 6})
    assert [path.name for path in checkpoints(tmp_path)] == [
        f"fit-0000-00000{n}.ckpt" for n in (4, 5, 6)
    ]
    assert all(path.exists() for path in foreign)
    assert CheckpointFiles(tmp_path, 1).open() is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:1500] + bytes([data[1500] ^ 1]) + data[1501:],
    ],
)
def test_a_damaged_checkpoint_falls_back_and_says_so(damage, files, tmp_path, caplog):
    newest = checkpoints(tmp_path)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    content = files.open()
    assert content["step"] == 4
    assert content["weights"].dtype == ml_dtypes.bfloat16
    assert f"{newest.name} is damaged" in caplog.text


def test_training_never_starts_over_in_silence(files, tmp_path):
    for path in checkpoints(tmp_path):
        path.write_bytes(b"")
    with pytest.raises(RuntimeError, match=r"No checkpoint in .* can be read"):
        files.open()


def test_a_full_disk_leaves_the_earlier_ones_whole(files, tmp_path, monkeypatch):
    def fill_up(member, array, **options):
        member.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = sorted(tmp_path.iterdir())
    monkeypatch.setattr(np.lib.format, "write_array", fill_up)
    with pytest.raises(OSError, match="No space"):
        files.write({"weights": np.ones(3)})
    assert sorted(tmp_path.iterdir()) == before
    assert files.open()["step"] == 5


def test_a_later_format_is_refused(files, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(_checkpoint_files, "FORMAT_VERSION", 99)
        files.write({})
    with pytest.raises(RuntimeError, match="format version 99"):
        files.open()


def test_pickles_are_neither_written_nor_read(files, tmp_path, caplog):
    with pytest.raises(TypeError, match="cannot go into a checkpoint"):
        files.write({"state": np.array([object()])})
    with zipfile.ZipFile(checkpoints(tmp_path)[-1], "w") as archive:
        archive.writestr("manifest.json", '{"version": 1, "content": {"array": [0, null]}}')
        with archive.open("0.npy", "w") as member:
            np.save(member, np.array([{}]), allow_pickle=True)
    assert files.open()["step"] == 4
    assert "allow_pickle" in caplog.text


def test_a_folder_in_use_is_refused(files, tmp_path):
    code = (
        "import pathlib, sys; from dist_common._checkpoint_files import CheckpointFiles;"
        "CheckpointFiles(pathlib.Path(sys.argv[1]), 0).open()"
    )
    other_run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True)
    assert b"is in use by another run" in other_run.stderr


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
nested = st.recursive(
    plain,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(nested)
def test_any_state_comes_back_as_it_was(tmp_path_factory, state):
    files = CheckpointFiles(tmp_path_factory.mktemp("states"), 0)
    files.write({"state": state})
    assert files.open() == {"state": state}
