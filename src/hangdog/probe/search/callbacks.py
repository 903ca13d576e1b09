"""Finds the callbacks that no search from a thread can lead to: those kept by native code or in a library's globals.

A native library shows nobody what it holds, but the reference count does. So this looks from the other end. It takes
each callable that could release something, and subtracts the references that can be accounted for: those from
namespaces, closures, containers and frames. One that has a reference left over has been handed to native code. One
that a library's module holds, directly or in a list, has been registered with it. Any live thread may run either,
and so it may the finalizer of an object that has become garbage.

Hooking the places where callbacks are registered would be exact, but would need a hook in every library. The holes
here: native code that finds a function by its name when it needs it, or that holds an object and calls its methods.
"""

from __future__ import annotations

import _functools  # type: ignore[import-not-found]
import gc
import sys
from itertools import chain, compress, starmap

from .. import hooks
from ..objects import BuiltinFunction, is_a
from . import ownership, reach
from .ownership import LIBRARY, OWN, scope_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from ..subjects import Frames

MOST_COMPARISONS = 2e9  # objects times suspects: about three seconds
MOST_FROZEN = 1000  # Python itself freezes a few hundred objects
ROUNDS = 2  # the callable, and the container that it is in

_Function = type(lambda: None)
_Method = type(hooks._Finder().find_spec)
_Generator = type(each for each in "")
_CONTAINERS = (list, tuple, set, dict)
_SUSPENDED = 0x2A0  # flags of a generator's or a coroutine's code
_VISIBLE = ("builtins", "functools", "collections", "itertools", "weakref", "_asyncio", "_queue", "_thread", "types")
_RELEASING = frozenset(
    "put put_nowait set set_result set_exception cancel release notify notify_all task_done send write close "  # noqa: SIM905
    "call_soon_threadsafe kill terminate".split()
)
_WAITABLE = (
    *(("threading", name) for name in ("Event", "Condition", "Semaphore")),
    *(("queue", "Queue"), ("_queue", "SimpleQueue"), ("concurrent.futures._base", "Future")),
    *(("asyncio.base_events", "BaseEventLoop"), ("_thread", "LockType")),
)

at_exit: dict[int, int] = {}  # how often each function is registered: `atexit` holds it natively, and runs it too late
watchdog_armed = False


def install() -> None:
    hooks.after_import("atexit", lambda module: hooks.observe(module, "register", _registered))
    hooks.after_import("faulthandler", _watch_watchdog)


def _registered(function: object, *_: object) -> None:
    at_exit[id(function)] = at_exit.get(id(function), 0) + 1


