"""What the kernel or the scheduler says went wrong on a node."""

import re

from ...model.events import KernelStall, OomKill, TaskExit
from ...model.report import Finding
from ...model.units import size
from ..job import JobIndex
from .base import MEMORY_FIX, quoting

_OF_A_JOB = re.compile(r"python|pt_|torch|ray::|^$")


def out_of_memory(job: JobIndex, waits: list[Finding]) -> Finding | None:
    """A kill whose victim the log does not follow. If the others wait for a silent rank, that is the one."""
    pids = {process.pid for process in job.now.processes}
    kills = [e for e in job.evidence.events if isinstance(e, OomKill) and (_OF_A_JOB.match(e.name) or e.pid in pids)]
    tasks = [event for event in job.evidence.events if isinstance(event, TaskExit) and event.out_of_memory]
    if not kills and not tasks:
        return None
    kill = kills[0] if kills else OomKill()
    victim = "a loader worker" if kill.name == "pt_data_worker" else "a process of the job"
    summary = f"memory ran out, and the kernel killed {victim}{f' (pid {kill.pid})' if kill.pid else ''}"
    evidence = [f"the limit was {size(kill.limit)}" if kill.limit else None, "whatever waits for it is a victim"]
    found = quoting(job, "resource-exhausted", summary, [*kills[:2], *tasks[:1]], evidence, MEMORY_FIX)
    silent = [rank for each in waits[:1] if each.cause == "unknown" for rank in each.ranks]
    found.ranks = silent if kill.rank is None else [kill.rank]
    return found


def stall(job: JobIndex) -> Finding | None:
    stalls = [event for event in job.evidence.events if isinstance(event, KernelStall)]
    down = [each for each in stalls if each.kind == "file-server" and not each.ended]
    mended = max((each.time for each in stalls if each.ended and each.subsystem), default=float("-inf"))
    tasks = [each for each in stalls if each.kind == "task" and (each.subsystem != "file-system" or each.time > mended)]
    evidence = [f"the kernel reports {each.name} (pid {each.pid}) as stuck" for each in tasks[:2]]
    if in_driver := [each for each in tasks if each.subsystem == "gpu"]:
        fix = "no signal ends such a process: reboot the node, and look for `Xid` in `dmesg -T`."
        return quoting(job, "gpu-stuck", f"{in_driver[0].name} is stuck in the GPU driver", in_driver, evidence, fix)
    tasks = [each for each in tasks if each.subsystem or _OF_A_JOB.match(each.name)]
    if down:
        summary = f"the file server {down[0].name} does not answer"
        fix = "the job goes on once the server is back: tell whoever runs it. A local copy of the data avoids it."
        return quoting(job, "blocked-io", summary, [*down, *tasks], evidence or [summary], fix)
    if tasks:
        summary = f"{tasks[0].name} is stuck in {'a file system' if tasks[0].subsystem else 'the kernel'}"
        fix = f"`sudo cat /proc/{tasks[0].pid}/stack` shows where; check the storage that the job reads and writes."
        return quoting(job, "blocked-io" if tasks[0].subsystem else "unknown", summary, tasks, evidence, fix)
    if links := [each for each in stalls if each.kind == "link" and not each.ended]:
        summary = f"the link {links[0].name} went down{f' on {links[0].node}' if links[0].node else ''}"
        fix = "check its cable and its port on the switch (`ibstat`, `ip link`), and restart without that node."
        return quoting(job, "network-unreachable", summary, links, ["the kernel does not say that it came back"], fix)
    return None
