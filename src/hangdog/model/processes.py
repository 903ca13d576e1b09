"""Describes one process at one moment, alive or not."""

import re
import signal
from typing import Literal

from .base import Quote, Record, Stack
from .branches import Ways
from .collectives import Exchanges, Membership
from .tasks import Runner
from .threads import PastThread, Reach, Thread

ErrorKind = Literal["uncaught", "handling", "thread", "future", "feeder", "loader", "logged"]

IO_URING = "anon_inode:[io_uring]"

_EVALUATES = re.compile(r"(?i)(?:^|_)(?:eval|val(?:id|$|_))")  # in the name of a function


class Error(Record):
    """Records an exception. The kind `handling` means it is still being handled; `loader`, a DataLoader raised it."""

    kind: ErrorKind
    type: str
    message: str = ""
    stack: Stack = ()
    time: float = 0.0  # as in `Event`
    steps: int | None = None  # that the process had finished by then
    thread: str = ""
    quotes: tuple[Quote, ...] = ()
    at_the_end: bool = False  # little follows it in its log
    order: int = 0  # as in `Event`
    root: "Error | None" = None  # the first of its chain, if it was raised while another was being handled

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def gist(self) -> str:
        """Return the start of the exception's text without numbers, which is the same for one error on all ranks."""
        return re.sub(r"[\d.]+(?: [KMG]iB| bytes)?", "", self.text)[:60]


class Exit(Record):
    code: int | None = None  # negative for a signal; None where nobody told us
    time: float = 0.0
    asked: bool = False  # its parent or launcher ended it
    stack: Stack = ()  # of its main thread at a fatal signal
    native: bool = False  # that signal came from a thread that runs no Python
    called_at: Stack = ()  # where a rank called `sys.exit`
    quotes: tuple[Quote, ...] = ()
    order: int = 0  # as in `Event`

    @property
    def is_termination(self) -> bool:
        """Return whether another process ended this one, as a launcher ends the ranks that are left."""
        return self.asked or self.code == -signal.SIGTERM


class Loader(Record):
    """Describes one DataLoader: where it was made, its length, and how far its latest epoch has come."""

    created: Stack = ()
    iterated: Stack = ()
    length: int | None = None
    workers: int = 0
    persistent: bool = False
    training: bool = False  # the optimizer stepped between two of its batches
    passes: int = 0
    served: int = 0
    served_before: int | None = None  # in the pass before
    total: int = 0
    state: Literal["active", "exhausted", "left"] = "active"
    startup_s: float = 0.0  # from the start of a pass to its first batch, over all passes but the first


class Progress(Record):
    steps: int = 0
    batches: int = 0
    marks: int = 0  # calls of hangdog.progress()
    loaders: tuple[Loader, ...] = ()  # the one begun last comes last
    phase: str | None = None  # from hangdog.phase()
    patience_s: float | None = None
    resumed_at: int = 0  # steps that were finished before this process began, where a remedy has worked that out
    checkpoint_step: int | None = None  # from the start of training: when it last saved its weights itself
    trainers: tuple[int, ...] = ()  # the tids of the first few threads that took optimizer steps
    queued: int | None = None  # of `steps`, those that its GPU had not taken, where a save has found that out

    @property
    def count(self) -> int:
        return self.steps + self.batches + self.marks

    @property
    def current_phase(self) -> str | None:
        """Return the name given to `hangdog.phase()`, or else `training` or `validation` by the active DataLoader."""
        latest = self.loaders[-1] if self.loaders else None
        if self.phase or not latest or latest.state != "active" or not self.steps:
            return self.phase
        return "training" if latest.training else "validation" if self._only_evaluates(latest) else None

    def _only_evaluates(self, loader: Loader) -> bool:
        """Return whether a loader with no optimizer step so far is for validation, and not a new one for training."""
        trained = sum(each.total for each in self.loaders if each.training)
        gone_by = max(loader.served, loader.served_before or 0)
        is_named = any(_EVALUATES.search(frame.function) for frame in loader.iterated)
        return is_named or gone_by > trained / self.steps + 1


class Descriptor(Record):
    kind: Literal["pipe", "fifo", "unix", "tcp", "terminal", "file", "other"]
    channel: str  # the same for every descriptor of one pipe, socket or file on a node
    reads: bool = False
    writes: bool = False
    path: str = ""
    peer: str | None = None  # `channel` of a socket's other end, where that is on this node
    outside: bool = False  # a process that is not part of the job has it too
    locked: bool = False  # a file lock is held through it
    record_lock: bool = False  # that lock ends when its process closes any descriptor of the file
    local: str = ""  # TCP: address and port
    remote: str = ""
    state: str = ""  # TCP: established, syn-sent, listen and so on
    unsent: int = 0  # bytes that the peer has not acknowledged
    unread: int = 0
    retries: int = 0  # TCP retransmissions and probes that went unanswered in a row
    hangs_up: bool = False  # the far side of a terminal: to close it signals the processes on that terminal

    @property
    def is_timer(self) -> bool:
        return self.channel in ("anon_inode:[timerfd]", IO_URING)


