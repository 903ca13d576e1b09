"""Declares what is known of Python's standard library: its threads, its blocking calls and its shells."""

import re
import signal
from itertools import pairwise

from ..model.base import Stack
from ..model.threads import SignalKind
from .base import Code, Library, Meaning, Message, Role
from .paths import is_standard, module_path

PROGRAM_NAME = re.compile(r"python(?:(\d)\.(\d+))?[\d.t]*")
SKIPS_SITECUSTOMIZE = re.compile(r"-[bBdiOPqRsuvx]*([IES])")  # a word of the command line
FATAL_SIGNALS = {"Aborted": signal.SIGABRT, "Segmentation fault": signal.SIGSEGV, "Bus error": signal.SIGBUS}

THREADING = Code("threading.py")
CONDITION_WAIT = Code("threading.py", "wait")
THREAD_JOIN = Code("threading.py", "join", "_shutdown")
QUEUE = Code("queue.py")
FUTURE = Code("concurrent/futures/_base.py")
THREAD_POOL = Code("concurrent/futures/thread.py")
LOGGING = Code("logging/__init__.py")
LOGGING_EMIT = Code("logging/__init__.py", "emit")
SELECTORS = Code("selectors.py")
SUBPROCESS = Code("subprocess.py")
ASYNCIO_LOCK = Code("asyncio/locks.py", "acquire")
JOINS_THREADS_AT_EXIT = Code("threading.py", "_shutdown")
EXITING = (JOINS_THREADS_AT_EXIT, Code("multiprocessing/util.py", "_exit_function"))
SOCKETS = (Code("socket.py"), Code("ssl.py"))
DEBUGGERS = (Code("pdb.py"), Code("bdb.py"))
PROMPTS = (*DEBUGGERS, Code("code.py"), Code("getpass.py"))

PROCESS_START = Code("multiprocessing/process.py", "_bootstrap")
SPAWNING = Code("multiprocessing/spawn.py", "_main")
FORK = Code("multiprocessing/popen_fork.py", "_launch")
FORK_SERVER = Code("multiprocessing/forkserver.py", "main")
PROCESS_POOL = Code("multiprocessing/pool.py")
POOL_WORKER = Code("multiprocessing/pool.py", "worker")
PROCESS_JOIN = Code("multiprocessing/process.py", "join")
SERVER_LOOP = Code("socketserver.py", "serve_forever")
MANAGER_SERVER = Code("multiprocessing/managers.py", "serve_forever")
POOL_TERMINATE = Code("multiprocessing/pool.py", "_terminate_pool")
ACCEPT = Code("socket.py", "accept")
MANAGER_LOCK = Code("multiprocessing/managers.py", "acquire", "__enter__")
QUEUE_FLUSH = Code("multiprocessing/queues.py", "_finalize_join")
PROCESS_QUEUE = Code("multiprocessing/queues.py")
PROCESS_QUEUE_GET = Code("multiprocessing/queues.py", "get")
QUEUE_FEEDER = Code("multiprocessing/queues.py", "_feed")
PROCESS_LOCKS = Code("multiprocessing/synchronize.py")
CONNECTION = Code("multiprocessing/connection.py")
UNPICKLES = Code("multiprocessing/connection.py", "recv")
READS_BODY = "self._recv(size)"  # the source of the line that reads a message, once its length has come
RESOURCE_SHARER = Code("multiprocessing/resource_sharer.py")

STARTED_BY_MULTIPROCESSING = re.compile(r"from multiprocessing\.(spawn|forkserver|resource_tracker) import")

BREAKPOINT_FIX = "remove the breakpoint; `PYTHONBREAKPOINT=0` turns off `breakpoint()` for a whole job."
PROMPT_FIX = "give the answer ahead, by a flag or a variable, or run with `< /dev/null` to fail at once."
POOL_FIX = "`multiprocessing.Pool` loses the task of a dead worker; `ProcessPoolExecutor` raises instead."

_MULTIPROCESSING = Code("multiprocessing/")
_RUNS_A_CALLBACK = Code("asyncio/events.py", "_run")
_SHELLS = (Code("ipykernel/"), Code("IPython/"), Code("_pyrepl/"), Code("code.py"))


