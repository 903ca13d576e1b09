"""Notes exceptions as they happen, since by the time of the hang they are gone. Only text is kept."""

from __future__ import annotations

import _thread
import os
import sys
import time

from . import hooks, page, stacks, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KEPT = 8
_TOO_MANY_OPEN_FILES = 24
LONGEST_CHAIN = 16
LONGEST_MESSAGE = 4000  # a loader's message holds its worker's whole traceback

# Code that formats a traceback because the exception has ended something.
_KIND_BY_PRINTER = {"_bootstrap": "uncaught", "_wrap": "uncaught", "_on_queue_feeder_error": "feeder"}

_last: tuple[int, type, str] | None = None


def install() -> None:
    hooks.after_import("traceback", lambda module: hooks.observe(module.TracebackException, "__init__", _formatted))
    hooks.after_import("logging", lambda module: hooks.observe(module.Logger, "makeRecord", _logged))
    hooks.after_import("threading", _watch_threads)
    hooks.after_import("multiprocessing.util", lambda module: hooks.observe(module, "is_exiting", _sending_failed))
    hooks.after_import(
        "concurrent.futures._base",
        lambda module: hooks.observe(module.Future, "set_exception", lambda _, error=None: record("future", error)),
    )


def _message(error: BaseException) -> str:
    """Return an exception's text. On hangdog's own thread, avoid running a `__str__` that the job has defined."""
    if _thread.get_native_id() != page.counters[wire.HELPER_TID]:
        return str(error)
    arguments = BaseException.args.__get__(error)  # type: ignore[attr-defined]
    built_in = type(type(error).__str__) is type(object.__str__)
    if built_in and all(type(each) in (str, int) for each in arguments):
        return str(error)
    return " ".join(each for each in arguments if type(each) is str)


def _without_secrets(message: str) -> str:
    """Replace passwords and tokens from this process's environment or arguments, which only it knows, with `***`."""
    words = [word for word in getattr(sys, "argv", ()) if type(word) is str]
    options = {name: value for name, value in zip(words, words[1:]) if name.startswith("-") and "=" not in name}
    options.update(word.partition("=")[::2] for word in words if "=" in word)
    for value in wire.secret_values({**os.environ, **options}):
        message = message.replace(value, "***")
    return message


def _root_of(error: BaseException) -> BaseException:
    """Return the first exception of the chain that a traceback would print, without running the job's code."""
    base: Any = BaseException
    for _ in range(LONGEST_CHAIN):
        implied = None if base.__suppress_context__.__get__(error) else base.__context__.__get__(error)
        cause = base.__cause__.__get__(error)
        if (earlier := implied if cause is None else cause) is None:
            break
        error = earlier
    return error


def describe(kind: str, error: BaseException, thread: str = "") -> dict[str, Any]:
    """Return an exception as a dict: its type, its message without secrets, its stack, and when it was seen."""
    root = _root_of(error)
    return {**_described(kind, error, thread), "root": None if root is error else _described("handling", root, thread)}


def _described(kind: str, error: BaseException, thread: str) -> dict[str, Any]:
    message = stacks.text(hooks.quietly(_without_secrets, hooks.attempt(_message, error) or "") or "")
    if len(message) > LONGEST_MESSAGE:
        message = message[: LONGEST_MESSAGE // 4] + "\n" + message[-LONGEST_MESSAGE * 3 // 4 :]
    return {
        "kind": kind,
        "type": stacks.text(type(error).__name__),
        "message": message,
        "stack": stacks.of_traceback(error.__traceback__),
        "time": time.time(),
        "steps": page.counters[wire.STEPS],
        "thread": thread,
    }


def record(kind: str, error: object) -> None:
    """Record an exception for the supervisor, unless it repeats the last. `kind` is "uncaught", "logged" or such."""
    global _last
    if not isinstance(error, BaseException) or isinstance(error, (StopIteration, GeneratorExit)):
        return
    thread = getattr(sys.modules.get("threading"), "_active", {}).get(_thread.get_ident())
    entry = describe(kind, error, stacks.text(getattr(thread, "_name", "")))
    kept = list(page.notes.get("errors", ()))
    identity = (id(error), type(error), entry["message"])
    if kept and identity == _last and kept[-1]["steps"] == entry["steps"]:  # the same one, a little further on
        if kind in ("logged", kept[-1]["kind"]):
            return
        entry["time"] = kept.pop()["time"]
    _last = identity
    if len(kept) >= KEPT:  # a chatty log must not push out the death of a thread
        kept.remove(next((old for old in kept if old["kind"] == "logged"), kept[0]))
    page.note(errors=[*kept, entry])


def record_uncaught() -> None:
    """Record the exception that ended the main thread. It is in `sys.last_value`, so no excepthook is needed."""
    noted = any(error["kind"] == "uncaught" for error in page.notes.get("errors", ()))
    if not noted and not hasattr(sys, "ps1"):
        record("uncaught", getattr(sys, "last_value", None))


def _formatted(_: object, _type: object = None, error: object = None, *_rest: object) -> None:
    """Record an exception whose traceback is being formatted, as uncaught, logged or such, judging by the caller."""
    frames = stacks.walk(sys._getframe())
    if any(frame.f_code.co_name == "call_exception_handler" for frame in frames):
        return record("future", error)  # an asyncio task that nobody awaited
    for frame in frames:
        if frame.f_code.co_filename.endswith("/traceback.py"):
            if frame.f_code.co_name == "__init__":
                break  # the cause of one that we have just seen
        else:
            return record(_KIND_BY_PRINTER.get(frame.f_code.co_name, "logged"), error)
    return None


def _logged(_logger: object, _name: object = None, level: int = 0, *_rest: object) -> None:
    if level >= 30:  # a warning written from inside an exception handler
        record("logged", sys.exc_info()[1])


def _sending_failed() -> None:
    """Record that a process had no descriptor left to send a tensor with. `multiprocessing` only prints that."""
    if isinstance(error := sys.exc_info()[1], OSError) and error.errno == _TOO_MANY_OPEN_FILES:
        record("feeder", error)


def _watch_threads(threading: Any) -> None:
    make = threading._make_invoke_excepthook  # rather than `excepthook`, which the job may replace

    def make_observed() -> Any:
        invoke = make()

        def observed(thread: Any) -> None:
            hooks.quietly(record, "thread", sys.exc_info()[1])
            invoke(thread)

        return observed

    hooks.replace(threading, "_make_invoke_excepthook", make_observed)
