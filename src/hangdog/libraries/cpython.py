"""Python's standard library: its threads, its blocking calls and its shells."""

from ..model.base import Stack
from .base import Code, Library, Role

THREADING = Code("threading.py")
CONDITION_WAIT = Code("threading.py", "wait")
THREAD_JOIN = Code("threading.py", "join", "_shutdown")
QUEUE = Code("queue.py")
FUTURE = Code("concurrent/futures/_base.py")
THREAD_POOL = Code("concurrent/futures/thread.py")
LOGGING = Code("logging/__init__.py")
LOGGING_EMIT = Code("logging/__init__.py", "emit")
SOCKETS = (Code("socket.py"), Code("ssl.py"))
DEBUGGERS = (Code("pdb.py"), Code("bdb.py"))
PROMPTS = (*DEBUGGERS, Code("code.py"), Code("getpass.py"))

PROCESS_START = Code("multiprocessing/process.py", "_bootstrap")
FORK = Code("multiprocessing/popen_fork.py", "_launch")
FORK_SERVER = Code("multiprocessing/forkserver.py", "main")
PROCESS_POOL = Code("multiprocessing/pool.py")
PROCESS_QUEUE = Code("multiprocessing/queues.py")
PROCESS_QUEUE_GET = Code("multiprocessing/queues.py", "get")
QUEUE_FEEDER = Code("multiprocessing/queues.py", "_feed")
PROCESS_LOCKS = Code("multiprocessing/synchronize.py")
CONNECTION = Code("multiprocessing/connection.py")
RESOURCE_SHARER = Code("multiprocessing/resource_sharer.py")

_SHELLS = (Code("ipykernel/"), Code("IPython/"), Code("_pyrepl/"), Code("code.py"))


def is_multiprocessing(stack: Stack) -> bool:
    """Whether this is the main thread of a process that the multiprocessing module started."""
    return PROCESS_START.on(stack) is not None


def is_polling(stack: Stack) -> bool:
    """Whether it waits for a queue to have something, as opposed to receiving or unpickling it."""
    return stack[0].function in ("select", "wait", "poll", "_poll", "get", "__enter__")


def is_between_cells(stack: Stack) -> bool:
    """Whether the main thread of a notebook or a REPL waits for its next input. Python's plain one has no frames."""
    running = any(frame.function in ("run_code", "runcode") for frame in stack)
    return not running and (not stack or any(shell.on(stack) for shell in _SHELLS))


def _is_idle_feeder(stack: Stack) -> bool:
    return len(stack) > 1 and stack[0] in CONDITION_WAIT and stack[1] in QUEUE_FEEDER


LIBRARY = Library(
    name="Python",
    checked="3.9 to 3.13",
    threads={RESOURCE_SHARER: Role.HOUSEKEEPING, Code("multiprocessing/resource_tracker.py"): Role.HOUSEKEEPING},
    waiting_threads={_is_idle_feeder: Role.IDLE},
)
