"""Works out which process uses each of the job's GPUs, and what each GPU has done since progress stopped."""

from collections import defaultdict
from dataclasses import dataclass

from ..model.events import Step
from ..model.gpus import CONTEXT_BYTES, Gpu, Load, load_of
from ..model.processes import Process
from ..model.ranks import rank_list
from .job import JobIndex


@dataclass
class Device:
    looks: list[Gpu]  # oldest first
    users: list[Process]

    @property
    def gpu(self) -> Gpu:
        return self.looks[-1]

    @property
    def load(self) -> Load | None:
        """Return `idle` or `spinning` (busy-waiting) if all samples of this GPU agree, else `working` or None."""
        loads = {load_of(gpu) for gpu in self.looks}
        return None if None in loads else loads.pop() if len(loads) == 1 else "working"

    @property
    def name(self) -> str:
        gpu = self.gpu
        return f"the GPU at {gpu.bus_id or gpu.uuid}" if gpu.index is None else f"GPU {gpu.index}"

    @property
    def reading(self) -> str:
        gpu = self.gpu
        parts = [f"{gpu.utilisation}% utilisation"]
        if gpu.memory_traffic is not None:
            parts.append(f"{gpu.memory_traffic}% memory traffic")
        if gpu.power_w is not None:
            limit = f" of {gpu.power_limit_w:.0f} W" if gpu.power_limit_w else ""
            usual = f", against {gpu.healthy_power_w:.0f} W while the job moved" if gpu.healthy_power_w else ""
            parts.append(f"{gpu.power_w:.0f} W{limit}{usual}")
        return f"{self.name} shows {', '.join(parts)}"


def devices(job: JobIndex) -> list[Device]:
    """Return the GPUs that the job uses. A log seldom says which those are, so there every busy GPU counts."""
    partial = not job.evidence.lists_processes
    last_step = max((event.order for event in job.evidence.events if isinstance(event, Step)), default=None)
    looks, users = defaultdict(list), defaultdict(list)
    for snapshot in job.evidence.snapshots:
        if not partial or last_step is None or snapshot.order >= last_step:
            for gpu in snapshot.gpus:
                looks[gpu.uuid].append(gpu)
    for process in job.now.processes:
        for uuid in process.gpus:
            users[uuid].append(process)
    found = [Device(seen, _main_users(users[uuid])) for uuid, seen in looks.items()]
    return [device for device in found if device.users or (partial and _seems_used(device.gpu))]


def _main_users(processes: list[Process]) -> list[Process]:
    """Return those of a GPU's processes that use the fewest GPUs. Ranks often leave a stray context on GPU 0."""
    fewest = min((len(process.gpus) for process in processes), default=0)
    return [process for process in processes if len(process.gpus) == fewest]


def _seems_used(gpu: Gpu) -> bool:
    if gpu.memory_used is None:  # nothing shows that it is free
        return True
    return bool(gpu.fault or gpu.utilisation or gpu.pids or (gpu.memory_used or 0) >= CONTEXT_BYTES)


def name_devices(found: list[Device]) -> str:
    """Return a name for these GPUs: `GPU 2`, `GPUs 0-1, 3` or, across nodes, a count."""
    nodes = {device.gpu.node for device in found}
    indices = [device.gpu.index for device in found if device.gpu.index is not None]
    if len(found) == 1:
        return found[0].name
    if len(nodes) > 1:
        return f"{len(found)} GPUs on {len(nodes)} nodes"
    return f"GPUs {rank_list(indices)}" if len(indices) == len(found) else f"{len(found)} GPUs"


def users_of(found: list[Device]) -> list[Process]:
    return list({id(process): process for device in found for process in device.users}.values())
