"""What `memory_limit` takes, and what a host has."""

import psutil
import pytest
from dist_common.detection import host_memory
from dist_common.planning import Request


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *(("12GB", 12e9), (" 11.5 GiB ", 11.5 * 2**30), ("16g", 16e9), ("512Mi", 2**29)),
        *(("2e9", 2e9), (4e9, 4e9), ("8_000_000 bytes", 8e6), (".5 tb", 5e11), (4096, 4096)),
    ],
)
def test_sizes_as_people_write_them(typed, size):
    assert Request(memory_limit=typed).memory_limit == size


@pytest.mark.parametrize("typed", [16, 0.9, "80%", "-1GB", "GB", "1,5GB", True, float("inf"), ""])
def test_what_is_no_size_is_refused(typed):
    with pytest.raises(ValueError, match=r"memory_limit=.* is no amount of memory.*'12GB'"):
        Request(memory_limit=typed)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/task",
            {
                "job/task/memory.max": "max",
                "job/memory.max": 9000,
                "job/memory.current": 5000,
                "job/memory.stat": "anon 1\ninactive_file 2000",
            },
        ),
        (
            "4:memory:/docker/unseen",
            {
                "memory/memory.limit_in_bytes": 9000,
                "memory/memory.usage_in_bytes": 5000,
                "memory/memory.stat": "total_inactive_file 2000",
            },
        ),
    ],
)
def test_a_container_or_job_bounds_the_hosts_memory(line, files, tmp_path):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": f"2:cpu:/\n{line}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert host_memory(tmp_path) == (6000, 9000 + psutil.swap_memory().total)
