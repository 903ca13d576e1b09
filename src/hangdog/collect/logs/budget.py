"""Limits how much of a file is read line by line, so that no log takes long however much it repeats itself.

Each trigger has a few lines of its own, so a rare message is always read. Beyond those it draws on a pool, and once
that is spent only its last line in each block is read. The pool is filled again for the end of the file, which is
where a hang shows. A job's files share these amounts, down to a least amount for each.
"""

from collections.abc import Iterable

OWN_LINES = 200
POOL_LINES = 20_000
ROUTINE_LINES = 2000  # the latest steps are all that is wanted of them
SEARCH_BYTES = 64 * 2**20  # of text that does not repeat, searched for every trigger
LEAST_SHARE = 1 / 64


class ReadBudget:
    def __init__(self, triggers: Iterable[bytes], routine: set[bytes], files: int) -> None:
        self._share = max(1 / files, LEAST_SHARE)
        self._routine = routine
        self._own = dict.fromkeys(triggers, 0.0)
        self._pool = 0.0
        self.search_bytes = SEARCH_BYTES / files

    def fill(self) -> None:
        self._pool = POOL_LINES * self._share
        for trigger in self._own:
            self._own[trigger] = ROUTINE_LINES * self._share if trigger in self._routine else OWN_LINES

    def trickle(self) -> None:
        for trigger, left in self._own.items():
            self._own[trigger] = 4 if trigger in self._routine else max(left, 1)

    def spend(self, trigger: bytes, lines: int) -> bool:
        if self._own[trigger] > 0:
            self._own[trigger] -= lines
        elif self._pool > 0 and trigger not in self._routine:
            self._pool -= lines
        else:
            return False
        return True
