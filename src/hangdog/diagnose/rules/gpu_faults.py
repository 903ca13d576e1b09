"""Finds the faults that the driver reports against a GPU, and machine settings that are known to hang one."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...libraries.nvidia import DEBUG, NO_IOMMU, REBOOT, RESET, bad_driver, meaning_of, no_acs, remedy_for
from ...model.base import Quote
from ...model.events import GpuSetup, IommuFault, Xid
from ...model.gpus import Gpu, pci_slot
from ...model.report import Finding
from ..devices import Device
from ..job import JobIndex
from ..logs.order import STALE_S, when
from ..wording.names import place
from .base import MOST_QUOTES, Candidate, Tier, blame
from .context import RuleContext

BEFORE_THE_QUIET_S = 120
RECENT_S = 3600  # where nobody counted the quiet: longer than the time-out that ends a hung job


class Hazard(NamedTuple):
    text: str
    fix: str
    quotes: tuple[Quote, ...] = ()
    observed: bool = False  # it has been seen to strike, and is not only a risk


def gpu_fault(context: RuleContext) -> Iterator[Candidate]:
    """Report a GPU that has failed by the driver's own account, does not answer, or has memory errors."""
    job, devices = context.job, context.devices
    if xids := [xid for xid in context.events(Xid) if _counts(job, xid, devices)]:
        xid = min(
            xids, key=lambda each: (meaning_of(each).harm == "job", meaning_of(each).action != REBOOT, when(each))
        )
        device = _device_of(xid, devices) or Device([Gpu(xid.gpu, xid.node)], [])
        told = [f"{'SXid' if each.switch else 'Xid'} {each.code}: {meaning_of(each).text}" for each in (xid, *xids)]
        found = _finding(
            job, device, f"reports {told[0]}", list(dict.fromkeys(told)), meaning_of(xid).action, xid.switch
        )
        found.quotes = list(dict.fromkeys((*xid.quotes, *found.quotes)))[:MOST_QUOTES]
        if meaning_of(xid).harm == "job":
            found.is_nodes_fault = "no" if meaning_of(xid).action == DEBUG else "if-it-recurs"
        yield Candidate(Tier.HARDWARE, found)
    elif failed := next((device for device in devices if device.gpu.fault), None):
        evidence, fix = [f"the driver says of it: {failed.gpu.fault}"], remedy_for(failed.gpu.fault or "")
        yield Candidate(Tier.HARDWARE, _finding(job, failed, "has failed", evidence, fix))
    # A GPU that is silent or has memory errors is only a suspect: these can be old, or pass by themselves.
    for device in devices if job.evidence.exit_status is None else ():
        if len(device.looks) > 1 and all(gpu.silent for gpu in device.looks):
            what, why = "does not answer", f"the driver missed its deadline for it in {len(device.looks)} looks"
            fix = f"Check `dmesg -T | grep Xid`. {REBOOT}"
        elif (errors := device.gpu.uncorrected_ecc) and device.load != "working":
            what, why, fix = "has uncorrected memory errors", f"it has counted {errors} since it was last reset", RESET
        else:
            continue
        yield Candidate(Tier.CIRCUMSTANCE, _finding(job, device, what, [why], fix))
        return


def _finding(job: JobIndex, device: Device, what: str, evidence: list[str], fix: str, switch: bool = False) -> Finding:
    gpu = device.gpu
    name = f"the NVSwitch at {gpu.uuid}" if switch else device.name
    summary = f"{name}{f' on {gpu.node}' if gpu.node else ''} {what}"
    handle = str(gpu.index) if gpu.index is not None else f"{pci_slot(gpu.bus_id or gpu.uuid)}.0"
    locations = [each for user in device.users for each in place(job, job.main(user).thread.stack)]
    found = blame(job, "gpu-fault", summary, device.users, locations, evidence, as_fix(fix.replace("INDEX", handle)))
    found.quotes = [*gpu.quotes, *found.quotes][:MOST_QUOTES]
    return found


def as_fix(remedy: str) -> str:
    return remedy[:1].lower() + remedy[1:]


def _device_of(xid: Xid, devices: list[Device]) -> Device | None:
    for device in devices:
        gpu = device.gpu
        same_node = not (xid.node and gpu.node) or xid.node == gpu.node
        if xid.gpu == gpu.uuid or (same_node and gpu.bus_id and pci_slot(gpu.bus_id) == xid.gpu):
            return device
    return None


def _counts(job: JobIndex, xid: Xid, devices: list[Device]) -> bool:
    """Return whether an Xid stops work, is on one of this job's GPUs, and is recent enough to be the cause."""
    meaning, device, quiet_s = meaning_of(xid), _device_of(xid, devices), job.evidence.quiet_s
    if meaning.harm in ("harmless", "unknown"):
        return False
    if device and device.gpu.fault:
        return True
    if not job.evidence.has_clock:
        return (xid.age_s or 0) < (RECENT_S + (quiet_s or 0) if meaning.harm == "job" else STALE_S)
    window_s = RECENT_S if quiet_s is None else quiet_s + BEFORE_THE_QUIET_S
    return device is not None and job.now.time - xid.time <= window_s


def hazards(job: JobIndex, devices: list[Device]) -> list[Hazard]:
    """Return the drivers and machine settings that are known to hang these GPUs, the likeliest first."""
    by_node = defaultdict(list)
    for device in devices:
        by_node[device.gpu.node].append(device.gpu)
    found = _refused_transfers(job, devices)
    for gpus in (*by_node.values(), _printed_gpus(job)):
        if known := bad_driver(gpus):
            found.append(Hazard(f"driver {gpus[0].driver} {known.problem}", known.remedy, gpus[0].quotes[:2]))
    for gpus in (gpus for gpus in by_node.values() if len(gpus) > 1):
        if any(gpu.iommu_translates for gpu in gpus):
            found.append(Hazard("the IOMMU translates the GPUs' addresses, which can hang peer-to-peer", NO_IOMMU))
        if bridges := sorted({bridge for gpu in gpus for bridge in gpu.acs_bridges}):
            found.append(Hazard("ACS is on above the GPUs, which can hang peer-to-peer", no_acs(bridges)))
    return list({hazard.text: hazard for hazard in found}.values())


def _refused_transfers(job: JobIndex, devices: list[Device]) -> list[Hazard]:
    slots = {pci_slot(device.gpu.bus_id) for device in devices if device.gpu.bus_id}
    refusals = [event for event in job.evidence.events if isinstance(event, IommuFault)]
    refusals = [each for each in refusals if each.driver == "nvidia" or each.device in slots]
    if not refusals:
        return []
    where = ", ".join(sorted({each.device for each in refusals}))
    text = f"the IOMMU refused {sum(each.count for each in refusals)} of the transfers by GPUs ({where})"
    return [Hazard(text, NO_IOMMU, tuple(quote for each in refusals for quote in each.quotes), observed=True)]


def _printed_gpus(job: JobIndex) -> list[Gpu]:
    setups = [event for event in job.evidence.events if isinstance(event, GpuSetup)]
    driver = next((each for each in reversed(setups) if each.driver), None)
    if driver is None:
        return []
    named = [(model, each.quotes) for each in setups for model in each.models]
    copies = 2 if len(job.ranks) > 1 else 1  # ranks print the same line, and it is kept once
    return [
        Gpu("", name=model, driver=driver.driver, quotes=driver.quotes + quotes) for model, quotes in named
    ] * copies
