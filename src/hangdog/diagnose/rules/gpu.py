"""Diagnoses a quiet job from its GPUs' readings. It needs no stacks, so it also serves logs.

A GPU that waits looks busy, so the one to suspect is the one that differs: idle or computing while the rest
spin, or spinning while the rest are idle.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from ...libraries import backend_named
from ...libraries.nvidia import KERNEL_FIX, NO_P2P
from ...model.causes import Cause
from ...model.events import NcclOutlier
from ...model.processes import Process
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..devices import Device, name_devices, users_of
from ..job import JobIndex
from ..wording.names import at, distinct, place, process_name, ranks_name
from . import gpu_faults
from .base import MOST_QUOTES, Candidate, Tier, blame
from .calls import call_site
from .context import RuleContext
from .gpu_faults import Hazard, as_fix

MOST_OUTLIERS_TOLD = 3

_OUTLIERS = {"behind": "has launched fewer collectives than the others", "unresponsive": "does not answer"}
_LINK_FIX = (
    f"{as_fix(NO_P2P)} If that cures it, check the IOMMU and ACS with `hangdog doctor`. If not, "
    "`CUDA_LAUNCH_BLOCKING=1` shows which line launches the kernel."
)
_SPINNING_FIX = "a thread that waits for its GPU also uses the CPU, and `nvidia-smi` tells the two apart. Or, {}"
_RECORDER_FIX = "compare the ranks' stacks, and let `hangdog doctor` say why the Flight Recorder cannot be read."
_NETWORK_FIX = "check the links between the nodes (`ibstat`, `NCCL_DEBUG=INFO`). To rule out those inside a node, "


def left_behind(context: RuleContext) -> Iterator[Candidate]:
    """Find a rank whose GPU is stuck in a collective that the other ranks have already finished."""
    job, waits = context.job, context.graph.waits
    queued = (root for root in context.waiting if waits[root].on_gpu and not context.proved)
    behind = [root for root in queued if any(waits[gate].kind == "gpu" for gate in waits[root].owners)]
    if behind and not any(device.load == "working" for root in behind for device in context.devices_of(root.process)):
        first, culprits = behind[0], [root.process for root in behind]
        summary = (
            f"the GPU of {ranks_name(culprits)} does not get past a collective that the other members have finished"
        )
        evidence = [f"{waits[first].what} is the oldest unfinished operation of {process_name(job, first.process)}"]
        locations = place(job, call_site(first, waits[first]), "issued here")
        fix = "look for an Xid in `dmesg -T` on that node, and for a CUDA error in that rank's log. " + KERNEL_FIX
        found = blame(job, "gpu-stuck", summary, culprits, locations, evidence, fix)
        found.is_nodes_fault = "if-it-recurs"
        yield Candidate(Tier.LIKELY, found)


def pattern(context: RuleContext) -> Iterator[Candidate]:
    """Yield a finding from which GPUs busy-wait, idle or compute, or else one that says a thread waits for its GPU."""
    if found := _own_kernel(context) or _by_readings(context) or _awaits_gpu(context):
        yield _offer(context, found)


def _own_kernel(context: RuleContext) -> Finding | None:
    """Return a finding against ranks whose GPUs busy-wait outside any collective, unlike the rest, or None."""
    job = context.job
    seen = (root.process for root in context.on_kernel if not _lacks_records(job, root.process))
    recorded = (process for process in seen if any(each.recorded for each in process.memberships))
    theirs = list({id(device): device for process in recorded for device in context.devices_of(process)}.values())
    if not theirs or len(context.on_kernel) == len(job.roots) or any(each.load != "spinning" for each in theirs):
        return None
    found = _spinning_alone(job, theirs, [])
    found.evidence.append(
        f"No recorded collective is unfinished on {name_ranks(found.ranks)}, so the kernel is the job's own, "
        "unless a CUDA graph replays a collective."
    )
    return found


def _by_readings(context: RuleContext) -> Finding | None:
    """Return a finding based on the GPUs' utilisation and power, or on known bad drivers and settings, or None.

    With no GPU to read, drivers and settings count only if no rank stands out.
    """
    job = context.job
    if job.evidence.exit_status is not None or (not job.now.gpus and (context.not_in_collective or context.silent)):
        return None
    found = _by_load(job, context.devices)
    if found and found.cause == "unknown" and context.has_ended:
        found.fix = context.next_step()
    if found and found.cause == "gpu-stuck" and any(_lacks_records(job, each) for each in job.ranks.values()):
        found.cause, found.ranks, found.processes, found.fix = "unknown", [], [], _RECORDER_FIX
        found.evidence.append("Ranks in different collectives look the same, and their calls could not be seen.")
    return found


def _awaits_gpu(context: RuleContext) -> Finding | None:
    job, waiters = context.job, context.on_kernel or list(filter(context.may_await_gpu, context.not_in_collective))
    if not waiters or (context.only_waits and not context.calls_mismatch):
        return None
    process, stack = waiters[0].process, waiters[0].thread.stack
    summary = (
        f"{process_name(job, process)} {'waits' if context.on_kernel else 'may be waiting'} for its GPU{at(stack)}"
    )
    evidence = ["the driver's readings do not show whether the GPU computes or only spins"]
    fix = KERNEL_FIX if job.evidence.has_kernel_state else _SPINNING_FIX.format(context.next_step())
    return blame(job, "unknown", summary, [process], place(job, stack, depth=2), evidence, fix)


def _lacks_records(job: JobIndex, process: Process) -> bool:
    """Return whether a process may have collectives on its GPU that the Flight Recorder did not show."""
    if process.probe == "silent" and (process.world_size or 0) > 1:
        return True
    backends = (
        backend_named(job.now.groups[each.group].backend) for each in process.memberships if each.unrecorded_because
    )
    return any(backend is None or backend.on_stream for backend in backends)


def _offer(context: RuleContext, found: Finding) -> Candidate:
    """Wrap a finding about GPUs for ranking, adding the lines that issued the collectives and NCCL's lagging ranks."""
    job = context.job
    operations = (call.wait.operation for call in context.calls if not found.ranks)
    issued = [each for op in operations if op for each in place(job, op.stack, f"{op.name} was issued here")]
    called_at = [each for call in context.calls[-1:] for each in place(job, call.stack)]
    found.locations = distinct([*issued, *found.locations, *called_at])
    if issued and context.in_one_call:
        found.evidence.append("No rank is missing from it.")
    _add_outliers(job, found, list({(each.pid, each.address): each for each in context.events(NcclOutlier)}.values()))
    return Candidate(Tier.POSITION if found.cause == "unknown" else Tier.CIRCUMSTANCE, found)


