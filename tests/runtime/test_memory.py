import resource
from types import SimpleNamespace

import pytest

from jaxattn.runtime.memory import available_memory

TERABYTE = 10**12


@pytest.fixture(autouse=True)
def roomy_machine(monkeypatch):
    free = SimpleNamespace(available=TERABYTE)
    used = SimpleNamespace(rss=100, vms=400)
    monkeypatch.setattr("psutil.virtual_memory", lambda: free)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: used)


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        (None, {}, TERABYTE),
        ("0::/", {"memory.max": "max"}, TERABYTE),
        ("0::/", {"memory.max": "5000"}, 4900),
        ("0::/job/task", {"job/memory.max": "3000", "job/task/memory.max": "max"}, 2900),
        ("0::/job", {"other/memory.max": "3000"}, TERABYTE),
        ("4:memory:/job\n3:cpu:/\n0::/", {"memory/job/memory.limit_in_bytes": "2000"}, 1900),
    ],
)
def test_the_tightest_limit_above_this_process_counts(tmp_path, membership, limits, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    if membership:
        files["proc/self/cgroup"] = membership
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == expected


def test_ulimit_counts_the_address_space_that_is_taken(tmp_path, monkeypatch):
    limits = {resource.RLIMIT_AS: (9000, -1)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (-1, -1)))
    assert available_memory(tmp_path) == 8600
