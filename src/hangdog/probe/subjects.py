"""Says which objects a thread is waiting on.

A wait in Python code has a frame whose `self` is the object. A wait in native code has none, so the
supervisor reads the source line and sends us its expressions as a "site", which we look up in the frame.
"""

from __future__ import annotations

import sys

from . import distributed, holders, hooks, stacks
from .objects import LOCKS, BuiltinFunction, attribute, is_a, resolve
from .search import ownership
from .variables import of_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import FrameType
    from typing import Any

    Frames = list[tuple[FrameType, dict[str, Any]]]
    Sites = dict[tuple[str, int], dict[str, Any]]

BLOCKING_METHODS = ("acquire", "acquire_lock", "__enter__", "_acquire_restore", "get", "wait")
_BUILT_ON_A_CONDITION = (
    ("queue", "Queue", "queue"),
    ("threading", "Event", "event"),
    ("threading", "Semaphore", "semaphore"),
    ("threading", "Barrier", "barrier"),
    ("concurrent.futures._base", "Future", "future"),
    ("multiprocessing.pool", "ApplyResult", "pool result"),
    ("multiprocessing.pool", "IMapIterator", "pool result"),
)
_AWAIT_A_CHILD = (("subprocess", "wait"), ("multiprocessing.process", "join"), ("multiprocess.process", "join"))
_NATIVE_C10D = "torch._C._distributed_c10d"
_WAIT_TENSOR = "_c10d_functional::wait_tensor"  # where compiled code and DTensor wait for a collective


def with_variables(frame: FrameType) -> Frames:
    """Return a thread's frames, innermost first, each with a copy of its variables."""
    return [(each, hooks.quietly(of_frame, each) or {}) for each in stacks.walk(frame)]


def handler_depth(frames: Frames, handlers: Iterable[Any]) -> int | None:
    """Return how many frames there are up to and including the innermost signal handler's. None if none is running.

    A handler is known by its code, or else by the interrupted frame among its arguments.
    """
    functions = [each.__func__ if type(each).__name__ == "method" else each for each in handlers]
    codes = [each.__code__ for each in functions if type(each) is type(handler_depth)]
    for depth, (frame, variables) in enumerate(frames, 1):
        values = [*variables.values(), *(each[-1] for each in variables.values() if type(each) is tuple and each)]
        if any(code is frame.f_code for code in codes) or (frame.f_back and any(v is frame.f_back for v in values)):
            return depth
    return None


def running_futures(threads: dict[int, Frames]) -> dict[int, int]:
    """Return, by the id of each future that a thread pool is working on, the ident of the thread that runs it."""
    return {
        id(attribute(variables["self"], "future")): ident
        for ident, frames in threads.items()
        for _, variables in frames
        if is_a(variables.get("self"), "concurrent.futures.thread", "_WorkItem")
    }


def waits(frames: Frames, sites: Sites, runners: dict[int, int]) -> list[dict[str, Any]]:
    if not frames:
        return []
    found = hooks.quietly(_signals, frames, runners) or hooks.quietly(_native_target, *frames[0], sites) or []
    is_interrupted = False  # by the job's own code, as when a finalizer runs inside a `join`
    for frame, variables in frames[:12]:
        found += hooks.quietly(_subjects_of_frame, frame, variables) or []
        if not is_interrupted:
            found += hooks.quietly(_awaited_ends, frame, variables) or []
        is_interrupted = is_interrupted or ownership.of_code(frame.f_code, frame.f_globals) == ownership.OWN
    return found


def tasks(frames: Frames) -> list[Any]:
    """Return the stack at which each asyncio task of this thread's event loop is suspended."""
    loop = next((v["self"] for _, v in frames if is_a(v.get("self"), "asyncio.base_events", "BaseEventLoop")), None)
    if loop is None:
        return []
    found = []
    for task in list(sys.modules["asyncio"].all_tasks(loop))[:20]:
        stack, awaited = [], task.get_coro()
        while getattr(awaited, "cr_frame", None) is not None:
            stack.append(stacks.place(awaited.cr_frame))
            awaited = awaited.cr_await
        found.append(stack[::-1])
    return sorted(found)


def _signals(frames: Frames, runners: dict[int, int]) -> list[dict[str, Any]]:
    """Describe the `threading.Condition` that a thread waits on, and if it belongs to a queue, event or future."""
    variables = frames[0][1]
    condition = variables.get("self")
    if not is_a(condition, "threading", "Condition") or variables.get("waiter") not in attribute(condition, "_waiters"):
        return []
    signal = {"type": "signal", "id": id(condition), "kind": "condition"}
    for _, outer in frames[1:5]:
        owner = outer.get("self")
        kind = next((kind for module, name, kind in _BUILT_ON_A_CONDITION if is_a(owner, module, name)), None)
        if kind:
            signal.update(kind=kind, runner=runners.get(id(owner)))
        elif owner is not condition:
            break
    return [signal]


