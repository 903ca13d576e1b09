"""Reads the sizes in the out-of-memory message of torch's GPU allocator, to tell what has filled the GPU."""

import re

from ..model.units import size

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SIZE = r"(\d+(?:\.\d+)?) (bytes|[KMG]iB)"
_CONTEXT_BYTES = 2**30  # A process's CUDA context and NCCL's buffers take about this much, outside the allocator.

_OWN_FIX = "use a smaller batch, gradient checkpointing or mixed precision."
_OTHERS_FIX = (
    "this process's tensors hold only {own} of the GPU's {total}, and {others} is held elsewhere. `nvidia-smi` shows "
    "by whom: end that process or take another GPU. If it is another rank of this job, call "
    "`torch.cuda.set_device(local_rank)` first, and load checkpoints with `map_location`."
)
_FRAGMENTED_FIX = (
    "{spare} is reserved but in pieces too small to use: set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`. If "
    f"that is not enough, {_OWN_FIX}"
)


def fix_for_sizes(message: str) -> str | None:
    """Return the advice that follows from the sizes in an out-of-memory message, or None if it lacks them."""

    def read(*patterns: str) -> float | None:
        found = next(filter(None, (re.search(each.format(_SIZE), message) for each in patterns)), None)
        return float(found[1]) * _UNITS[found[2]] if found else None

    total, free = read("total capaci?ty of {}", "{} total capacity"), read("{} (?:is )?free")
    allocated = read("{} is allocated by PyTorch", "{} already allocated")
    if total is None or free is None or allocated is None:
        return None
    spare = read("{} is reserved by PyTorch") or max((read("{} reserved in total", "{} cached") or 0) - allocated, 0)
    asked, own = read("allocate {}") or 0, allocated + spare
    others = total - free - (read("this process has {}") or own + _CONTEXT_BYTES)
    if others > max(asked - free, total / 3):
        return _OTHERS_FIX.format(own=size(own), total=size(total), others=size(others))
    return _FRAGMENTED_FIX.format(spare=size(spare)) if spare > max(asked - free, total / 5) else _OWN_FIX
