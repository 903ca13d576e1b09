"""Reads evidence that an earlier release stored.

The first edition left out a fact both where it was false and where it had not been seen. Now only the second is left
out. A stored incident is replayed and never acted on, so it is given the meaning that it had when it was stored.
"""

from .processes import Process
from .threads import Reach


def from_first_edition(process: Process) -> None:
    """Fill in what that edition implied. Nothing that it stated is changed."""
    answered = process.probe == "answered"
    listed = any(thread.ident is not None for thread in process.threads)
    process.semaphores = process.semaphores or frozenset()
    process.alarm = bool(process.alarm)
    process.restarts_left = 0
    # A probe that had been asked would have named the object of each wait on a Condition.
    tops = [(thread, thread.stack[0]) for thread in process.threads if thread.stack]
    waiting = [thread for thread, top in tops if top.function == "wait" and top.file.endswith("/threading.py")]
    if not answered or any(thread.subjects for thread in waiting) or not waiting:
        process.handlers = Reach(complete=True, objects=process.handled, guessed=bool(process.handled))
        process.handles_children = bool(process.handles_children)
        process.callbacks = Reach(complete=True)
    for thread in process.threads:
        # Nothing was noted of faulthandler's watchdog, which is a native thread in a timed futex.
        may_be_watchdog = thread.syscall is not None and thread.syscall.kind == "futex" and thread.syscall.timed
        thread.native = listed and thread.ident is None and thread.tid != process.pid and not may_be_watchdog
        if answered and thread.stack and thread.reach is None:
            thread.reach = Reach(complete=False)
