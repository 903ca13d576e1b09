"""Given one process of a job that we did not start, finds the others on this machine.

It climbs from that process for as long as the parent is part of the job, and takes everything below the top. Then it
adds what is no longer in that tree: orphaned copies that still share a pipe, and ranks whose environment names the same
job. A process group or session would not do: torchrun gives each rank its own, and a shell's holds strangers.
hangdog's own processes are no part of any job, and stand for the one that they watch.
"""

import os
import re
from functools import cached_property

import psutil

from ...libraries import cpython, is_launcher, launchers, torch_core
from ..kernel import procfs

# How `run` and `watch()` start a supervisor, by the words of a Python's command.
_RUN = re.compile(r"[^\0]*(?:\0-[^\0]*)*\0(?:[^\0]*/|-m)?hangdog\0run\0")
_BESIDE = re.compile(r"[^\0]*\0-c\0[^\0]* hangdog\.cli\.beside [^\0]*\0(?P<caller>\d+)\0")
_SIDE_PROCESS = re.compile(r"^cat\0$|/hangdog/collect/gpu/nvml_child\.py\0")


class _Process:
    """Reads facts about one process from /proc. Each file is read once, and only if it is needed."""

    def __init__(self, pid: int, stat: procfs.Stat) -> None:
        self.pid, self.stat = pid, stat

    @cached_property
    def command(self) -> str:
        return procfs.read(f"/proc/{self.pid}/cmdline") or ""

    @cached_property
    def is_python(self) -> bool:
        return is_python(self.pid)

    @cached_property
    def is_launcher(self) -> bool:
        return is_launcher(self.stat.name, self.command.split("\0"))

    @cached_property
    def is_supervisor(self) -> bool:
        return bool(_RUN.match(self.command) or _BESIDE.match(self.command)) and self.is_python

    @cached_property
    def has_torch(self) -> bool:
        return torch_core.NATIVE_LIBRARY in (procfs.read(f"/proc/{self.pid}/maps") or "")

    @cached_property
    def channels(self) -> set[str]:
        """The process's pipes and sockets, without the standard streams, which strangers share."""
        links = dict(procfs.links(f"/proc/{self.pid}"))
        standard = {links.get(fd) for fd in range(3)}
        return {target for target in links.values() if target.startswith(("pipe:", "socket:"))} - standard

    @cached_property
    def job(self) -> tuple[str, ...] | None:
        """Return a key that only the ranks of this process's distributed job share, or None if it is not a rank."""
        variables = procfs.environment(self.pid)
        for rank, names in launchers.JOB_VARIABLES:
            if all(name in variables for name in (rank, *names)) and self.is_python and self.has_torch:
                owner = re.findall(r"^Uid:\s+(\d+)", procfs.read(f"/proc/{self.pid}/status") or "", re.M)
                return (*owner, _link(f"/proc/{self.pid}/ns/net"), *(variables[name] for name in names))
        return None

    def is_copy_of(self, other: "_Process") -> bool:
        """Return whether this process looks like a fork of `other` (same command) or a multiprocessing child of it."""
        spawned = cpython.STARTED_BY_MULTIPROCESSING.search(self.command) and other.is_python
        return bool(spawned or (self.is_python and self.command and self.command == other.command))


def is_python(pid: int) -> bool:
    program = _link(f"/proc/{pid}/exe") or (procfs.read(f"/proc/{pid}/cmdline") or "").partition("\0")[0]
    return "python" in os.path.basename(program)


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


