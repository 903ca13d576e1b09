"""Declares what is known of joblib and submitit, which run functions in other processes and poll for results."""

from itertools import pairwise

from ..model.base import Stack
from . import cpython
from .base import Code, Library, Meaning, Message

_POLLING = (
    Code("joblib/parallel.py", "_retrieve", "retrieve"),
    Code("submitit/core/core.py", "wait"),
    Code("submitit/helpers.py", "as_completed", "monitor_jobs"),
)
_WORKER_LOOPS = (
    Code("joblib/externals/loky/process_executor.py", "_process_worker", copy="loky/process_executor.py"),
    Code("concurrent/futures/process.py", "_process_worker"),
)


def polls_workers(inside: Stack) -> bool:
    return any(code.on(inside) for code in _POLLING)


def is_idle_worker(stack: Stack) -> bool:
    """Return whether this is the main thread of an executor's worker that waits for a task."""
    return any(inner.function == "get" and outer in loop for inner, outer in pairwise(stack) for loop in _WORKER_LOOPS)


def runs_a_task(stack: Stack) -> bool:
    """Return whether this is the main thread of a worker of a pool or an executor, inside the function it was sent."""
    for depth, frame in enumerate(stack):
        if any(frame in loop for loop in (cpython.POOL_WORKER, *_WORKER_LOOPS)):
            return not cpython.is_only_standard(stack[:depth]) and not is_idle_worker(stack)
    return False


LIBRARY = Library(
    name="a pool",
    checked="joblib 1.6 and submitit 1.5",
    packages=("joblib", "loky", "submitit"),
    is_plumbing=True,
    messages=(
        Message(  # joblib's, and that of the pool in `datasets.map`
            r"TerminatedWorkerError|subprocesses has abruptly died",
            Meaning.WORKER_GONE,
            "a pool's worker",
            "find what ended the worker: most often it is lack of memory, and with one process a crash shows directly.",
        ),
    ),
)