def _native_target(frame: FrameType, variables: dict[str, Any], sites: Sites) -> list[dict[str, Any]]:
    if frame.f_code.co_name == "acquire" and is_a(variables.get("self"), "_frozen_importlib", "_ModuleLock"):
        return _import_lock(variables["self"], variables.get("tid"))
    site = sites.get(stacks.place(frame)[:2], {})
    entering = (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("contextlib", "enter_context")
    candidates = [variables.get("cm")] if entering else []
    index = holders.item_being_entered(frame, site)
    if index is not None and site["entering"][index]:
        candidates.append(resolve(site["entering"][index], frame, variables))
    for path in site.get("calls", ()):
        called = resolve(path, frame, variables)
        if type(called) is BuiltinFunction and called.__name__ in BLOCKING_METHODS:
            candidates.append(called.__self__)
        elif len(path) > 1 and path[-1][1] in BLOCKING_METHODS:
            candidates.append(resolve(path[:-1], frame, variables))
    distinct = {id(each): each for each in candidates}.values()
    found = [subject for subject in map(_native_subject, distinct) if subject]
    return found if len(found) == 1 else []


def _import_lock(lock: Any, waiter: int | None) -> list[dict[str, Any]]:
    """Describe a module's import lock, if another thread than the waiter holds it."""
    if lock.owner in (None, waiter):
        return []
    return [{"type": "lock", "id": id(lock), "owner": int(lock.owner), "module": stacks.text(lock.name)}]


def _native_subject(value: Any) -> dict[str, Any] | None:
    if issubclass(type(value), LOCKS[1]):
        owner = int(LOCKS[1].__repr__(value).split("owner=")[1].split()[0])
        return {"type": "lock", "id": id(value), "locked": owner != 0, "owner": owner or None}
    if type(value) is LOCKS[0]:
        return {"type": "lock", "id": id(value), "locked": value.locked()}
    if is_a(value, "_queue", "SimpleQueue"):
        return {"type": "signal", "id": id(value), "kind": "queue"}
    if is_a(value, "torch._C", "Future"):
        return {"type": "handle", "kind": "future"}
    if is_a(value, _NATIVE_C10D, "Work"):
        return {"type": "handle", "kind": "work"}
    return {"type": "handle", "kind": "store"} if is_a(value, _NATIVE_C10D, "Store") else None


def _awaited_ends(frame: FrameType, variables: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the threads or the child process whose end this frame waits for."""
    function, module = frame.f_code.co_name, frame.f_globals.get("__name__")
    this: Any = variables.get("self")
    if module == "threading" and function == "join":
        return [{"type": "thread", "ident": this._ident}]
    if module == "threading" and function == "_shutdown":
        alive = list(frame.f_globals["_active"].values())
        main = frame.f_globals["_main_thread"]
        return [{"type": "thread", "ident": t._ident} for t in alive if not t._daemonic and t is not main]
    return [{"type": "child", "pid": int(this.pid)}] if (module, function) in _AWAIT_A_CHILD else []


def _subjects_of_frame(frame: FrameType, variables: dict[str, Any]) -> list[dict[str, Any]]:
    function, module = frame.f_code.co_name, frame.f_globals.get("__name__")
    this: Any = variables.get("self")
    if module == "selectors" and function == "select":
        keys = list(this._fd_to_key.values())
        reads, writes = ([int(key.fd) for key in keys if key.events & event] for event in (1, 2))
        poller = attribute(this, "_selector")
        reads += sorted(_in_epoll(poller).difference(reads, writes))
        return [{"type": "descriptors", "reads": reads, "writes": writes, "id": id(poller)}]
    if function == "_get_data" and is_a(this, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
        return [_fetch(this)]
    if module == "torch._ops" and _WAIT_TENSOR in (attribute(this, "_name"), attribute(this, "_qualified_op_name")):
        return [{"type": "handle", "kind": "work"}]
    if module == distributed.C10D:
        return _call(function, variables)
    return []


def _in_epoll(poller: Any) -> set[int]:
    """Return the descriptors that the kernel lists for an epoll, to which native code may have added."""
    if type(poller) is not attribute(sys.modules.get("select"), "epoll"):
        return set()
    with open(f"/proc/self/fdinfo/{poller.fileno()}", "rb") as file:
        return {int(line.split()[1]) for line in file if line.startswith(b"tfd:")}


def _is_extended(part: Any) -> bool:
    """Return whether part of a loader is of the job's own class, whose methods may give up between two polls."""
    return ownership.of_class(type(part)) == ownership.OWN


def _fetch(iterator: Any) -> dict[str, Any]:
    pids = [worker.pid for worker in iterator._workers]
    owed = {index: info[0] for index, info in list(iterator._task_info.items()) if len(info) == 1}
    in_order = getattr(iterator, "_in_order", True) and iterator._rcvd_idx in owed
    owing = [owed[iterator._rcvd_idx]] if in_order else sorted(set(owed.values())) or range(len(pids))
    return {
        "type": "loader",
        "workers": [pid for pid, active in zip(pids, iterator._workers_status) if active],
        "owing": [pids[worker] for worker in owing],
        "batch": int(iterator._rcvd_idx),
        "timed": bool(iterator._timeout > 0) or any(map(_is_extended, (iterator, *iterator._workers))),
        "pin_thread": getattr(getattr(iterator, "_pin_memory_thread", None), "ident", None),
    }


def _call(function: str, variables: dict[str, Any]) -> list[dict[str, Any]]:
    call: dict[str, Any] = {"type": "call"}
    if hasattr(variables.get("timeout"), "total_seconds"):
        call["timeout_s"] = float(variables["timeout"].total_seconds())
    if function == "init_process_group":
        return [{**call, "rank": int(variables["rank"]), "world_size": int(variables["world_size"])}]
    if function == "_new_group_with_tag":
        members = [int(rank) for rank in variables.get("ranks") or ()]
        return [{**call, "members": members, "ordinal": int(sys.modules[distributed.C10D]._world.group_count)}]
    if "group" not in variables:
        return []
    group = variables["group"]
    call["group"] = distributed.group_name(group)
    side = {"send": "dst", "recv": "src"}.get(function)
    if side:
        call["tag"] = int(variables["tag"])
        if variables.get(side) is not None:
            call["peer"] = int(variables[side])
        elif variables.get("group_" + side) is not None:
            call["peer"] = distributed.global_rank(group, variables["group_" + side])
    return [call]
