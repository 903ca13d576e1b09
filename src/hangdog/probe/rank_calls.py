"""Notes where a rank calls backward and all_reduce, and when its loss is not finite. Only ranks of a group pay for it.

Both are seen through a small function that torch calls first, so no frame of ours is on the stack while a rank waits.
"""

from __future__ import annotations

import sys

from . import hooks, line_counts, page, recorders, stacks, uncompiled, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

DEEPEST = 8
FIRST_BACKWARDS, MOST_STACKS = 64, 4
# The calls of all_reduce whose lines are kept are the same on every rank: the first ones, and then a few in many.
FIRST_REDUCES, REDUCES_PERIOD, REDUCES_IN_PERIOD = 128, 512, 16
REDUCES_KEPT, MOST_SITES = 128, 16

backwards = 0
bad_loss: tuple[int, stacks.Stack] | None = None  # the first step with one since the weights were last seen finite
code: dict[str, list[stacks.Stack]] = {"backward": [], "steps": []}
sites: list[stacks.Stack] = []
reduces: list[tuple[int, int]] = []  # the number of an all_reduce on the default group, and the index of its site
largest_reduce = 0  # elements
_reduced = 0
_plain_types: list[type] = []  # A tracer passes others.


def install() -> None:
    if not _plain_types:
        _plain_types.extend([sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter])
        hooks.quietly(uncompiled.before, sys.modules["torch.autograd"], "_make_grads", _backward)
        hooks.quietly(uncompiled.before, sys.modules[recorders.C10D], "_check_single_tensor", _collective)


def forget() -> None:
    global backwards, bad_loss, largest_reduce, _reduced
    backwards, bad_loss, largest_reduce, _reduced = 0, None, 0, 0
    reduces.clear()
    for each in (sites, *code.values()):
        each.clear()


def jobs_stack(frame: FrameType) -> stacks.Stack:
    own = (each for each in stacks.walk(frame) if line_counts.is_the_jobs(each.f_code.co_filename))
    return [stacks.place(each) for each in own][:DEEPEST]


def note_stack(of: str, frame: FrameType) -> None:
    if len(code[of]) < MOST_STACKS and (stack := jobs_stack(frame)) and stack not in code[of]:
        code[of].append(stack)


def _backward(caller: FrameType, outputs: Any, gradients: Any, *_: object) -> None:
    global backwards, bad_loss
    if caller.f_code.co_name != "backward" or len(outputs) != 1 or gradients[0] is not None:
        return  # It is not that of a loss.
    backwards += 1
    if backwards <= FIRST_BACKWARDS:
        note_stack("backward", caller)
    loss = outputs[0]
    is_at_hand = type(loss) in _plain_types and loss.is_cpu and not uncompiled.is_tracing()
    # Only NaN and the infinities give something other than zero here.
    if is_at_hand and not bad_loss and (value := hooks.attempt(loss.item)) and value - value:
        bad_loss = page.counters[wire.STEPS] + 1, jobs_stack(caller)


def _collective(caller: FrameType, tensor: Any, *_: object) -> None:
    global largest_reduce, _reduced
    if caller.f_code.co_name != "all_reduce":
        return
    if type(tensor) in _plain_types:
        largest_reduce = max(largest_reduce, tensor.numel())
    group = caller.f_locals["group"]
    if group is not None and group is not caller.f_globals["_world"].default_pg:
        return
    _reduced += 1
    if _reduced <= FIRST_REDUCES or _reduced % REDUCES_PERIOD < REDUCES_IN_PERIOD:
        site = jobs_stack(caller)
        if site not in sites and len(sites) < MOST_SITES:
            sites.append(site)
        if site in sites:
            reduces.append((_reduced, sites.index(site)))
            del reduces[:-REDUCES_KEPT]