def _add_outliers(job: JobIndex, found: Finding, outliers: list[NcclOutlier]) -> None:
    for each in outliers[:MOST_OUTLIERS_TOLD]:
        found.evidence.append(f"NCCL says that process {each.pid} on {each.address} {_OUTLIERS[each.kind]}.")
    # NCCL names nodes by address, so a pid has to be unique among the ranks to name one.
    pids = Counter(process.pid for process in job.ranks.values() if outliers and not found.ranks)
    named = {each.pid for each in outliers if pids[each.pid] == 1}
    if culprits := [process for process in job.ranks.values() if process.pid in named]:
        blamed = blame(job, found.cause, found.summary, culprits, [], [], found.fix)
        found.ranks, found.processes = blamed.ranks, blamed.processes


def _by_load(job: JobIndex, found: list[Device]) -> Finding | None:
    spinning, idle, working = ([d for d in found if d.load == load] for load in ("spinning", "idle", "working"))
    if working:
        return _computing(job, working, spinning) if job.evidence.overdue else None
    hazards = gpu_faults.hazards(job, found)
    # Any one reading also occurs in healthy training.
    settled = job.evidence.overdue or all(len(device.looks) > 1 for device in found)
    if spinning and not idle and (settled or hazards):
        return _all_spin(job, spinning, hazards)
    if hazards and (hazards[0].observed or (not found and job.evidence.overdue)):
        return _finding(job, "gpu-stuck", hazards[0].text, [], [], as_fix(hazards[0].fix), hazards)
    return _some_spin(job, spinning, idle, found) if settled and spinning else None


