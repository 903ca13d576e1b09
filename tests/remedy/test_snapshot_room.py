"""Snapshots are taken only if all ranks of the node fit in its memory, whatever started them and limits them."""

import os

import pytest

from hangdog.remedy.state.save import snapshot_room

MB = 1 << 20


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x16),6"}, 6),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x16)", "LOCAL_WORLD_SIZE": "8"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
    ],
    ids=str,
)
def test_a_launchers_ranks_are_counted(tmp_path, monkeypatch, variables, ranks):
    monkeypatch.setattr(os, "environ", variables)
    assert snapshot_room.ranks_on_node(tmp_path) == ranks


def test_spawned_ranks_are_counted_by_their_journals(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(snapshot_room, "_free_memory", lambda: 3 * MB)
    for pid in (os.getpid(), 1 << 30):  # The second is of an earlier attempt.
        (tmp_path / f"{pid}.journal").touch()
    snapshot_room.check_room(tmp_path, 2 * MB)
    (tmp_path / f"{os.getppid()}.journal").touch()
    with pytest.raises(OSError, match="they need 4 MB on this node"):
        snapshot_room.check_room(tmp_path, 2 * MB)


@pytest.mark.parametrize(
    ("line", "limit", "used"),
    [
        ("0::/job/step", "job/memory.max", "anon {0}\nshmem {0}\nfile 9999999"),
        ("7:memory:/job/step", "memory/job/memory.limit_in_bytes", "total_rss {0}\ntotal_shmem {0}"),
    ],
)
def test_a_limit_on_any_cgroup_above_counts(tmp_path, line, limit, used):
    files = {"proc/meminfo": "MemAvailable: 1000000 kB", "proc/self/cgroup": f"3:cpu,cpuacct:/job\n{line}"}
    files[f"sys/fs/cgroup/{limit}"] = str(100 * MB)
    files[f"sys/fs/cgroup/{os.path.dirname(limit)}/memory.stat"] = used.format(20 * MB)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert snapshot_room._free_memory(tmp_path) == 60 * MB
