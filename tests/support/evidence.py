"""Pieces of evidence for tests that build their own."""

from hangdog.model.threads import Reach

# The fields of a process that was looked at in full, and has no alarm, signal handler or hidden callback.
SEEN_IN_FULL = {
    "descriptors": {},
    "semaphores": frozenset(),
    "alarm": False,
    "handlers": Reach(complete=True),
    "handles_children": False,
    "callbacks": Reach(complete=True),
    "restarts_left": 0,
}