class Machine:
    """Holds this machine's process tree at one moment, and finds the processes that belong to a job."""

    def __init__(self) -> None:
        stats = ((pid, procfs.read_stat(f"/proc/{pid}")) for pid in psutil.pids() if pid != os.getpid())
        self._all = {pid: _Process(pid, stat) for pid, stat in stats if stat}
        self._above_us = {each.pid for each in psutil.Process().parents()}

    def job_of(self, pid: int) -> list[int]:
        """Return the pids of the job that process `pid` is part of, the job's first process first."""
        if pid not in self._all:
            return []
        found = dict.fromkeys(self._tree_of(self._all[pid]))
        members = [self._all[each] for each in found]
        jobs = {member.job for member in members} - {None}
        held = {channel for member in members for channel in member.channels}
        for other in self._all.values():
            if other.pid in found or other.pid in self._above_us or not other.is_python:
                continue
            orphan = any(other.is_copy_of(member) for member in members) and other.channels & held
            if orphan or (jobs and other.job in jobs):
                found |= dict.fromkeys(self._tree_of(other))
        return list(found)

    @cached_property
    def hangdogs(self) -> set[int]:
        """Return the pids of hangdog's own processes: each `hangdog run` and its helpers."""
        supervisors = [pid for pid, process in self._all.items() if process.is_supervisor]
        children = (child for pid in supervisors for child in self._children.get(pid, ()))
        return {*supervisors, *(pid for pid in children if _SIDE_PROCESS.search(self._all[pid].command))}

    def _tree_of(self, process: _Process) -> list[int]:
        """Return the pids in the process tree of this process's job, with any orphans that `hangdog run` adopted."""
        if process.pid in self.hangdogs:
            return self._job_under(process if process.is_supervisor else self._all[process.stat.parent])
        top = self._top(process)
        family = self._family(top.stat.parent if top.stat.parent in self.hangdogs else top.pid)
        watched = [pid for each in family if each in self.hangdogs for pid in self._watched_by(each)]
        return list(dict.fromkeys(watched)) or [pid for pid in family if pid not in self.hangdogs]

    def _job_under(self, supervisor: _Process) -> list[int]:
        beside = _BESIDE.match(supervisor.command)
        caller = self._all.get(int(beside["caller"])) if beside else None
        return self._tree_of(caller) if caller and not caller.is_supervisor else self._watched_by(supervisor.pid)

    def _watched_by(self, supervisor: int) -> list[int]:
        """Return the pids below a `hangdog run` process, except hangdog's own, the oldest child's subtree first."""
        children = sorted(self._children.get(supervisor, ()), key=lambda pid: self._all[pid].stat.started)
        return [pid for child in children for pid in self._family(child) if pid not in self.hangdogs]

    def shared_with_strangers(self, job: list[int]) -> set[str]:
        """Return the pipes, sockets and files that a process outside the job has open too, or may have."""
        members = set(job)
        tops = [pid for pid in job if pid in self._all and self._all[pid].stat.parent not in members]
        inherited = {target for pid in tops for fd, target in procfs.links(f"/proc/{pid}") if fd < 3}
        return inherited.union(*(procfs.channels(pid) for pid in self._all.keys() - members))

    def _family(self, top: int) -> list[int]:
        """Return a process and all its descendants."""
        found = [top]
        for pid in found:
            found += self._children.get(pid, ())
        return found

    @cached_property
    def _children(self) -> dict[int, list[int]]:
        children: dict[int, list[int]] = {}
        for process in self._all.values():
            children.setdefault(process.stat.parent, []).append(process.pid)
        return children

    def _top(self, process: _Process) -> _Process:
        """Return the highest ancestor that is part of the job, which a shell or a test harness is not."""
        while True:
            parent = self._all.get(process.stat.parent)
            while parent and parent.stat.name in launchers.WRAPPERS and parent.pid not in self._above_us:
                parent = self._all.get(parent.stat.parent)
            if parent is None or not self._works_for(process, parent):
                return process
            process = parent

    def _works_for(self, process: _Process, parent: _Process) -> bool:
        """Return whether the parent is part of the same job as the process."""
        if parent.is_supervisor:
            return False
        if process.is_copy_of(parent):
            return True
        if parent.pid in self._above_us:
            return False
        return parent.is_launcher or (
            process.stat.session == parent.stat.session and parent.is_python and parent.has_torch
        )
