"""Says which part of training a stack is in: loading data, computing, waiting, validating or saving."""

import re
from collections.abc import Collection

from ..model.base import Frame, Stack
from ..model.pace import Part
from . import LIBRARIES, c10d, library_top, phase_on, torch_core, torch_data, users
from .base import Code, once_per_stack
from .paths import is_standard, module_path

_PHASES: dict[str | None, Part] = {"checkpoint": "saving", "validation": "validation"}
_TORCH = Code("torch/")
_UPDATES = (torch_core.AUTOGRAD_ENGINE, Code("torch/optim/", "step"))
# These are for the names of the job's own functions, and for those that it gives to `hangdog.phase()`.
_SAVES = re.compile(r"(?i)(?:^|[_ ])sav(?:e|ing)|^(?:(?:write|store|upload|maybe)_)?(?:checkpoint|ckpt|snapshot)s?$")
_VALIDATES = re.compile(r"(?i)(?:^|[_ ])(?:eval|val(?:idat|id$|id_|$|_))|^test(?:$|_(?:epoch|model|loop|step))")
_LOADS = re.compile(
    r"^__(?:getitems?|next|iter)__$|collate|loader|batches|(?:get|next|load|fetch|read)_\w*(?:batch|data)"
)
_COMPUTES = re.compile(r"forward|backward|loss")
_LOGS = re.compile(r"(?:^|_)(?:log|plot|print|report|visuali[sz]e)(?:$|_|g)|^add_(?:scalar|histogram|image)")


def named_part(name: str) -> Part | None:
    """Return `saving` or `validation` if that is what the name of a function or phase says."""
    return "saving" if _SAVES.search(name) else "validation" if _VALIDATES.search(name) else None


def phase_part(stack: Stack, trains: Collection[str]) -> Part | None:
    """Return the part of a stack that compiles, saves or validates. `trains` names functions that do more than that."""
    if any(code.on(stack) for code in torch_core.COMPILING):
        return "startup"
    if part := _PHASES.get(phase_on(stack)):
        return part
    for frame in users(stack):
        if frame.function in trains or "train" in frame.function:
            break
        part = named_part(frame.function)
        # A `checkpoint` inside a model keeps activations, and saves nothing.
        if part == "validation" or (part and all(each.function != "forward" for each in stack)):
            return part
    return None


@once_per_stack
def work_part(stack: Stack) -> Part:
    """Return whether a stack in a training step loads data, computes, or does something else."""
    if torch_data.LOADING.on(stack):
        return "data"
    if any(code.on(stack) for code in torch_core.COMPUTING):
        return "compute"
    if any(_LOADS.search(frame.function) for frame in stack):
        return "data"
    if any(_LOGS.search(frame.function) for frame in stack):
        return "other"
    return "compute" if _TORCH.on(stack[:1]) or any(_COMPUTES.search(each.function) for each in stack) else "other"


def updates_weights(stack: Stack) -> bool:
    return any(code.on(stack) for code in _UPDATES)


def is_in_collective(stack: Stack, is_asleep: bool) -> bool:
    """Return whether a rank's thread waits for other ranks. Much of torch both computes and waits, and sleeps then."""
    inside = library_top(stack)
    return c10d.collective_on(inside) is not None and (is_asleep or c10d.C10D.on(inside[:3]) is not None)


def is_pipeline_stage(stack: Stack) -> bool:
    return any(code.on(stack) for library in LIBRARIES for code in library.pipelines)


def waits_for_the_job(innermost: Frame) -> bool:
    """Return whether a thread that sleeps in this frame waits for another thread or process, and so for a core."""
    path = module_path(innermost.file)
    return is_standard(path) and path.startswith(("threading", "multiprocessing", "selectors", "subprocess"))
