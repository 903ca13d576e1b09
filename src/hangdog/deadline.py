"""Puts deadlines on calls that can block for good, such as a read from a dead file server.

Such a call cannot be broken off, so it runs on a thread that can be left behind. A thread pool would not do: its
threads are joined at exit, and one stuck call would hold up those queued after it.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

MOST_ABANDONED = 3  # of one call: any more fail at once, and other calls are not affected

_abandoned: dict[threading.Thread, Hashable] = {}


class CallAbandoned(BaseException):
    """Raised to end a call that nobody waits for any more. `except Exception` does not catch it."""


class BackgroundCall(threading.Thread, Generic[T]):
    """Calls a function on a thread of its own, which starts at once and can be left behind."""

    def __init__(self, function: Callable[..., T], *args: Any, on_done: Callable[[], None] = lambda: None) -> None:
        super().__init__(name=_name(function), daemon=True)
        self.done = self.cancelled = False
        self._function, self._arguments, self._on_done = function, args, on_done
        self._error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._value = self._function(*self._arguments)
        except (Exception, CallAbandoned) as error:
            self._error = error
        self.done = True
        self._on_done()

    def result(self, seconds: float = 0.0) -> T:
        """Return the function's result or raise its exception. Raise TimeoutError if it takes over `seconds` more."""
        if not self.done:
            self.join(seconds)
        if not self.done:
            raise TimeoutError(f"no answer within {seconds:g} s")
        if self._error:
            raise self._error
        return self._value


def is_cancelled() -> bool:
    """Return whether the `BackgroundCall` that runs on this thread has been cancelled."""
    return getattr(threading.current_thread(), "cancelled", False)


def stop_if_cancelled() -> None:
    if is_cancelled():
        raise CallAbandoned


def each_within(seconds: float, function: Callable[[K], T], keys: Iterable[K]) -> dict[K, T]:
    """Call `function` on all keys at once, and return the results that came within `seconds`, by key."""
    stuck, name = _still_stuck(), _name(function)
    calls = {key: BackgroundCall(function, key) for key in keys if stuck[name, key] < MOST_ABANDONED}
    deadline = time.monotonic() + seconds
    for call in calls.values():
        call.join(max(0.0, deadline - time.monotonic()))
    _abandoned.update({call: (name, key) for key, call in calls.items() if not call.done})
    return {key: call.result() for key, call in calls.items() if call.done}


def within(seconds: float, function: Callable[..., T], *args: Any) -> T:
    for result in each_within(seconds, lambda _: function(*args), [_name(function)]).values():
        return result
    raise TimeoutError(f"no answer within {seconds:g} s")


class Guard:
    """Runs calls into one file system under a deadline. While any of them is stuck, the rest fail at once."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._stuck: BackgroundCall[Any] | None = None

    def __call__(self, function: Callable[..., T], *args: Any) -> T:
        if self._stuck and not self._stuck.done:
            raise TimeoutError(f"no answer within {self.seconds:g} s")
        call = BackgroundCall(function, *args)
        try:
            return call.result(self.seconds)
        finally:
            if not call.done:
                self._stuck = call


def _name(function: Callable[..., object]) -> str:
    return getattr(function, "__qualname__", "")


def _still_stuck() -> Counter[Hashable]:
    for thread in list(_abandoned):
        if not thread.is_alive():
            _abandoned.pop(thread, None)
    return Counter(list(_abandoned.values()))
