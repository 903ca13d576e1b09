"""The states of a supervisor, and the one place where it waits.

A look or a rescue can take minutes, or never return, and meanwhile the job may exit or be told to stop. A watcher
thread that shares state with the main one cannot be stopped in time, and then both act. An event loop with callbacks
would scatter an examination, which is a plain sequence, over many handlers. So one thread runs straight-line code,
hands each blocking call to a thread that decides nothing, and waits for it here. The state says which event ends the
wait, which then raises `CallAbandoned`.

The hole: a call that is stuck in the kernel cannot be stopped. Its result is dropped, and that attempt's node is not
used again until it returns.
"""

import logging
import time
from collections.abc import Callable
from enum import Enum, auto
from math import inf
from typing import Any, TypeVar

from ..deadline import BackgroundCall, CallAbandoned
from .process.job import Job

T = TypeVar("T")

LONGEST_PAUSE_S, SUSPENDED_S = 1.0, 5.0
LAST_WORDS_S = 9.0  # and a pause: well inside the 30 s that Slurm and Kubernetes leave between TERM and KILL
SAVING_S = 600.0  # a scheduler that allows less sends KILL
NODE_S = 15.0  # for a call to the node in a state that the job's end does not cut short

log = logging.getLogger(__name__)


class Phase(Enum):
    """What the supervisor is doing, which decides the events that cut its waits short."""

    STARTING = auto()
    WATCHING = auto()
    EXAMINING = auto()
    RESPONDING = auto()  # to a verdict, or to the node that leads
    SAVING = auto()
    LAST_LOOK = auto()
    POST_MORTEM = auto()
    ENDING = auto()
    AGREEING = auto()
    BACKING_OFF = auto()


def _is_over(job: Job) -> bool:
    return job.ended or job.terminated


def _is_asked_to_stop(job: Job) -> bool:
    return job.stop_signal is not None


# The event that ends a wait in each state, and how long after it.
_CUT_SHORT = {
    Phase.WATCHING: (_is_over, 0.0),
    Phase.EXAMINING: (_is_over, 0.0),
    Phase.RESPONDING: (_is_over, LAST_WORDS_S),
    Phase.SAVING: (_is_asked_to_stop, SAVING_S),
    Phase.LAST_LOOK: (_is_over, LAST_WORDS_S),
    Phase.POST_MORTEM: (_is_asked_to_stop, LAST_WORDS_S),
    Phase.AGREEING: (_is_asked_to_stop, 0.0),
    Phase.BACKING_OFF: (_is_asked_to_stop, 0.0),
}


class Clock:
    """A monotonic clock that stands still while the supervisor is suspended, as the job most likely is too."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._last, self._lost_s = time.monotonic(), 0.0

    def now(self) -> float:
        before, self._last = self._last, time.monotonic()
        if self._last - before > LONGEST_PAUSE_S + SUSPENDED_S:
            self._lost_s += self._last - before
        return self._last - self._lost_s

    def pause(self, seconds: float) -> None:
        """Sleep for at most `seconds`, or until a signal comes, a child ends or a call returns."""
        self._job.wait(min(seconds, LONGEST_PAUSE_S))

    def start(self, function: Callable[..., T], *args: Any) -> BackgroundCall[T]:
        return BackgroundCall(function, *args, on_done=self._job.wake)


class Lifecycle:
    """Runs blocking calls on other threads, and waits for them in a way that the job's end can cut short."""

    def __init__(self, job: Job, clock: Clock) -> None:
        self.state = Phase.STARTING
        self.now = clock.now
        self._job, self._clock = job, clock
        self.begin(0)

    def begin(self, attempt: int) -> None:
        self.attempt = attempt
        self._noticed: dict[object, float] = {}  # when each event was first seen
        self._node_call: BackgroundCall[Any] | None = None
        self._node_is_stuck = False

    def enter(self, state: Phase) -> None:
        if state is not self.state:
            log.debug("attempt %d: %s", self.attempt, state.name.lower())
            self.state = state

    @property
    def is_watching(self) -> bool:
        return self.state in (Phase.WATCHING, Phase.EXAMINING, Phase.RESPONDING)

    def wait(self, until: Callable[[], bool], seconds: float = inf) -> bool:
        """Wait for `until()` to be true, and return whether it was in time. Signals to the job are still forwarded."""
        deadline = self.now() + seconds
        while not until():
            if (left := deadline - self.now()) <= 0:
                return False
            self._clock.pause(left)
        return True

    def sleep(self, seconds: float) -> None:
        if self.wait(self._is_cut_short, seconds):
            raise CallAbandoned

    def finish(self, function: Callable[..., T], *args: Any) -> T:
        """Run a function that times itself out on another thread, and return its result even if the job ends."""
        call = self._clock.start(function, *args)
        self.wait(lambda: call.done)
        return call.result()

    def compute(self, function: Callable[..., T], *args: Any) -> T:
        """Run a pure function on another thread and return its result, or raise CallAbandoned at the job's end."""
        return self._await(self._clock.start(function, *args), inf)

    def ask(self, function: Callable[..., T], *args: Any) -> T:
        """Run a call that inspects or acts on the job on another thread, one at a time, and return its result."""
        seconds = inf if self.is_watching else NODE_S
        if (earlier := self._node_call) and not earlier.done:
            self._wait_for(earlier, 0 if self._node_is_stuck else seconds)
            log.debug("attempt %d: dropped the late result of %s", self.attempt, earlier.name)
        self._node_call = call = self._clock.start(function, *args)
        self._node_is_stuck = False
        return self._await(call, inf if self.state is Phase.SAVING else seconds)

    def _await(self, call: BackgroundCall[T], seconds: float) -> T:
        self._wait_for(call, seconds)
        return call.result()

    def _wait_for(self, call: BackgroundCall[Any], seconds: float) -> None:
        in_time = self.wait(lambda: call.done or self._is_cut_short(), seconds)
        if not call.done:
            call.cancelled, self._node_is_stuck = True, not in_time
            log.debug("attempt %d: called off %s", self.attempt, call.name)
            raise CallAbandoned if in_time else TimeoutError(f"{call.name} did not return within {NODE_S:g} s")

    def _is_cut_short(self) -> bool:
        event, after_s = _CUT_SHORT.get(self.state, (None, 0.0))
        if not (event and event(self._job)):
            return False
        now = self.now()
        return now >= self._noticed.setdefault(event, now) + after_s
