"""Describes a GPU as its driver reports it. None stands for "not reported", never for zero."""

from typing import Literal

from .base import Quote, Record
from .events import Xid

Load = Literal["idle", "spinning", "working"]

CONTEXT_BYTES = 256 << 20  # a CUDA context takes more
BUSY_PERCENT = 95
STILL_TRAFFIC_PERCENT = 1
LOW_SHARE_OF_LIMIT = 0.45
LOW_SHARE_OF_HEALTHY = 0.7


class Gpu(Record):
    uuid: str  # a log reader makes one up from the index where the log has none
    node: str = ""
    index: int | None = None
    name: str = ""
    bus_id: str = ""
    driver: str = ""
    utilisation: int | None = None  # percent of the time that a kernel ran
    memory_traffic: int | None = None  # percent of the time that memory was read or written
    power_w: float | None = None
    power_limit_w: float | None = None
    healthy_power_w: float | None = None  # its usual draw while this job made progress
    clock_mhz: int | None = None  # of its multiprocessors
    throttled: str | None = None  # what holds that clock down, other than the usual cap on power
    memory_used: int | None = None
    memory_total: int | None = None
    uncorrected_ecc: int | None = None
    fault: str | None = None  # the driver's word for a device that is lost or needs a reset
    degraded: str | None = None  # what the driver advises for a device that still works
    silent: bool = False  # the driver missed the deadline for this device, so only its identity is known
    pids: tuple[int, ...] = ()  # may be the host's, in a container
    iommu_translates: bool = False  # this and the next are set on bare metal only, where the owner can change them
    acs_bridges: tuple[str, ...] = ()  # above it, with Access Control Services on
    quotes: tuple[Quote, ...] = ()


class GpuReading(Record):
    """Holds one sample of a node's GPUs. A node without a driver gives an empty one."""

    gpus: tuple[Gpu, ...] = ()
    events: tuple[Xid, ...] = ()  # since launch, oldest first: the first and the last of each code on each GPU
    gaps: tuple[str, ...] = ()
    refusal: str | None = None  # the driver's word for why NVML would not start


def pci_slot(bus_id: str) -> str:
    """Convert a PCI bus id such as NVML's `00000000:9B:00.0` to the kernel log's form, `0000:9b:00`."""
    parts = bus_id.lower().partition(".")[0].split(":")
    domain = parts.pop(0) if len(parts) > 2 else ""  # the kernel sometimes leaves it out
    return ":".join((f"{domain.lstrip('0'):0>4}", *parts))


def load_of(gpu: Gpu) -> Load | None:
    """Return whether a GPU is idle, working or spinning: fully utilised, with little memory traffic and power."""
    if gpu.utilisation is None:
        return None
    if gpu.utilisation < BUSY_PERCENT:
        return "working" if gpu.utilisation else "idle"
    if (gpu.memory_traffic or 0) > STILL_TRAFFIC_PERCENT:
        return "working"
    references = ((gpu.power_limit_w, LOW_SHARE_OF_LIMIT), (gpu.healthy_power_w, LOW_SHARE_OF_HEALTHY))
    ceilings = [watts * share for watts, share in references if watts]
    if gpu.power_w is None or not ceilings:
        return None if gpu.memory_traffic is None else "spinning"
    # A light job draws little at the best of times, so without the traffic its own level decides.
    ceiling = ceilings[-1] if gpu.memory_traffic is None else max(ceilings)
    return "spinning" if gpu.power_w <= ceiling else "working"
