"""Keeps one DataLoader iterator going: notices a failed worker, replaces the pool, and replays what was owed.

All of it happens on the thread that waits for a batch, inside that wait. The probe's thread only kills the workers.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import signal
import time
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch.utils.data import _utils

from ..probe import hooks, page, stacks
from . import fresh_start, pool
from .trials import Trials

NOTES_KEPT = 32
ALONE = -1  # in place of a batch's number, for a sample on trial


class Fault(Exception):
    def __init__(self, text: str, workers: list[int], stuck: bool, dead: Iterable[int] = ()) -> None:
        """`workers` are places in the pool, and `dead` are pids."""
        super().__init__(text)
        self.workers, self.stuck, self.dead = workers, stuck, list(dead)


def record(done: bool, text: str, fault: Fault | None = None) -> None:
    note = {"kind": "heal", "done": done, "text": stacks.text(text), "time": time.time(), "stack": stacks.here()}
    hooks.quietly(page.append, "remedies", {**note, "dead": fault.dead if fault else []}, NOTES_KEPT)


class Healer:
    """It refers to its iterator only during a wait: in a cycle, the iterator would be finalized in some worker."""

    results: pool.Results

    def __init__(self, loader: Any) -> None:
        self.pid = os.getpid()
        self._loader = weakref.ref(loader)
        self._context = loader.multiprocessing_context
        self._device = torch.cuda.current_device() if loader.pin_memory and torch.cuda.is_available() else -1
        self._generation = 0
        self._may_move = True  # to another start method
        self._moved = False
        self._refusal = ""
        self._waiting: Any = None
        self.asked: Fault | None = None
        self.begin_pass(0)

    def begin_pass(self, acknowledgements: int) -> None:
        """Persistent workers each acknowledge a new pass before they get any of its batches."""
        self._acknowledgements = acknowledgements
        self._owed: dict[int, tuple[int, Any]] = {}  # by batch: its worker and its indices
        self.drawn: Any = None  # the indices that the sampler gave last
        self._ready: deque[Any] = deque()
        self._trials = Trials()

    def sent(self, batch: int, worker: int) -> None:
        self._owed[batch] = (worker, self.drawn)

    def get(self, iterator: Any, stock: Callable[[Any], Any]) -> Any:
        """In place of `_get_data`: the next answer of any worker."""
        self._waiting = iterator
        try:
            while self._trials.pending or not self._ready:
                fault = self._receive(iterator, stock)
                if fault:
                    self._heal(iterator, fault)
            return self._ready.popleft()
        finally:
            self._waiting = None

    def wait(self, iterator: Any, stock: Callable[[Any, float], Any], seconds: float) -> Any:
        """In place of `_try_get_data`, which looks for dead workers only every five seconds."""
        deadline = time.monotonic() + seconds
        while not self.asked:
            success, data = stock(iterator, min(pool.LOOK_S, seconds))
            if success:
                return success, data
            if time.monotonic() >= deadline:
                if iterator._timeout > 0:
                    raise self._stuck(iterator, f"timed out after {seconds:g} seconds")
                return False, None
        raise EOFError("the workers are being replaced")

    def ask(self) -> dict[str, str] | None:
        """The supervisor has found this loader stuck. None if nobody waits on it any longer."""
        iterator = self._waiting
        if iterator is None:
            return None
        fault = self._stuck(iterator, "is stuck")
        if refusal := self._refuse(iterator, fault):
            return {"refused": refusal}
        self.asked = fault
        pool.kill(iterator._workers)  # which also frees a reader that is fetching a tensor from a stopped one
        return {"text": f"{fault}, so the workers are being replaced."}

    def _stuck(self, iterator: Any, how: str) -> Fault:
        head = self._owed.get(iterator._rcvd_idx) if getattr(iterator, "_in_order", True) else None
        if self._trials.pending:
            workers = [self._trials.pending[0].worker]
        else:
            workers = [head[0]] if head else list(range(iterator._num_workers))
        return Fault(f"DataLoader {how} at batch {iterator._rcvd_idx}", workers, stuck=True)

    def _receive(self, iterator: Any, stock: Callable[[Any], Any]) -> Fault | None:
        head, entry = iterator._rcvd_idx, iterator._task_info.get(iterator._rcvd_idx)
        if self._trials.pending and entry:
            # The probe reads here whom we wait for, and would take an idle worker as proof of a lost batch.
            iterator._task_info[head] = (self._trials.pending[0].worker,)
        try:
            answer = stock(iterator)
        except Fault as fault:
            return fault.with_traceback(None)
        except Exception as error:
            ending = iterator._shutdown or multiprocessing.util.is_exiting()
            if ending or _raised_by_the_job(error) or not (self.asked or self.results.await_dead()):
                raise
            return self.asked or self._death()
        finally:
            if entry:
                iterator._task_info[head] = entry
        self._accept(iterator, answer)
        return None

    def _death(self) -> Fault:
        dead = self.results.dead()
        endings = [f"worker {n} (pid {w.pid}) {_ending(w.exitcode)}" for n in dead for w in [self.results.workers[n]]]
        pids = [self.results.workers[n].pid for n in dead]
        return Fault(f"DataLoader {' and '.join(endings)}", dead, stuck=False, dead=pids)

    def _accept(self, iterator: Any, answer: Any) -> None:
        trials, batch = self._trials, answer[0]
        greeting = isinstance(batch, _utils.worker._ResumeIteration)
        if self._acknowledgements:
            self._acknowledgements -= greeting
            self._ready.append(answer)
            return
        if not greeting and batch != ALONE:
            self._owed.pop(batch, None)
            trials.delivered(batch)
            self._ready.append(answer)
        if trials.pending:
            if greeting:
                trials.greeted = True
            else:
                trials.passed()
            self._send(iterator)

    def _send(self, iterator: Any) -> None:
        queues, greeting = iterator._index_queues, _utils.worker._ResumeIteration()
        if self._trials.pending:
            trial = self._trials.pending[0]
            task = (trial.batch if trial.whole else ALONE, trial.indices)
            queues[trial.worker].put(task if self._trials.greeted else greeting)
            return
        if self._moved:  # and it has helped, so later passes start that way too
            self._moved, self._context = False, multiprocessing.get_context(fresh_start.METHOD)
            hooks.quietly(setattr, self._loader(), "multiprocessing_context", self._context)
        for queue in queues[: self._acknowledgements]:
            queue.put(greeting)
        for batch, (worker, indices) in self._owed.items():
            queues[worker].put((batch, indices))

    def _refuse(self, iterator: Any, fault: Fault) -> str | None:
        verdict = self._trials.verdict(fault.workers, self._owed, iterator._auto_collation)
        refusal = verdict and f"{fault}, and is not healed again: {verdict}."
        if refusal and refusal != self._refusal:
            self._refusal = refusal
            record(False, refusal, fault)
        return refusal

    def _heal(self, iterator: Any, fault: Fault) -> None:
        began = time.monotonic()
        if refusal := self._refuse(iterator, fault):
            raise RuntimeError(refusal)
        remark = ""
        if self._moved and not fault.stuck and not self._trials.greeted:
            self._moved, remark = False, f" They are forked again, since they die under {fresh_start.METHOD}."
        self._trials.blame(fault.workers, self._owed, iterator._auto_collation)
        pool.end(iterator)
        self.asked = None
        self._generation += 1
        try:
            if fault.stuck and self._trials.pending and self._may_move and self._forks():
                remark = self._move(iterator)
            else:
                self._start(iterator)
        except Exception as error:
            iterator._shutdown = True
            record(False, f"{fault}, and new workers could not be started: {type(error).__name__}: {error}", fault)
            raise
        self._send(iterator)
        replaced = f"Replaced the workers in {time.monotonic() - began:.2f} s"
        replayed = f"replayed the batches that they owed ({len(self._owed)})"
        record(True, f"{fault}. {replaced}, and {replayed}.{remark}", fault)

    def _start(self, iterator: Any) -> None:
        pool.start(iterator, fresh_start.METHOD if self._moved else self._context, self._generation, self._device)
        self.results = pool.adopt(iterator)

    def _forks(self) -> bool:
        return bool((self._context or multiprocessing).get_start_method() == "fork")

    def _move(self, iterator: Any) -> str:
        self._may_move = False
        obstacle = "the script has no `__main__` guard"
        if hooks.quietly(fresh_start.reruns_the_job) is False:
            try:
                self._moved = True
                self._start(iterator)
                return f" Fresh forks were stuck too, so the workers now start by {fresh_start.METHOD}."
            except Exception as error:
                self._moved, obstacle = False, f"the dataset cannot be sent to them ({type(error).__name__})"
        self._start(iterator)
        return f" Fresh forks were stuck too, but the workers cannot start by {fresh_start.METHOD}: {obstacle}."


def _raised_by_the_job(error: BaseException) -> bool:
    """By a signal handler of its own, which torch reports as a worker's death if there has been one too."""
    traceback = (error.__cause__ or error).__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    file = traceback.tb_frame.f_code.co_filename if traceback else ""
    return not stacks.is_standard(file) and not file.startswith(os.path.dirname(torch.__file__) + os.sep)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {getattr(hooks.attempt(signal.Signals, -code), 'name', f'signal {-code}')}"