def _some_spin(job: JobIndex, spinning: list[Device], idle: list[Device], found: list[Device]) -> Finding:
    one_process = len(users_of(found)) == 1 and all(device.users for device in found)
    if one_process or len(spinning) == 1 < len(idle):
        return _spinning_alone(job, spinning, idle)
    return _left_waiting(job, idle, spinning)


def _all_spin(job: JobIndex, spinning: list[Device], hazards: list[Hazard]) -> Finding:
    if len(spinning) == 1:
        return _spinning_alone(job, spinning, [])
    summary = f"{name_devices(spinning)} all spin in kernels that do not end"
    across_nodes = len({device.gpu.node for device in spinning}) > 1
    fix = _NETWORK_FIX + _LINK_FIX if across_nodes else _LINK_FIX
    if hazards:
        summary, fix = f"{summary}: {hazards[0].text}", as_fix(hazards[0].fix)
    found = _finding(job, "gpu-stuck", summary, spinning, spinning, fix, hazards)
    if found.ranks:  # any one of them can hold up the rest
        found.ranks, found.processes = [], []
    return found


def _spinning_alone(job: JobIndex, spinning: list[Device], others: list[Device]) -> Finding:
    hazards = gpu_faults.hazards(job, [*spinning, *others])
    what = "spins in a kernel that does" if len(spinning) == 1 else "spin in kernels that do"
    summary = f"{_whose(job, spinning)} {what} not end"
    fix = as_fix(hazards[0].fix) if hazards else KERNEL_FIX
    return _finding(job, "gpu-stuck", summary, spinning, [*spinning[:1], *others[:1]], fix, hazards)


def _left_waiting(job: JobIndex, idle: list[Device], spinning: list[Device]) -> Finding:
    verb = "is" if len(idle) == 1 else "are"
    summary = f"{_whose(job, idle)} {verb} idle and keeping {name_devices(spinning)} waiting: the cause is on the CPU"
    user = next(iter(users_of(idle)), None)
    who = f"rank {user.rank}" if user and user.rank is not None else f"the process on {idle[0].name}"
    pid = user.pid if user and user.pid > 0 else "PID"
    fix = f"collect the Python stacks of {who} and of its loader workers: `hangdog attach {pid}` on that node."
    return _finding(job, "unknown", summary, idle, [idle[0], spinning[0]], fix)


def _computing(job: JobIndex, working: list[Device], spinning: list[Device]) -> Finding:
    summary = f"{_whose(job, working)} {'is' if len(working) == 1 else 'are'} still computing, so this may only be slow"
    fix = "if a step can take this long, raise `--stall-after`. If not, `CUDA_LAUNCH_BLOCKING=1` shows the line."
    return _finding(job, "unknown", summary, working, [working[0], *spinning[:1]], fix)


def _whose(job: JobIndex, found: list[Device]) -> str:
    ranks = {rank for user in users_of(found) if (rank := job.rank_of(user)) is not None}
    return f"{name_devices(found)} ({name_ranks(ranks)})" if ranks else name_devices(found)


def _finding(
    job: JobIndex,
    cause: Cause,
    summary: str,
    culprits: list[Device],
    shown: list[Device],
    fix: str,
    hazards: Iterable[Hazard] = (),
) -> Finding:
    users, hazards = users_of(culprits), list(hazards)
    locations = [each for user in users[:MOST_QUOTES] for each in place(job, job.main(user).thread.stack, "waits here")]
    evidence = [*(device.reading for device in shown[:2]), *(hazard.text for hazard in hazards)]
    if any(device.load == "spinning" for device in shown):
        evidence.append("full utilisation at low power is what a kernel shows that only waits")
    found = blame(job, cause, summary, users, locations, evidence, fix)
    quotes = (*(q for hazard in hazards for q in hazard.quotes), *(q for device in shown for q in device.gpu.quotes))
    found.quotes = list(dict.fromkeys(quotes))[:MOST_QUOTES]
    return found
