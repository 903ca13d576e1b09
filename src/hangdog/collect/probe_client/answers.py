"""Merges what a probe answered into the kernel's view of the same process."""

from itertools import count

import msgspec

from ...model.base import Frame, Stack
from ...model.collectives import Group
from ...model.processes import Process
from ...model.threads import AnySubject, Hold, PastThread, Reach, Thread
from ..collectives.groups import apply_groups
from ..kernel.procfs import KernelView
from ..secrets import scrub
from .notes import read_error, scrub_names
from .probes import Message

DEEPEST_STACK_BYTES = 1 << 20

_FIELD_TYPES = {field.name: field.type for field in msgspec.structs.fields(Process)}


def stacks_in(survey: Message) -> list[Stack]:
    return [msgspec.convert(thread["stack"], Stack) for thread in survey["threads"]]


def apply(view: KernelView, survey: Message, inspection: Message | None, groups: dict[str, Group]) -> None:
    """Copy a process's replies on its stacks (`survey`) and its locks and queues (`inspection`) into `view`.

    Its process groups are added to `groups`.
    """
    view.process.probe = "answered"
    keys = _apply_survey(view, survey, groups)
    if inspection:
        _apply_inspection(view, inspection, keys)


def _apply_survey(view: KernelView, survey: Message, groups: dict[str, Group]) -> dict[str, str]:
    """Copy the stacks and process groups that a process reported into `view`. Map group names to keys in `groups`."""
    process = view.process
    by_tid = {thread.tid: thread for thread in process.threads}
    unclaimed = set(by_tid) - {thread["tid"] for thread in survey["threads"]}
    made_up = count(-1, -1)
    for told, stack in zip(survey["threads"], stacks_in(survey), strict=True):
        tid = told["tid"] or owner_of_stack(told["ident"], view, unclaimed)
        # One that the kernel no longer lists, or that we cannot match, stays as a thread in an unknown state.
        thread = by_tid.get(tid or 0) or Thread(next(made_up))
        by_tid[thread.tid] = thread
        thread.ident, thread.stack = told["ident"], stack
        thread.name = scrub(told["name"]) or thread.name
        thread.origin = msgspec.convert(told["origin"], Stack)
    for thread in by_tid.values():
        thread.native = thread.ident is None and thread.tid != process.pid
    process.threads = tuple(by_tid.values())
    process.ended_threads = msgspec.convert(survey["ended_threads"], tuple[PastThread, ...])
    scrub_names(process.ended_threads)
    process.alarm = survey["alarm"] or process.alarm
    process.frameworks = tuple(survey["modules"])
    process.errors += tuple(map(read_error, survey["handling"]))
    _apply_plugins(process, survey["plugins"])
    return apply_groups(process, survey["distributed"], groups)


def _apply_plugins(process: Process, facts: Message) -> None:
    """Set the fields of `process` from library-specific `facts` by field name, such as the running pytest test."""
    for name, told in facts.items():
        if told is not None:
            setattr(process, name, msgspec.convert(told, _FIELD_TYPES[name]))
    process.test = process.test and scrub(process.test)
    if process.runner:
        process.runner.name = scrub(process.runner.name)


def owner_of_stack(ident: int, view: KernelView, candidates: set[int]) -> int | None:
    """Return the kernel's id of the thread with this Python ident, which is an address just above its stack."""
    depths = {ident - pointer: tid for tid, pointer in view.stack_pointers.items() if tid in candidates}
    return depths.get(min((depth for depth in depths if 0 < depth < DEEPEST_STACK_BYTES), default=0))


def _apply_inspection(view: KernelView, inspection: Message, group_keys: dict[str, str]) -> None:
    process = view.process
    process.handlers, process.callbacks = _reach(view, inspection["handlers"]), _reach(view, inspection["callbacks"])
    process.handles_children = inspection["handles_children"]
    for thread in view.process.threads:
        told = inspection["threads"].get(thread.ident)
        if told is None or not thread.stack:
            continue
        thread.reach = _reach(view, told["reach"])
        if told["at"] != msgspec.structs.astuple(thread.stack[0]):
            continue  # it has moved since its stack was taken
        for subject in told["subjects"]:
            if "group" in subject:
                subject["group"] = group_keys.get(subject["group"])
            if "world_size" in subject and not view.process.joined:
                _apply_joining(view.process, subject)
        thread.in_handler = told["in_handler"]
        thread.subjects = msgspec.convert(told["subjects"], tuple[AnySubject, ...])
        thread.tasks = msgspec.convert(told["tasks"], tuple[Stack, ...])
        thread.holds = tuple(
            Hold(hold["id"], Frame(*hold["frame"]), view.memory.semaphore_at(hold["handle"] or 0), hold["guessed"])
            for hold in told["holds"]
        )


def _reach(view: KernelView, told: Message | None) -> Reach | None:
    if told is None:
        return None
    semaphores = [view.memory.semaphore_at(handle) for handle in told["handles"]]
    return msgspec.convert({**told, "semaphores": list(filter(None, semaphores))}, Reach)


def _apply_joining(process: Process, call: Message) -> None:
    """Set a process's rank from the arguments of its unfinished init_process_group, unless they are -1."""
    process.joined = True
    if call["rank"] >= 0 and call["world_size"] > 0:
        process.rank, process.world_size = call["rank"], call["world_size"]