def is_multiprocessing(stack: Stack) -> bool:
    """Return whether this is the main thread of a process that the multiprocessing module started."""
    return bool(PROCESS_START.on(stack) or SPAWNING.on(stack))


def since_its_start(stack: Stack) -> Stack:
    """Return a stack without the parent's frames, which a forked child keeps below its own and never returns to."""
    start = PROCESS_START.on(stack)
    return stack[: stack.index(start)] if start else stack


def is_only_standard(stack: Stack) -> bool:
    """Return whether all the frames of a stack are in Python's standard library."""
    return all(is_standard(module_path(frame.file)) for frame in stack)


def waits_for_a_thread(stack: Stack) -> bool:
    """Return whether a stack ends in the standard library's own code for threads, queues and pools."""
    return any(code.on(stack[:1]) for code in (THREADING, QUEUE, THREAD_POOL, LOGGING, _MULTIPROCESSING))


def is_in_fork_hook(stack: Stack) -> bool:
    """Return whether a fork that multiprocessing has begun is running a function of `os.register_at_fork`."""
    return any(outer in FORK and inner not in _MULTIPROCESSING for inner, outer in pairwise(since_its_start(stack)))


def built_on_condition(stack: Stack) -> SignalKind:
    """Return the kind of object, such as a queue or a future, behind a thread's wait on a Condition."""
    kinds: tuple[tuple[Code, SignalKind], ...] = ((QUEUE, "queue"), (FUTURE, "future"), (PROCESS_POOL, "pool result"))
    return next((kind for code, kind in kinds if code.on(stack[:4])), "event")


def is_polling(stack: Stack) -> bool:
    """Return whether a stack waits for a queue to have an item, as opposed to receiving or unpickling one."""
    return stack[0].function in ("select", "wait", "poll", "_poll", "get", "__enter__")


def omits_its_class(message: str) -> bool:
    """Return whether an error message starts with a bare `__init__()`, as Python 3.9's do for wrong arguments."""
    return message.startswith("__init__()")


def is_idle_pool_worker(stack: Stack) -> bool:
    """Return whether this is the main thread of a `Pool`'s worker that waits for a task."""
    return any(inner in PROCESS_QUEUE_GET and outer in POOL_WORKER for inner, outer in pairwise(stack))


def runs_in_an_event_loop(stack: Stack) -> bool:
    """Return whether a stack is a coroutine's or a callback's, bar a notebook's cell, which its kernel runs as one."""
    return bool(_RUNS_A_CALLBACK.on(stack)) and not any(shell.on(stack) for shell in _SHELLS)


def is_between_cells(stack: Stack) -> bool:
    """Return whether a notebook's or a REPL's main thread waits for input. The plain REPL then has no frames."""
    running = any(frame.function in ("run_code", "runcode") for frame in stack)
    return not running and (not stack or any(shell.on(stack) for shell in _SHELLS))


def _is_idle_feeder(stack: Stack) -> bool:
    return len(stack) > 1 and stack[0] in CONDITION_WAIT and stack[1] in QUEUE_FEEDER


def _is_idle_sharer(stack: Stack) -> bool:
    """Return whether a stack is multiprocessing's resource-sharer thread, idle and waiting for a connection."""
    return bool(ACCEPT.on(stack[:1]) and RESOURCE_SHARER.on(stack[3:4]))


LIBRARY = Library(
    name="Python",
    checked="3.9 to 3.13",
    threads={RESOURCE_SHARER: Role.HOUSEKEEPING, Code("multiprocessing/resource_tracker.py"): Role.HOUSEKEEPING},
    waiting_threads={_is_idle_feeder: Role.IDLE, _is_idle_sharer: Role.IDLE},
    messages=(
        Message(r"^KeyboardInterrupt\b", Meaning.RELAYED),
        Message(r"^(bdb\.)?BdbQuit", Meaning.GAVE_UP),
        Message(r"BrokenProcessPool", Meaning.WORKER_GONE),
        Message(
            r"No space left on device|Disk quota exceeded",
            Meaning.EXHAUSTED,
            "disk space",
            "free some space, or write somewhere larger.",
        ),
    ),
)
