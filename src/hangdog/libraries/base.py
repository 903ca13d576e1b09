"""Defines the types with which a module of this package declares what is known of a library."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from ..model.base import Frame, Stack
from ..model.causes import Cause
from ..model.processes import Process
from ..model.threads import Thread
from .paths import module_path

T = TypeVar("T")

MOST_REMEMBERED = 512


def once_per_stack(function: Callable[[Stack], T]) -> Callable[[Stack], T]:
    """Decorate a function of a stack with a cache keyed by id(). Ranks share stack objects, and hashing is too slow."""
    known: dict[int, tuple[Stack, T]] = {}  # holding the stack keeps its id from being used again

    @functools.wraps(function)
    def remembering(stack: Stack) -> T:
        if (found := known.get(id(stack))) is None:
            if len(known) >= MOST_REMEMBERED:
                known.clear()
            found = known[id(stack)] = (stack, function(stack))
        return found[1]

    return remembering


class Code:
    """A matcher for frames in some functions of a library's file. A path that ends in `/` matches all below it."""

    def __init__(self, path: str, *functions: str, copy: str = "") -> None:
        """Match these functions, or any if none is given. `copy` is a second file with the same functions."""
        self.path, self.functions, self.copy = path, functions, copy

    def __contains__(self, frame: Frame) -> bool:
        if self.functions and frame.function not in self.functions:
            return False
        own = module_path(frame.file)
        return own.startswith(self.path) if self.path.endswith("/") else own in (self.path, self.copy or self.path)

    def on(self, stack: Stack) -> Frame | None:
        """Return the innermost frame of a stack that is in this code, or None."""
        return next((frame for frame in stack if frame in self), None)


class Role(Enum):
    """The purposes that a library's background thread or process can have. A thread without one may do anything."""

    HOUSEKEEPING = "runs none of the job's code"
    IDLE = "does nothing until it is handed work; known by where it waits, so a proof may rest on it"
    TRACKER = "logs or draws, and releases only those who have called into its library"
    COMMUNICATION = "carries out collectives, and runs the callbacks of those that finish"
    LAUNCHER = "waits for its children, for as long as they take"
    WATCHDOG = "ends whatever outlasts its time limit"
    SHELL = "runs other programs, and sets no alarm"
    UTILITY = "is a program that only logs, passes data on or serves: it sends no signals, and nobody waits for its end"
    TIMER = "is a program that only lets time pass"


@dataclass(frozen=True)
class CollectiveWrapper:
    """Describes a library function that runs a collective internally, such as `trainer.save_model()`."""

    function: str
    name: str  # as the user writes it
    fix: str | None = None  # for when only some ranks call it
    set_up_by: tuple[
        str, ...
    ] = ()  # for a feature that makes the call by itself: the classes or keywords that ask for it


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Describes how the collectives of one torch.distributed backend block, such as on a CUDA stream or on the CPU."""

    names: str  # a pattern for the name that it gives itself
    on_stream: bool  # a call returns once it is queued on a GPU; otherwise it blocks a thread
    one_sided: tuple[str, ...]  # collectives that a member can finish before all have come
    meets_at_first_call: bool = False  # that call blocks until the members have met, and is recorded only then
    barrier_is_all_reduce: bool = False  # of one element, so the two pair up


class Meaning(Enum):
    """The categories of a library's error messages, such as a lost peer, a time-out or an exhausted resource."""

    RELAYED = "a launcher passes on a child's failure, or a signal"
    PEER_GONE = "the process at the other end has gone"
    TIMED_OUT = "another process kept it waiting for too long"
    GAVE_UP = "a wait has ended without its result, and the fault may lie on either side"
    WORKER_GONE = "a worker has died; the pattern's group is its pid, and the text the kernel's name for it"
    EXHAUSTED = "a resource has run out; the text names it"
    DIAGNOSIS = "the library itself names the cause; the text is the summary"


@dataclass(frozen=True)
class Message:
    """A pattern for one of a library's exceptions, with what it means and how to fix it."""

    pattern: str  # searched for in `Type: message`
    meaning: Meaning
    text: str = ""
    fix: str = ""
    cause: Cause = "unknown"  # of a diagnosis


@dataclass(frozen=True, eq=False, kw_only=True)
class Library:
    name: str
    checked: str  # the versions that these facts were seen in
    packages: tuple[str, ...] = ()  # top-level packages, or paths inside one, such as `transformers/trainer`
    checkout: tuple[str, ...] = ()  # its folders, for a library that is often run without being installed
    is_plumbing: bool = False  # it only runs the job's code, so its lines are never shown in place of the user's
    modules: tuple[str, ...] = ()  # whose presence in a process shows that the job uses it

    native_threads: Mapping[str, Role] = field(default_factory=dict)  # by a pattern for the kernel's name
    unnamed_threads: Mapping[Callable[[Process, Thread], bool], Role] = field(default_factory=dict)  # native ones
    threads: Mapping[Code, Role] = field(default_factory=dict)  # by the code that they were started on
    waiting_threads: Mapping[Callable[[Stack], object], Role] = field(default_factory=dict)  # by where they are now
    training_threads: tuple[Code, ...] = ()  # code with which it runs the user's loop on a side thread
    daemons: tuple[str, ...] = ()  # patterns for the commands of its services, which are not looked at
    programs: Mapping[str, Role] = field(default_factory=dict)  # that are not Python, by name
    launcher_commands: tuple[str, ...] = ()  # programs, scripts and modules that start a job's ranks
    launcher_files: tuple[str, ...] = ()  # pieces of the paths of their code, for a stack that a log shows

    backends: tuple[Backend, ...] = ()  # the first that matches a name counts
    phases: Mapping[str, str] = field(default_factory=dict)  # by function name, or by the end of a file's path
    pipelines: tuple[Code, ...] = ()  # code that only the stages of a pipeline run
    calls: tuple[CollectiveWrapper, ...] = ()  # the first that is on a stack names the wait
    collective_names: str = ""  # a pattern for the names in a user's source that need all ranks, or steer what does
    work_waits: tuple[Callable[[Stack], object], ...] = ()  # for a collective that was started earlier, by the stack
    lone_call_fixes: Mapping[Code, str] = field(default_factory=dict)  # for any call into this code on too few ranks
    fixes: Mapping[Cause, str] = field(default_factory=dict)
    messages: tuple[Message, ...] = ()  # the first that matches counts

    def owns(self, file: str) -> bool:
        path = module_path(file)
        if not path:
            return any(f"/{folder}/" in file for folder in self.checkout)
        return any(re.match(rf"{package}\b", path) for package in self.packages)
