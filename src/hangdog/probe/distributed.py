"""Reads torch.distributed: this process's rank, its groups and their threads. Nothing is wrapped that blocks."""

from __future__ import annotations

import _thread
import os
import sys

from . import descriptors, exit_calls, hooks, line_counts, page, progress, rank_calls, recorders, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

C10D = recorders.C10D
NATIVE_STACK_VARIABLES = {"TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK"}
NEWEST_KNOWN = (2, 16)  # whose recorders the tests have read

_threads_before: dict[int, set[str]] = {}  # by the thread that is making a group
_unnamed_threads: set[int] = set()


def install() -> None:
    hooks.after_import(C10D, _watch_groups)
    hooks.after_import("torch.distributed.algorithms.join", lambda m: hooks.observe(m.Join, "__enter__", _under_join))


def _watch_groups(module: Any) -> None:
    _joined(None, module._world.default_pg)  # before hangdog.watch()
    hooks.observe(module, "_update_default_pg", after=_joined)
    hooks.observe(module, "destroy_process_group", _before_leaving, _after_leaving)
    hooks.observe(module, "_process_group_name", _start_recorder)
    if hasattr(module, "_register_process_group"):  # from 2.3
        hooks.observe(module, "_check_valid_timeout", _before_backends)
        hooks.observe(module, "_register_process_group", _after_backends)


def _start_recorder(*_: object) -> None:
    """Turn on torch's Flight Recorder just before a group is made, unless the job has set its size itself."""
    recorders.note_settings()
    is_set = os.environ.keys() & set(recorders.SIZE_VARIABLES)
    if recorders.version() < recorders.RECORDER_ON_SINCE and "rank" not in page.notes and not is_set:
        renamed = hasattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace")
        old_name, new_name = recorders.SIZE_VARIABLES
        os.putenv(new_name if renamed else old_name, "2000")


def _before_backends(*_: object) -> None:
    if "rank" not in page.notes:  # The launcher may end it at the rendezvous, before anyone has looked at it.
        page.note(joining=stacks.here())
    _threads_before[_thread.get_ident()] = set(os.listdir("/proc/self/task"))


def _after_backends(*_: object) -> None:
    """Record the threads that a new process group has started. torch 2.4 names none, nor does nccl2 its watchdog."""
    before = _threads_before.pop(_thread.get_ident(), None)
    if before is not None:
        _unnamed_threads.update(int(tid) for tid in os.listdir("/proc/self/task") if tid not in before)


def _still_unnamed() -> list[int]:
    """Return the ids of the process groups' threads that still have the name that they inherited from the process."""
    _unnamed_threads.intersection_update(map(int, os.listdir("/proc/self/task")))
    inherited = _kernel_name(os.getpid())
    return [tid for tid in list(_unnamed_threads) if hooks.attempt(_kernel_name, tid) == inherited]


def _kernel_name(tid: int) -> bytes:
    with open(f"/proc/self/task/{tid}/comm", "rb", buffering=0) as file:
        return file.read()


def _under_join(join: Any) -> None:
    if join._enable and "join" not in page.notes:
        page.note(join=True)


def _joined(_: None, group: Any) -> None:
    if group is not None:
        page.note(rank=int(group.rank()), world_size=int(group.size()), joining=None, left_groups=False)
        line_counts.keep_running_code()
        if group.size() > 1:
            rank_calls.install()
            exit_calls.install()
        if recorders.version() > NEWEST_KNOWN:
            page.note(newer_torch=".".join(map(str, recorders.version())))


def group_name(group: Any) -> str:
    world = sys.modules[C10D]._world
    return stacks.text(world.pg_names[group if group is not None else world.default_pg])


def global_rank(group: Any, rank_in_group: int) -> int:
    world = sys.modules[C10D]._world
    ranks = world.pg_group_ranks[group if group is not None else world.default_pg]
    return int(next(rank for rank, own in ranks.items() if own == rank_in_group))


def answer(request: wire.Request) -> dict[str, Any]:
    """Describe this rank's process groups and, if the request asks, their Flight Recorder entries and stacks."""
    if "rank" not in page.notes:
        return {}  # a forked worker has a copy of its parent's groups, but none of their threads
    described = recorders.describe(bool(request.get("recorder")), bool(request.get("frames")))
    step_times = list(progress.step_times) if request.get("recorder") else []
    return {**described, "step_times": step_times, "threads": hooks.quietly(_still_unnamed) or []}


def _before_leaving(group: object = None) -> None:
    if group is None:
        write_last_answer(at_exit=False)


def _after_leaving(*_: object) -> None:
    if sys.modules[C10D]._world.default_pg is None and not isinstance(sys.exc_info()[1], Exception):
        page.note(left_groups=True)


def write_last_answer(at_exit: bool = True) -> None:
    """Write a last answer to a file, as this rank ends its process groups or its Python. Others may still await it.

    With GPUs, its Python may also have run far ahead of them. The process then waits in torch's native exit handlers,
    where no probe can answer.
    """
    groups = answer({"ask": "survey"}).get("groups", ())
    may_wait = at_exit and any("ccl" in backend["name"] for group in groups for backend in group["backends"])
    if may_wait or any(len(group["ranks"]) > 1 for group in groups):
        path = page.beside(wire.RECORDER)
        descriptors.check_owner(path)
        frames = not os.environ.keys() & NATIVE_STACK_VARIABLES  # To name native frames can take minutes.
        told = answer({"ask": "survey", "recorder": True, "frames": frames})
        with open(path, "wb") as file:
            file.write(wire.encode({**told, "past": not may_wait}))