class Fork(Record):
    """Records what the parent's other threads were doing when this process was forked."""

    threads: tuple[PastThread, ...] = ()
    native_threads: int = 0


class Remedy(Record):
    """Records a recovery action that was done or tried, such as replacing loader workers or restarting the job."""

    kind: str  # heal, rescue, restart or kill
    done: bool  # False: refused or failed
    text: str
    time: float = 0.0
    stack: Stack = ()
    dead: tuple[int, ...] = ()  # pids of the workers whose death called for it


class Process(Record):
    pid: int  # a log reader makes up a negative one where the log has none
    node: str = ""
    parent: int | None = None  # the process that asked for it, which for a forkserver's child is not the ppid
    name: str = ""  # program and script, never their arguments
    rank: int | None = None  # set on the rank's own process, not on its workers
    world_size: int | None = None
    joined: bool = False  # it has called init_process_group, so `rank` is not just inherited from the environment
    left_groups: bool = False  # it has destroyed its process groups, and not over an exception
    probe: Literal["answered", "silent", "absent"] = "absent"
    threads: tuple[Thread, ...] = ()
    ended_threads: tuple[PastThread, ...] = ()
    descriptors: dict[int, Descriptor] | None = None  # None: could not be read
    # Each of the next six is None where it was not seen.
    semaphores: frozenset[str] | None = None  # shared between processes, by device and inode
    alarm: bool | None = None  # an alarm or a timer may go off
    handlers: Reach | None = None  # what its signal handlers could do; `guessed` if it has any, or hooks in a poll
    handles_children: bool | None = None  # it has a handler of its own for SIGCHLD
    callbacks: Reach | None = None  # the `calls` of the job's functions that it has handed to other code
    restarts_left: int | None = None  # how many more times its launcher would replace it
    handled: frozenset[int] = frozenset()  # the objects of `handlers`, as the first edition of evidence has them
    progress: Progress | None = None
    memberships: tuple[Membership, ...] = ()
    gpus: tuple[str, ...] = ()  # UUIDs
    frameworks: tuple[str, ...] = ()
    versions: dict[str, str] = {}  # of the packages that its threads are in, such as `numpy 2.4.6`
    descriptor_limit: int | None = None  # set only where it has used up nearly all of them
    rss: int | None = None
    origin: Stack = ()  # where it was started
    multiprocessing: bool = False  # started by that module
    fork: Fork | None = None
    errors: tuple[Error, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    exiting: bool = False  # its Python has ended, so `memberships` are as they were then, and may since have advanced
    exit: Exit | None = None
    seen: int = 0  # in a log: where its threads are shown, as in `Event.order`
    quotes: tuple[Quote, ...] = ()
    exchanges: Exchanges | None = None
    test: str | None = None  # the id of the test that it is running
    runner: Runner | None = None
    blind_spot: str = ""  # sentences on a part of the job that is not seen, which is this process or works for it
    twins: tuple[int, ...] = ()  # in a large job: ranks that wait just as this one does, and are left out
    left_out: int = 0  # in a large job: a hash of the state of the node's idle threads, which are left out
    ways: dict[str, tuple[Ways, ...]] = {}  # by file: how it went at the branches that it is seen to reach

    @property
    def main(self) -> Thread | None:
        for thread in self.threads:
            if thread.tid == self.pid:
                return thread
        return None

    @property
    def outlives_its_groups(self) -> bool:
        """Return whether it has destroyed its process groups, and since then has neither failed nor finished."""
        has_failed = any(error.kind == "uncaught" for error in self.errors)
        return self.left_groups and not has_failed and (self.exit is None or self.exit.is_termination)

    @property
    def is_done(self) -> bool:
        """Return whether it has left the other ranks of its own accord, and with no failure."""
        return self.outlives_its_groups or (self.exit is not None and self.exit.code == 0)

    @property
    def last_stack(self) -> Stack:
        """Return the stack of the uncaught exception, or else where the main thread is or was last seen."""
        failed = next((error.stack for error in reversed(self.errors) if error.kind == "uncaught"), ())
        return failed or (main.stack if (main := self.main) else ()) or (self.exit.stack if self.exit else ())

    @property
    def ranks(self) -> tuple[int, ...]:
        """Return this process's rank, if any, and the ranks in the same state that it stands for in a large job."""
        return () if self.rank is None else (self.rank, *self.twins)
