"""What the GPUs say of a quiet job. It needs no stacks, so it also serves logs and a job without a probe.

A GPU that waits looks busy, so the one to suspect is the one that differs: idle or computing while the rest
spin, or spinning while the rest are idle.
"""

from collections.abc import Iterable

from ...libraries.nvidia import NO_P2P
from ...model.causes import Cause
from ...model.ranks import name_ranks
from ...model.report import Finding
from ..devices import Device, devices, name_devices, users_of
from ..job import JobIndex
from ..names import place
from . import gpu_faults
from .base import MOST_QUOTES, blame
from .gpu_faults import Hazard, as_fix

KERNEL_FIX = (
    "run with `CUDA_LAUNCH_BLOCKING=1` to see which line launches the kernel. If it is always this GPU, check "
    "`dmesg -T | grep Xid` and reset it with `sudo nvidia-smi --gpu-reset`."
)
_LINK_FIX = (
    f"{as_fix(NO_P2P)} If that cures it, check the IOMMU and ACS with `hangdog doctor`. If not, "
    "`CUDA_LAUNCH_BLOCKING=1` shows which line launches the kernel."
)
_NETWORK_FIX = "check the links between the nodes (`ibstat`, `NCCL_DEBUG=INFO`). To rule out those inside a node, "


def findings(job: JobIndex) -> list[Finding]:
    """Best first. All but a fault presume that the job is not moving, which is the caller's to judge."""
    found = devices(job)
    if fault := gpu_faults.fault(job, found):
        return [fault]
    return list(filter(None, (gpu_faults.suspected_fault(job, found), _pattern(job, found))))


def _pattern(job: JobIndex, found: list[Device]) -> Finding | None:
    spinning, idle, working = ([d for d in found if d.load == load] for load in ("spinning", "idle", "working"))
    hazards = gpu_faults.hazards(job, found)
    # Any one reading also occurs in healthy training.
    settled = job.evidence.overdue or all(len(device.looks) > 1 for device in found)
    if spinning and not idle and not working and (settled or hazards):
        return _all_spin(job, spinning, hazards)
    if hazards and (hazards[0].observed or (not found and job.evidence.overdue)) and not working:
        return _finding(job, "gpu-stuck", hazards[0].text, [], [], as_fix(hazards[0].fix), hazards)
    if not settled:
        return None
    if working:
        return _computing(job, working, spinning) if job.evidence.overdue else None
    one_process = len(users_of(found)) == 1 and all(device.users for device in found)
    if spinning and (one_process or len(spinning) == 1 < len(idle)):
        return spinning_alone(job, spinning, idle)
    return _left_waiting(job, idle, spinning) if spinning else None


def _all_spin(job: JobIndex, spinning: list[Device], hazards: list[Hazard]) -> Finding:
    if len(spinning) == 1:
        return spinning_alone(job, spinning, [])
    summary = f"{name_devices(spinning)} all spin in kernels that do not end"
    across_nodes = len({device.gpu.node for device in spinning}) > 1
    fix = _NETWORK_FIX + _LINK_FIX if across_nodes else _LINK_FIX
    if hazards:
        summary, fix = f"{summary}: {hazards[0].text}", as_fix(hazards[0].fix)
    found = _finding(job, "gpu-stuck", summary, spinning, spinning, fix, hazards)
    if found.ranks:  # any one of them can hold up the rest
        found.ranks, found.processes = [], []
    return found


def spinning_alone(job: JobIndex, spinning: list[Device], others: list[Device]) -> Finding:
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
