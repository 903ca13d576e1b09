"""What the kernel or the scheduler says went wrong on a node."""

from collections.abc import Iterator

from ...libraries import torch_core, torch_data
from ...model.events import KernelStall, OomKill, TaskExit
from ...model.units import size
from .base import Candidate, Tier, from_events
from .context import RuleContext
from .faults import OUT_OF_MEMORY


def _could_be_the_jobs(name: str) -> bool:
    return not name or name.startswith(torch_core.PROCESS_NAMES)


def out_of_memory(context: RuleContext) -> Iterator[Candidate]:
    """A kill whose victim was not followed. If the others wait for a silent rank, that is the one.

    Where every process is followed, the waits lead to a victim that mattered, and any other is only an aside.
    """
    pids = {process.pid for process in context.job.now.processes}
    kills = [each for each in context.events(OomKill) if _could_be_the_jobs(each.name) or each.pid in pids]
    tasks = [each for each in context.events(TaskExit) if each.out_of_memory]
    if not kills and not tasks:
        return
    kill = kills[0] if kills else OomKill()
    victim = "a loader worker" if kill.name == torch_data.WORKER_NAME else "a process of the job"
    summary = f"memory ran out, and the kernel killed {victim}{f' (pid {kill.pid})' if kill.pid else ''}"
    evidence = [f"the limit was {size(kill.limit)}" if kill.limit else None, "whatever waits for it is a victim"]
    ranks = context.silent if kill.rank is None else [kill.rank]
    found = from_events("resource-exhausted", summary, [*kills[:2], *tasks[:1]], evidence, torch_data.MEMORY_FIX, ranks)
    yield Candidate(Tier.ASIDE if context.job.evidence.lists_processes else Tier.FAILURE, found, OUT_OF_MEMORY)


def kernel_stall(context: RuleContext) -> Iterator[Candidate]:
    """A task that is stuck in the kernel, or a file server that does not answer."""
    stalls = context.events(KernelStall)
    down = [each for each in stalls if each.kind == "file-server" and not each.ended]
    tasks = _stuck_tasks(stalls)
    evidence = [f"the kernel reports {each.name} (pid {each.pid}) as stuck" for each in tasks[:2]]
    if in_driver := [each for each in tasks if each.subsystem == "gpu"]:
        summary = f"{in_driver[0].name} is stuck in the GPU driver"
        fix = "no signal ends such a process: reboot the node, and look for `Xid` in `dmesg -T`."
        yield Candidate(Tier.CIRCUMSTANCE, from_events("gpu-stuck", summary, in_driver, evidence, fix))
    if down:
        summary = f"the file server {down[0].name} does not answer"
        fix = "the job goes on once the server is back: tell whoever runs it. A local copy of the data avoids it."
        yield Candidate(
            Tier.CIRCUMSTANCE, from_events("blocked-io", summary, [*down, *tasks], evidence or [summary], fix)
        )
    for task in tasks[:1]:
        summary = f"{task.name} is stuck in {'a file system' if task.subsystem else 'the kernel'}"
        fix = f"`sudo cat /proc/{task.pid}/stack` shows where; check the storage that the job reads and writes."
        found = from_events("blocked-io" if task.subsystem else "unknown", summary, tasks, evidence, fix)
        yield Candidate(Tier.CIRCUMSTANCE if task.subsystem else Tier.POSITION, found)


def _stuck_tasks(stalls: list[KernelStall]) -> list[KernelStall]:
    mended = max((each.time for each in stalls if each.ended and each.subsystem), default=float("-inf"))
    tasks = (each for each in stalls if each.kind == "task" and (each.subsystem or _could_be_the_jobs(each.name)))
    return [each for each in tasks if each.subsystem != "file-system" or each.time > mended]


def link_down(context: RuleContext) -> Iterator[Candidate]:
    if links := [each for each in context.events(KernelStall) if each.kind == "link" and not each.ended]:
        summary = f"the link {links[0].name} went down{f' on {links[0].node}' if links[0].node else ''}"
        fix = "check its cable and its port on the switch (`ibstat`, `ip link`), and restart without that node."
        evidence = ["the kernel does not say that it came back"]
        yield Candidate(Tier.CIRCUMSTANCE, from_events("network-unreachable", summary, links, evidence, fix))
