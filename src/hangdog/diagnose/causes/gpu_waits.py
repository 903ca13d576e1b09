"""Weighs what the graph found against what the GPUs and NCCL say."""

from ...model.events import NcclOutlier
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..devices import Device, devices
from ..job import Actor, JobIndex
from ..names import at, distinct, place, process_name, sentence
from ..proof.graph import Graph
from . import gpu, gpu_faults
from .base import blame

MOST_OUTLIERS_TOLD = 3
_OUTLIERS = {"behind": "has launched fewer collectives than the others", "unresponsive": "does not answer"}


def weigh(job: JobIndex, graph: Graph, found: list[Finding]) -> list[Finding]:
    own, told = devices(job), gpu.findings(job)
    on_kernel = [root for root in job.roots if graph.waits[root].kind == "gpu"]
    if not (own or told or on_kernel):
        return found
    sound = [each for each in found if not _misled(job, each, own, on_kernel)]
    firm = [each for each in sound if each.cause != "unknown"]
    if told and told[0].cause == "gpu-fault" and (not firm or gpu_faults.fault(job, own)):
        return [told[0], *firm]
    # Whoever the graph has traced on the CPU side says more than that its GPU is idle.
    if traced := firm or [each for each in sound if each.processes and each.locations and not on_kernel]:
        idle = [device for device in _used_by(own, _processes(job, traced[0])) if device.load == "idle"]
        if idle and any(device.load == "spinning" for device in own):
            traced[0].evidence.append(sentence(f"{idle[0].name} is idle while others spin, waiting for it"))
        return [*traced, *(each for each in sound if each not in traced)]
    best = _own_kernel(job, on_kernel, own) or next(iter(told or sound), None) or _unseen_kernel(job, on_kernel)
    if best is None:
        return found
    calls = (graph.waits[root].operation for root in job.roots if not best.ranks)
    issued = [each for call in calls if call for each in place(job, call.stack, f"{call.name} was issued here")]
    best.locations = distinct([*issued, *best.locations, *(each for other in sound for each in other.locations)])
    if issued:
        best.evidence += [line for each in sound if each is not best for line in each.evidence]
    _add_outliers(job, best)
    return [best]


def _processes(job: JobIndex, finding: Finding) -> list[Process]:
    return [process for each in finding.processes if (process := job.processes.get(each.key))]


def _used_by(own: list[Device], processes: list[Process]) -> list[Device]:
    wanted = set(map(id, processes))
    return [device for device in own if any(id(user) in wanted for user in device.users)]


def _misled(job: JobIndex, finding: Finding, own: list[Device], on_kernel: list[Actor]) -> bool:
    """Ranks stop on different lines for one collective, and a thread that waits for a GPU seems to run."""
    if finding.cause in ("busy-loop", "unknown"):
        away = [process for process in _processes(job, finding) if not _runs_python(job.main(process))]
        # On a GPU that ranks share, the kernel may be another rank's, waiting for this one.
        unshared = (device for device in _used_by(own, away) if sum(u.rank is not None for u in device.users) < 2)
        return any(device.load in ("spinning", "working") for device in unshared)
    return bool(on_kernel) and finding.cause == "collective-mismatch"


def _runs_python(main: Actor) -> bool:
    return main.thread.native_call is not None and not main.thread.native_call.seconds


def _own_kernel(job: JobIndex, on_kernel: list[Actor], own: list[Device]) -> Finding | None:
    """All GPUs spin, but the recorder shows that these ranks, unlike the rest, are in no collective."""
    theirs = _used_by(own, [root.process for root in on_kernel if any(m.recorded for m in root.process.memberships)])
    if not theirs or len(on_kernel) == len(job.roots) or any(device.load != "spinning" for device in theirs):
        return None
    found = gpu.spinning_alone(job, theirs, [])
    found.evidence.append(f"No collective is unfinished on {name_ranks(found.ranks)}, so the kernel is not NCCL's.")
    return found


def _unseen_kernel(job: JobIndex, on_kernel: list[Actor]) -> Finding | None:
    if not on_kernel:
        return None
    first = on_kernel[0]
    summary = f"{process_name(job, first.process)} waits for its GPU{at(first.thread.stack)}"
    evidence = ["the driver's readings do not show whether the GPU computes or only spins"]
    return blame(job, "unknown", summary, [first.process], place(job, first.thread.stack), evidence, gpu.KERNEL_FIX)


def _add_outliers(job: JobIndex, finding: Finding) -> None:
    outliers = [event for event in job.evidence.events if isinstance(event, NcclOutlier)]
    finding.evidence += [
        f"NCCL says that process {each.pid} on {each.address} {_OUTLIERS[each.kind]}."
        for each in list({(each.pid, each.address): each for each in outliers}.values())[:MOST_OUTLIERS_TOLD]
    ]
    # NCCL names nodes by address, so a pid has to be unique among the ranks to name one.
    named = [[p for p in job.ranks.values() if p.pid == each.pid] for each in outliers]
    if not finding.ranks and (culprits := list({id(each[0]): each[0] for each in named if len(each) == 1}.values())):
        blamed = blame(job, finding.cause, finding.summary, culprits, [], [], finding.fix)
        finding.ranks, finding.processes = blamed.ranks, blamed.processes
