"""Describes one thread at one moment: what the kernel says of it, and the objects that it waits on and holds."""

from typing import Literal, TypeVar

from .base import Frame, Quote, Record, Stack
from .tasks import Owed

SyscallKind = Literal["futex", "read", "write", "poll", "wait", "sleep", "lock", "accept", "connect", "open", "other"]
SignalKind = Literal["queue", "event", "condition", "semaphore", "barrier", "future", "pool result"]


class Syscall(Record):
    """The system call that a thread sleeps in. None stands for "could not be read"."""

    kind: SyscallKind
    timed: bool | None = None
    fds: tuple[int, ...] = ()
    address: int | None = None  # of the futex
    shared: bool | None = None  # whether other processes can wake the futex
    semaphore: str | None = None  # the futex's entry in `Process.semaphores`
    library: str | None = None  # file name of the code that made the call
    child: int | None = None  # the one pid that a `wait` is for


class Subject(Record, tag_field="type"):
    """Base class for an object that a thread may be waiting on, such as a lock. Ids are addresses, never values."""


class Lock(Subject, tag="lock"):
    id: int
    locked: bool = True
    owner: int | None = None  # `Thread.ident`, of an RLock or an import lock
    module: str = ""  # whose import it guards


class Signal(Subject, tag="signal"):
    """A queue, event, future or the like that a thread waits on, and any thread of its process could complete."""

    id: int
    kind: SignalKind
    runner: int | None = None  # `Thread.ident` of the thread that runs a future


class Joined(Subject, tag="thread"):
    ident: int


class Child(Subject, tag="child"):
    pid: int


class Polled(Subject, tag="descriptors"):
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    id: int | None = None  # of the object that holds the set: with epoll, another thread may add to it meanwhile


class Fetch(Subject, tag="loader"):
    """The wait of a DataLoader iterator for a batch from its workers."""

    workers: tuple[int, ...]
    owing: tuple[int, ...]  # the workers whose answer would let the loop go on
    batch: int
    timed: bool = False  # the user gave the loader a time-out
    pin_thread: int | None = None  # `Thread.ident`


class Call(Subject, tag="call"):
    """The group, peer and time-out of a thread's torch.distributed call, which the Flight Recorder may omit."""

    group: str | None = None  # key in `Snapshot.groups`
    peer: int | None = None
    tag: int = 0
    timeout_s: float | None = None
    members: tuple[int, ...] = ()  # of a group that is being made
    ordinal: int | None = None  # how many groups this rank has made, which is what names the new one


class Handle(Subject, tag="handle"):
    """A native object of torch that the thread waits on: a collective's Work, a future or a store."""

    kind: Literal["work", "future", "store"]


class Results(Subject, tag="results"):
    """A wait for tasks that other processes run, as in `ray.get`."""

    timed: bool  # by the user
    owed: tuple[Owed, ...] = ()
    complete: bool = False  # those are all


class LockFile(Subject, tag="lock file"):
    """A file that a thread keeps trying to lock."""

    soft: bool  # the lock is the file's existence, so it outlives its holder
    opened_by: tuple[int, ...] = ()  # the job's processes that have it open, as its holder does


class Idle(Subject, tag="idle"):
    """Marks a library's background thread as having no queued work, according to that library's own variables."""


AnySubject = Idle | Results | Lock | Signal | Joined | Child | Polled | Fetch | Call | Handle | LockFile
S = TypeVar("S", bound=Subject)


class Hold(Record):
    """A lock that a thread holds, with the stack frame that acquired it."""

    id: int
    frame: Frame
    semaphore: str | None = None
    guessed: bool = False  # no `with` block names it, so it only seems to


class Reach(Record):
    """The locks, queues and descriptors that a thread could still use, found by following its variables and code."""

    complete: bool  # False: the search was cut short, so it may reach anything
    objects: frozenset[int] = frozenset()
    fds: frozenset[int] = frozenset()
    semaphores: frozenset[str] = frozenset()
    raw_io: bool = False  # its code uses descriptors by number
    communicates: bool = False  # its code refers to a torch.distributed operation
    interrupts: bool = False  # its code can signal a thread, or end or replace a process
    unlocks: bool = False  # its code releases locks by hand
    opens: bool = False  # its code opens files or receives descriptors, so it may come by a channel that it lacks
    guessed: bool = False  # of signal handlers: the job has some of its own, besides those that ask it to end
    nearby_complete: bool = False  # it covered at least the objects nearest to the thread
    calls: frozenset[str] = frozenset()  # the methods that end a wait, such as `put`, which the job's own code names


class NativeCall(Record):
    """A call into native code, such as `Tensor.item`, that a thread is still in, and for how long it has been."""

    name: str  # as the code spells it, such as `item`; empty for an operator
    seconds: float  # at least; 0 where the thread has run Python since it was last asked


WorkSign = Literal["bar", "output", "writing", "reading"]


class Work(Record):
    """Recent activity of a thread other than optimizer steps, such as an advancing progress bar or a growing file."""

    sign: WorkSign
    age_s: float


class Thread(Record):
    tid: int  # the main thread's is the pid; a log reader makes one up where the log has none
    name: str = ""
    ident: int | None = None  # Python's own id
    state: str = ""  # as in /proc: R, S, D, T; empty where unknown
    switches: int | None = None  # the same in two looks: the thread did not run between them
    cpu_s: float = 0.0
    io_bytes: int | None = None
    syscall: Syscall | None = None
    time_left_s: int | None = None  # until its timed wait on a futex ends; 0 if that could not be read
    stack: Stack = ()
    visited: tuple[Stack, ...] = ()  # where samples since the look before found it, the most frequent first
    native_call: NativeCall | None = None  # asked only of the main thread of a process that uses a GPU
    signalled: bool = False  # we woke it to get its stack
    subjects: tuple[AnySubject, ...] = ()  # innermost first
    holds: tuple[Hold, ...] = ()
    reach: Reach | None = None
    origin: Stack = ()  # where it was started
    tasks: tuple[Stack, ...] = ()  # where the tasks of its asyncio loop are suspended
    quotes: tuple[Quote, ...] = ()
    native: bool = False  # its process's Python threads were listed, and it is none of them
    in_handler: bool = False  # a signal handler is on its stack
    has_children: bool = False  # it started a process that lives, which may have asked to die with it
    work: tuple[Work, ...] = ()
    callee: Frame | None = None  # the native function that its innermost line calls, in its module's file
    native_stack: Stack = ()  # inside its innermost line; each frame's file is a shared object
    operands: dict[str, str] = {}  # the type and shape of the tensors and arrays on the user's line, by expression
    sample: int | None = None  # the index that a DataLoader has asked its dataset for
    in_one_call: bool = False  # it ran no Python while it was sampled; known only of a main thread
    holds_gil: bool = False  # known only where its stack was read from outside

    @property
    def inside(self) -> Stack:
        """Return the frames that are known to lie inside its innermost line of Python, innermost first."""
        return (*self.native_stack, *filter(None, [self.callee]))

    def subject(self, kind: type[S]) -> S | None:
        """Return the innermost object of this kind that the thread waits on, or None."""
        for each in self.subjects:
            if isinstance(each, kind):
                return each
        return None


class PastThread(Record):
    """The name and stack of a thread that has ended, or that ran in the parent when a process was forked."""

    name: str = ""
    ident: int | None = None
    stack: Stack = ()  # where it was at the fork; for one that ended, the function that it ran
    origin: Stack = ()
