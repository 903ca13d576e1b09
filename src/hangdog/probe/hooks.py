"""Attaches our code to modules that the job imports, and keeps our failures out of the job.

A failure is never silent, or a private name that torch has changed would remove a feature without a word. `quietly`
counts each one in the page's notes, and reports list them as unseen. `attempt` is for a call that may well fail.
"""

from __future__ import annotations

import gc
import sys

from . import page

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

FAILURES_KEPT = 32

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` and return its result, or None if it fails. The failure is counted, and not raised."""
    try:
        return function(*args)
    except Exception as error:
        _contain(error, function)
        return None


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` and return its result, or None if it fails. The failure is expected, and not counted."""
    try:
        return function(*args)
    except Exception as error:
        if _from_signal_handler(error):
            raise
        return None


def count_failure(name: str, reason: str) -> None:
    """Count a failure of hangdog's hook `name`, for reports to list. `reason` must hold none of the job's data."""
    failures = page.notes.setdefault("failures", {})
    if name in failures or len(failures) < FAILURES_KEPT:
        count = failures.get(name, (0,))[0] + 1
        failures[name] = (count, reason)
        if count.bit_length() > (count - 1).bit_length():  # at 1, 2, 4 and so on: it may fail at every step
            attempt(page.note)


def _contain(error: Exception, culprit: object) -> None:
    """Count an exception as a failure of hangdog's hook `culprit`, but re-raise one from the job's signal handler."""
    if _from_signal_handler(error):
        raise error
    try:
        count_failure(culprit if isinstance(culprit, str) else _name_of(culprit), type(error).__name__)
    except (RecursionError, MemoryError):
        pass


def _from_signal_handler(error: Exception) -> bool:
    """Return whether a signal handler raised `error`, as for a time-out. A handler can run inside our frames."""
    try:
        entry = error.__traceback__
        while entry and entry.tb_next:
            if _is_passed_its_caller(entry.tb_next.tb_frame, entry.tb_frame):
                return True
            entry = entry.tb_next
    except (RecursionError, MemoryError):
        pass
    return False


def _is_passed_its_caller(callee: FrameType, caller: FrameType) -> bool:
    """Return whether `callee` is the job's code and has the frame `caller` in a variable, as a signal handler does.

    The garbage collector lists them, since reading `f_locals` writes to the frame before Python 3.13.
    """
    if str(callee.f_globals.get("__package__")).partition(".")[0] == __name__.partition(".")[0]:
        return False
    values = gc.get_referents(callee)
    values += gc.get_referents(*(value for value in values if type(value).__name__ == "cell"))
    values += [value[-1] for value in values if type(value) is tuple and value]
    return len([value for value in values if value is caller]) > 1  # `f_back` is one


def _name_of(thing: Any) -> str:
    """Return a short name for a module, function or class, such as `dataloader.DataLoader`."""
    name = getattr(thing, "__qualname__", None)
    if name is None:
        return str(getattr(thing, "__name__", type(thing).__name__))
    return f"{str(getattr(thing, '__module__', '')).rpartition('.')[2]}.{name.partition('.<locals>')[0]}"


def _run_as(name: str, function: Callable[..., Any], *args: Any) -> None:
    """Call `function(*args)`, and count any failure under `name` instead of raising it."""
    try:
        function(*args)
    except Exception as error:
        _contain(error, name)


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` once the job has imported the module, or now if it has already."""
    if name in sys.modules:
        _run_as(name, callback, sys.modules[name])
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    _waiting.setdefault(name, []).append(callback)


def replace(owner: Any, name: str, wrapper: Any) -> None:
    """Set the function `owner.name` to `wrapper`, which is made to look like the original to `inspect` and `pickle`."""
    original = getattr(owner, name)
    disguise(wrapper, original)
    if type(original) is type(len) and type(owner) is type(sys):
        wrapper.__module__ = owner.__name__  # `posix` still has the original of what we replace in `os`
    setattr(owner, name, wrapper)


def disguise(wrapper: Any, original: Any) -> Any:
    """Give `wrapper` the names, attributes and signature of `original`, as `functools.wraps` does, and return it."""
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
        if hasattr(original, attribute):
            setattr(wrapper, attribute, getattr(original, attribute))
    vars(wrapper).update(getattr(original, "__dict__", {}), __wrapped__=original)
    return wrapper


def observe(
    owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> None:
    """Patch `owner.name` to call `before(*args)` and `after(result, *args)`. If it is missing, count a failure."""
    original, label = getattr(owner, name, None), f"{_name_of(owner)}.{name}"
    if original is None:
        count_failure(label, "missing")
        return

    def observed(*args: Any, **kwargs: Any) -> Any:
        if before:
            _run_as(label, before, *args)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise
        if after:
            _run_as(label, after, result, *args)
        return result

    replace(owner, name, observed)


def hide_frame(error: BaseException) -> None:
    """Drop the catching frame from a traceback that is about to be re-raised (effective from Python 3.11)."""
    if error.__traceback__ is not None:
        BaseException.with_traceback(error, error.__traceback__.tb_next)


class _Finder:
    """An import finder that wraps the loader of each module that hangdog will patch, and finds nothing itself."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        callbacks = _waiting.pop(name, None)  # popped, so that a finder that asks all the others cannot loop
        if callbacks is None:
            return None
        try:
            for finder in sys.meta_path:
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)
                    return spec
            return None
        finally:
            _waiting[name] = callbacks


class _Loader:
    """An import loader that runs the real one and then hangdog's after-import callbacks, and leaves no trace."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        for callback in _waiting.pop(module.__spec__.name, ()):
            _run_as(module.__spec__.name, callback, module)
