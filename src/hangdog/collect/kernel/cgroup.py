"""Reads the memory and CPU that a process's cgroups allow, under v1, v2 or a mix. Nothing here raises."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .machine import ROOT, read_text

_NO_LIMIT = 1 << 62  # v1 writes "none" as a number near 2**63
# Shared memory is on the anonymous lists, so it stays counted.
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")


class Memory(NamedTuple):
    limit: int | None  # bytes; the lowest of the group's and its ancestors'
    used: int  # by the group that has that limit, without the cache that the kernel can drop
    oom_kills: int | None  # in the process's own group, since it was made


def memory(pid: int, root: Path = ROOT) -> Memory | None:
    """Return a process's tightest cgroup memory limit and its usage, or None if it is gone or not accounted."""
    levels = [level for folder in _folders(pid, "memory", root) if (level := _memory_of(folder))]
    if not levels:
        return None
    # Of equal limits the outermost is reached first, since it counts the most.
    tightest = min(
        (level for level in reversed(levels) if level.limit), key=lambda level: level.limit or 0, default=None
    )
    return (tightest or levels[0])._replace(oom_kills=levels[0].oom_kills)


def cpu_quota(pid: int, root: Path = ROOT) -> float | None:
    """Return the lowest CPU quota on a process, in cores, or None if it has none."""
    quotas = []
    for folder in _folders(pid, "cpu", root):
        v2 = read_text(folder / "cpu.max").split()
        quota, period = v2 or (read_text(folder / "cpu.cfs_quota_us"), read_text(folder / "cpu.cfs_period_us"))
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _memory_of(folder: Path) -> Memory | None:
    """Return the memory limit and use of the cgroup in a folder, or None if it has no memory controller."""
    stat = _counters(folder / "memory.stat")
    reclaimable: tuple[str, ...]
    if usage := read_text(folder / "memory.current"):
        limit_file, events_file, reclaimable = "memory.max", "memory.events", _RECLAIMABLE_V2
    elif usage := read_text(folder / "memory.usage_in_bytes"):
        limit_file, events_file, reclaimable = "memory.limit_in_bytes", "memory.oom_control", _RECLAIMABLE_V1
    else:
        return None
    own = read_text(folder / limit_file)
    # v1 also tells of ancestors that a container cannot see.
    limit = min(int(own) if own.isdigit() else _NO_LIMIT, stat.get("hierarchical_memory_limit", _NO_LIMIT))
    return Memory(
        limit=limit if limit < _NO_LIMIT else None,
        used=max(int(usage) - sum(stat.get(name, 0) for name in reclaimable), 0),
        oom_kills=_counters(folder / events_file).get("oom_kill"),
    )


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in read_text(path).splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdigit()}


def _folders(pid: int, controller: str, root: Path) -> list[Path]:
    """Return the folders of the process's cgroup and of each ancestor that is mounted here, innermost first."""
    groups = {}
    for line in read_text(root / f"proc/{pid}/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        groups.update(dict.fromkeys(names.split(","), PurePosixPath(path)))
    v1 = controller in groups
    group = groups.get(controller if v1 else "")
    if not group or ".." in group.parts:  # outside our cgroup namespace
        return []
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        fields, _, rest = line.partition(" - ")
        top, mount = fields.split(" ")[3:5]
        kind, *_, options = rest.split(" ")
        wanted = kind == "cgroup" and controller in options.split(",") if v1 else kind == "cgroup2"
        if wanted and group.is_relative_to(top):
            inner = group.relative_to(top)
            return [root / mount.lstrip("/") / level for level in (inner, *inner.parents)]
    return []