def _watch_watchdog(module: Any) -> None:
    """Its native thread can end the process, and looks like any other."""
    start = module.dump_traceback_later

    def observed(*args: Any, **kwargs: Any) -> None:
        try:
            start(*args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        _arm(bool(kwargs.get("exit") or any(args[3:])))

    hooks.replace(module, "dump_traceback_later", observed)
    hooks.observe(module, "cancel_dump_traceback_later", after=lambda _: _arm(False))


def _arm(armed: bool) -> None:
    global watchdog_armed
    watchdog_armed = armed


def search(threads: dict[int, Frames], signal_handlers: Iterable[Any]) -> dict[str, Any]:
    """What the callbacks that are out of sight could do, in the form of `reach`."""
    frames = [pair for stack in threads.values() for pair in stack]
    accounted = dict(at_exit)
    hidden_from_gc = (
        variables.values()
        for frame, variables in frames
        if sys.version_info >= (3, 11) and frame.f_code.co_name != "<module>" and not frame.f_code.co_flags & _SUSPENDED
    )
    for key in map(id, chain(signal_handlers, *hidden_from_gc)):
        accounted[key] = accounted.get(key, 0) + 1
    own_classes = [cls for cls in _instances(_metaclasses(type)) if ownership.of_class(cls) == OWN]
    suspects = _suspects(own_classes, {id(frame.f_code) for frame, _ in frames})
    if gc.get_freeze_count() > MOST_FROZEN or len(suspects) * sys.getallocatedblocks() > MOST_COMPARISONS:
        return {**reach.of_callables([]), "complete": False}
    found = reach.of_callables(_handed_over(suspects, accounted) + _awaiting_finalizers(own_classes, frames))
    rpc = sys.modules.get("torch._C._distributed_rpc")  # its threads run any function that a peer names
    found["complete"] &= not (rpc and rpc._is_current_rpc_agent_set())
    return found


def _instances(kinds: Iterable[type]) -> list[Any]:
    """Every object of one of those exact types.

    The list of all objects is filled, read and emptied in one native call: a thread that resumed meanwhile could fail
    on a tuple in it. And since that list holds itself, it would keep them all alive if it were not emptied.
    """
    everything: list[Any] = []
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    wanted = compress(everything, map(set(map(id, kinds)).__contains__, map(id, map(type, everything))))
    return list(chain(fill, wanted, starmap(everything.clear, [()])))[1:-1]


def _suspects(own_classes: list[type], running: set[int]) -> list[Any]:
    """The callables that could release something, less those that are running or only stand where they were defined."""
    kinds = (_Function, _Method, BuiltinFunction, _Generator, _functools.partial)
    plain = [cls for cls in own_classes if _defines(cls, "__call__") and not _is_model(cls)]
    found = [each for each in _instances((*kinds, *plain)) if _is_suspect(each, running)]
    defined = _references_by_definition(own_classes, [each for each in found if type(each) is _Function])
    found.append([])  # to measure our own references by
    counts = list(map(sys.getrefcount, found))
    return [each for each, count in zip(found, counts) if count - counts[-1] > defined.get(id(each), 0)]


def _references_by_definition(own_classes: list[type], functions: list[Any]) -> dict[int, int]:
    """How often each object stands in the job's namespaces, or in the wrapper that a decorator made for it."""
    modules = [scope for scope in ownership.module_scopes() if ownership.of_scope(scope) == OWN]
    values = [value for scope in (*modules, *map(vars, own_classes)) for value in list(scope.values())]
    wrappers = [each for each in values if type(each) in (property, staticmethod, classmethod)]
    cells = [cell for function in functions for cell in function.__closure__ or ()]
    values += gc.get_referents(*{id(each): each for each in (*wrappers, *cells)}.values())
    values += [vars(function).get("__wrapped__") for function in functions]
    counts: dict[int, int] = {}
    for key in map(id, values):
        counts[key] = counts.get(key, 0) + 1
    return counts


def _awaiting_finalizers(own_classes: list[type], frames: Frames) -> list[Any]:
    """The job's objects with a `__del__` that nothing in sight holds. As garbage, any thread may collect them."""
    if not (mortal := [cls for cls in own_classes if _defines(cls, "__del__")]):
        return []
    scopes = [scope for frame, variables in frames for scope in (variables, frame.f_globals)]
    named = {id(value): value for scope in scopes for value in list(scope.values())}
    owners = (value for value in named.values() if not issubclass(type(value), (type, type(sys))))
    in_sight = {*named, *(id(part) for owner in owners for part in list(scope_of(owner).values()))}
    return [each for each in _instances(mortal) if id(each) not in in_sight]


def _defines(cls: type, method: str) -> bool:
    return any(method in vars(base) for base in cls.__mro__[:-1])


def _is_model(cls: type) -> bool:
    """A model is callable, and there can be thousands of them."""
    return any(base.__name__ == "Module" and base.__module__.startswith("torch.") for base in cls.__mro__)


def _metaclasses(base: type) -> list[type]:
    children: list[type] = type.__subclasses__(base)
    return [base, *(kind for child in children for kind in _metaclasses(child))]


def _is_suspect(value: Any, running: set[int]) -> bool:
    kind = type(value)
    if kind is _Function:
        telling = _is_own(value) or any(_is_telling(each, 1) for each in gc.get_referents(*value.__closure__ or ()))
        return telling and id(value.__code__) not in running
    if kind is _Method:
        function = value.__func__
        if type(function) is not _Function or id(function.__code__) in running or function.__name__ == "__exit__":
            return False
        may_release = function.__name__ in _RELEASING or ownership.of_function(function) == LIBRARY
        return _is_own(function) or (may_release and _is_telling(value.__self__, 1))
    if kind is BuiltinFunction:
        return value.__name__ in _RELEASING and _is_telling(value.__self__, 0)
    if kind is _Generator:
        return ownership.of_file(value.gi_code.co_filename) == OWN and not value.gi_running
    return kind is not _functools.partial or any(_is_telling(each, 0) for each in (value.func, *value.args))


def _is_own(function: Any) -> bool:
    return ownership.of_function(function) == OWN


_waitable_kinds: dict[type, bool] = {}


def _is_telling(value: Any, depth: int) -> bool:
    """Whether it, or a part of it within `depth` attributes, can be waited on or is a function of the job's."""
    kind = type(value)
    if kind is _Function:
        return _is_own(value)
    if kind is _Method or kind is BuiltinFunction:
        return _is_suspect(value, set())
    if kind not in _waitable_kinds:
        _waitable_kinds[kind] = any(is_a(value, module, name) for module, name in _WAITABLE)
    if _waitable_kinds[kind] or not depth or issubclass(kind, (type, type(sys))):
        return _waitable_kinds[kind]
    parts = (part for part in list(scope_of(value).values()) if type(part) is not _Method)
    return any(_is_telling(part, depth - 1) for part in parts)


def _handed_over(suspects: list[Any], accounted: dict[int, int]) -> list[Any]:
    libraries = {id(scope) for scope in ownership.module_scopes() if ownership.of_scope(scope) != OWN}
    handed: list[Any] = []
    inside = {id(each): [each] for each in suspects}  # the suspects that each object is, or holds
    ours = [suspects, handed, inside]
    for _ in range(ROUNDS):
        hidden, holders = _references(suspects, accounted, libraries)
        handed += [each for key in hidden for each in inside[key]]
        ours += inside.values()
        mine = {id(each) for each in (*ours, ours)}
        suspects = [holder for holder, _ in holders if type(holder) in _CONTAINERS and id(holder) not in mine]
        suspects = [each for each in suspects if not (type(each) is dict and "__name__" in each)]
        inside = {id(holder): [each for key in keys for each in inside[key]] for holder, keys in holders}
        ours.append(suspects)
        del holders
    _waitable_kinds.clear()  # it would keep the job's classes alive
    return handed


def _references(objects: list[Any], accounted: dict[int, int], libraries: set[int]) -> tuple[set[int], list[Any]]:
    """The ids of the objects that are held out of sight, and each visible holder with the ids of what it holds."""
    arguments: Any = (*objects, [])  # the last, to measure our own references by
    left = dict(zip(map(id, arguments), map(sys.getrefcount, arguments)))
    hidden, holders = set(), []
    for holder in gc.get_referrers(*arguments):
        keys = [key for key in map(id, gc.get_referents(holder)) if key in left]
        for key in keys:
            left[key] -= 1
        if id(holder) in libraries or _is_foreign(type(holder)):
            hidden.update(keys)
        elif holder is not arguments:
            holders.append((holder, keys))
    ours = left.pop(id(arguments[-1]))
    return hidden | {key for key, count in left.items() if count - ours > accounted.get(key, 0)}, holders


def _is_foreign(kind: type) -> bool:
    """A native wrapper, as ctypes makes for a callback, whose address native code keeps without a reference."""
    defined_in_python = kind.__flags__ & 1 << 9 and not kind.__flags__ & 1 << 8  # on the heap, and mutable
    return not defined_in_python and kind.__module__ not in _VISIBLE
