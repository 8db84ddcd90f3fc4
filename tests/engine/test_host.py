"""Limits as the kernel shows them, in both versions of cgroups."""

from types import SimpleNamespace

import psutil
import pytest

from trueodds.engine import host

GIB = 2**30
V1 = "9:name=systemd:/elsewhere\n4:memory:/pod/my app\n2:cpu,cpuacct:/pod/my app\n0::/elsewhere\n"
V2 = "0::/pod/my app\n"
V1_UNLIMITED = 2**63 - 4096


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A machine of 32 cores and 100 GiB, on which this process holds 1 GiB and maps 2 GiB of files."""
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=3 * GIB, shared=2 * GIB))

    def write(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


@pytest.mark.parametrize(
    ("membership", "files", "gibibytes"),
    [
        (V2, {"pod/my app/memory.max": "max", "pod/my app/memory.high": "max"}, 100),
        (V2, {"pod/my app/memory.max": 8 * GIB}, 7),
        (V2, {"pod/my app/memory.max": 8 * GIB, "pod/my app/memory.high": 6 * GIB}, 5),
        # A neighbour in the pod holds 3 GiB, and 2 GiB are page cache.
        (
            V2,
            {
                "pod/memory.max": 8 * GIB,
                "pod/memory.current": 6 * GIB,
                "pod/memory.stat": f"anon {4 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
            },
            4,
        ),
        (V1, {"memory/pod/my app/memory.limit_in_bytes": 8 * GIB, "memory/memory.limit_in_bytes": V1_UNLIMITED}, 7),
        (
            V1,
            {
                "memory/pod/my app/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/pod/memory.limit_in_bytes": 8 * GIB,
                "memory/pod/memory.usage_in_bytes": 6 * GIB,
                "memory/pod/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
            },
            4,
        ),
        ("", {"memory.max": 8 * GIB}, 7),
        ("", {"memory/memory.limit_in_bytes": 8 * GIB}, 7),
        # In a container, its own group is mounted as the root.
        (V1, {"memory/memory.limit_in_bytes": 8 * GIB}, 7),
        (V1, {"memory/memory.stat": f"hierarchical_memory_limit {8 * GIB}"}, 7),
    ],
)
def test_every_memory_limit_counts(cgroups, membership, files, gibibytes):
    cgroups(membership, files)
    assert host.free_memory() == gibibytes * GIB
    assert host.free_memory(own_limit=3 * GIB) == 2 * GIB


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"pod/cpu.max": "350000 100000", "pod/my app/cpu.max": "max 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": 350000, "cpu/cpu.cfs_period_us": 100000}, 3),
        (V1, {"cpu/pod/cpu.cfs_quota_us": 50000, "cpu/pod/cpu.cfs_period_us": 100000}, 1),
        (V1, {"cpu/pod/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_period_us": 100000}, 32),
    ],
)
def test_every_quota_of_cores_counts(cgroups, membership, files, cores):
    cgroups(membership, files)
    assert host.usable_cores() == cores
