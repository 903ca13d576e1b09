"""Heals a loader whose workers each have a position in the data: an iterable dataset, or a StatefulDataLoader.

Such a position dies with its worker. So a new iterator begins the pass again, from the generators that it began with,
and is read up to where the old one was. It replaces the old one only if each of those batches came out the same. A
loader that can tell its state is first tried from a recent one, which spares most of the reading.
"""

from __future__ import annotations

import copy
import time
from array import array
from collections import Counter, deque
from typing import Any, Callable

import torch

from ...probe import hooks, page, wire
from ..state.components import generators, passes
from . import obstacles, pool, worker, worker_status
from .faults import Fault, record
from .healer import Healer

REPLAY_S = 600.0
ESTIMATE_AFTER_S = 10.0
STATE_EVERY = 64  # batches
MOST_TRIES = 3  # at one batch
SAMPLED = 1024  # elements of each tensor
ATTRIBUTE = "_hangdog_replayer"


class _Differs(Exception):
    """Raised when a new DataLoader iterator cannot be shown to give the old one's batches. The message says why."""


class Replayer(Healer):
    """Replaces the failed workers of an iterable or stateful DataLoader by rereading the epoch, with checksums."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._plan = copy.copy(loader)  # the job may drop its loader and keep the iterator
        self._plan._iterator = None
        self._first_state = copy.deepcopy(getattr(loader, "next_iter_state", None))
        self.note_order()

    def note_order(self, is_later_pass: bool = False) -> None:
        """Save the random generator states that decide the DataLoader's shuffle. Call it just before an epoch."""
        self._order = passes.order_of([self._plan])
        self._first_state = None if is_later_pass else self._first_state
        self._start_record(0)

    def _start_record(self, position: int) -> None:
        self._first, self._digests = position, array("q")
        self._states: deque[Any] = deque(maxlen=2)
        self._tries: Counter[int] = Counter()

    def next_batch(self, iterator: Any, stock: Callable[[Any], Any]) -> Any:
        """Return the next batch from `stock`, torch's `_next_data`, replacing the DataLoader's workers if they fail."""
        if iterator._num_yielded != self._first + len(self._digests):  # it began in the middle, or a batch raised
            self._start_record(iterator._num_yielded)
        if hasattr(iterator, "state_dict") and self._digests and not len(self._digests) % STATE_EVERY:
            self._states.append(hooks.attempt(lambda: copy.deepcopy(iterator.state_dict())))
        self._waiting = iterator
        try:
            while isinstance(batch := self._fetch(iterator, stock), Fault):
                self._heal(iterator, batch)
        finally:
            self._waiting = None
        self._refused = None
        self._digests.append(_digest(batch))
        return batch

    def _fetch(self, iterator: Any, stock: Callable[[Any], Any]) -> Any:
        self.results = pool.adopt(iterator, may_finish=True)
        try:
            return stock(iterator)
        except Fault as fault:
            return fault.with_traceback(None)
        except (RuntimeError, EOFError, OSError) as error:
            if behind := self._fault_behind(iterator, error):
                return behind
            raise

    def _owing(self, iterator: Any) -> list[int]:
        head = iterator._task_info.get(iterator._rcvd_idx)
        return [head[0]] if head else list(range(iterator._num_workers))

    def _plain_obstacle(self, iterator: Any, fault: Fault) -> str | None:
        if self._tries[iterator._num_yielded] >= MOST_TRIES:
            return f"its workers have failed {MOST_TRIES + 1} times at this batch"
        if not getattr(iterator, "_in_order", True):
            return "its batches come in no fixed order, so the pass cannot be read again"
        if len(self._digests) < iterator._num_workers or -1 in self._digests:
            return "nothing could show that its data comes out the same when it is read again"
        if written := [path for pid in fault.dead for path in worker_status.writing(pid)]:
            return f"a worker died while it was writing {written[0]}, which a new one could take for whole"
        return obstacles.unfinished_file(fault.lost)

    def _replace(self, iterator: Any, fault: Fault) -> str | None:
        self._tries[iterator._num_yielded] += 1
        pool.end(iterator)
        iterator._shutdown, outside = True, generators.capture()
        recent = [state for state in self._states if state][:1] if len(self._states) > 1 else []
        for state in (*recent, self._first_state):
            try:
                read = self._take_over(iterator, state)
            except Exception as error:
                reason = str(error) if isinstance(error, _Differs) else f"reading it again failed ({error!r})"
            else:
                replaced = f"Replaced the workers in {time.monotonic() - fault.began:.2f} s"
                fault.answer = {"text": f"{fault}. {replaced}, and read {read} batches again, which were the same."}
                record(True, fault.answer["text"], fault.dead)
                return None
            finally:
                generators.restore(outside)
        return reason

    def _take_over(self, iterator: Any, state: Any) -> int:
        """Read a new iterator up to `iterator`'s position, give `iterator` its workers, and return the batches read."""
        plan = copy.copy(self._plan)
        plan.next_iter_state = copy.deepcopy(state)
        passes.restore_order([plan], self._order)
        donor = plan._get_iterator()
        vars(donor).pop(ATTRIBUTE, None)  # a failure while it reads is not healed in turn
        try:
            read = self._catch_up(donor, iterator._num_yielded)
        except BaseException:
            pool.end(donor)
            raise
        else:
            vars(iterator).update({name: value for name, value in vars(donor).items() if "_hangdog" not in name})
        finally:
            donor._shutdown, donor._workers = True, []  # or its finalizer would remove their status files
            torch._C._remove_worker_pids(id(donor))
        return read

    def _catch_up(self, donor: Any, goal: int) -> int:
        start, began, timeout = donor._num_yielded, None, donor._timeout
        donor._timeout = timeout or REPLAY_S
        pool.adopt(donor, may_finish=True)
        while (position := donor._num_yielded) < goal:
            digest = _digest(donor._next_data())
            if position >= self._first and digest != self._digests[position - self._first]:
                raise _Differs("its data came out otherwise when it was read again, so samples would repeat or be lost")
            donor._num_yielded += 1
            page.counters[wire.MARKS] += 1
            spent = time.monotonic() - (began := began or time.monotonic())
            if spent > ESTIMATE_AFTER_S and spent * (goal - start) > REPLAY_S * (position + 1 - start):
                raise _Differs(f"reading its {goal - start} batches again would take over {REPLAY_S:g} s")
        if donor._num_yielded != goal or goal - start < donor._num_workers:
            raise _Differs("nothing could show that its data comes out the same when it is read again")
        donor._timeout = timeout
        return int(goal - start)


def _digest(batch: Any) -> int:
    """Return a checksum of the batch, or -1 if none can be taken."""
    found = hooks.attempt(worker.digest, batch, SAMPLED)
    return -1 if found is None else found
