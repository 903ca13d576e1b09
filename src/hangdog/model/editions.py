"""Reads evidence that an earlier release stored.

The first edition left out a fact both where it was false and where it had not been seen. Now only the second is left
out. A stored incident is replayed and never acted on, so it is given the meaning that it had when it was stored.
"""

from .processes import Process
from .threads import Reach, Thread


def from_first_edition(process: Process) -> None:
    """Fill in the fields of a process that version 1 of the stored format left implicit. Stated ones are kept."""
    answered = process.probe == "answered"
    listed = any(thread.ident is not None for thread in process.threads)
    process.semaphores = process.semaphores or frozenset()
    process.alarm = bool(process.alarm)
    process.restarts_left = 0
    if not answered or _was_inspected(process):
        process.handlers = Reach(complete=True, objects=process.handled, guessed=bool(process.handled))
        process.handles_children = bool(process.handles_children)
        process.callbacks = Reach(complete=True)
    for thread in process.threads:
        foreign = listed and thread.ident is None and thread.tid != process.pid
        thread.native = foreign and not _may_be_watchdog(thread)
        thread.has_children = thread.tid == process.pid
        if answered and thread.stack and thread.reach is None:
            thread.reach = Reach(complete=False)


def from_second_edition(process: Process) -> None:
    """Upgrade a process stored in format 2: mark each search of a thread's variables as complete for near objects.

    In that format, a search that gave up did not overrule what the thread's library is known to do.
    """
    for thread in process.threads:
        if thread.reach:
            thread.reach.nearby_complete = True


def _was_inspected(process: Process) -> bool:
    """Return whether a stored process's locks and queues seem to have been read, as each awaited Condition is named."""
    tops = [(thread, thread.stack[0]) for thread in process.threads if thread.stack]
    waiting = [thread for thread, top in tops if top.function == "wait" and top.file.endswith("/threading.py")]
    return not waiting or any(thread.subjects for thread in waiting)


def _may_be_watchdog(thread: Thread) -> bool:
    """Return whether a native thread could be faulthandler's watchdog, which waits in a futex with a time-out."""
    if thread.name.startswith(("pt_nccl", "pt_gloo")):  # torch has named it, whereas faulthandler's inherits a name
        return False
    return thread.syscall is not None and thread.syscall.kind == "futex" and bool(thread.syscall.timed)
