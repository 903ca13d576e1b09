"""Tells a signal that was sent to us alone from one sent to the whole group or step, which the job has had already.

Nothing in the signal says which. So an idle process next to the job blocks the same signals, and /proc shows whether
one is waiting for it too. It reads a pipe of ours, and so ends when we do.
"""

import contextlib
import os
import time
from collections.abc import Collection

from ...collect.kernel import procfs

SENDER_S = 0.1  # Slurm signals a step's processes one after another


class GroupSignalDetector:
    """Tells whether a signal that the supervisor received was sent to its whole process group, and so to the job."""

    def __init__(self, numbers: Collection[int]) -> None:
        self.pid: int | None = None
        self._numbers = numbers
        self._seen: set[int] = set()
        self._start()

    def saw(self, number: int) -> bool:
        if self.pid and number not in self._seen:
            time.sleep(SENDER_S)
            if pending := {each for each in self._numbers if procfs.is_pending(self.pid, each)}:
                self._seen |= pending
                os.close(self._lifeline)  # a signal stays pending, so it takes a new process to see the next
                self._start()
        seen = number in self._seen
        self._seen.discard(number)
        return seen

    def _start(self) -> None:
        reader, self._lifeline = os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, reader, 0), (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
        actions = [*streams, (os.POSIX_SPAWN_DUP2, 1, 2)]
        self.pid = None
        with contextlib.suppress(OSError):
            self.pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions, setsigmask=self._numbers)
        os.close(reader)
