"""Keeps one DataLoader iterator going: notices a failed worker, replaces the pool, and replays what was owed.

A worker is killed in a fetch only if it is *lost*: shown never to move again, or left suspended for too long. All the
others first finish the fetch that they are in, since it may be writing a cache. Slowness alone is never a fault.

All of it happens on the thread that waits for a batch, inside that wait. The probe's thread only brings the news.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import time
import weakref
from collections import deque
from typing import Any, Callable

import torch
from torch.utils.data import _utils

from ...probe import hooks, stacks
from . import files, fresh_start, obstacles, pool, worker, worker_status
from .faults import Fault, record
from .trials import Trials

ALONE = -1  # in place of a batch's number, for a sample on trial
FINISH_S = 600.0  # for the other workers to finish their fetches, unless the loader has a time-out of its own
NOTICE_S = 1.0  # a waiting thread that has not taken up a fault by then is itself blocked on the lost worker


class Healer:
    """Keeps a map-style DataLoader iterator going, by replacing failed workers and resending unfinished batches.

    It refers to its iterator only during a wait: in a reference cycle, the iterator would be finalized in some worker.
    """

    results: pool.ResultPipe

    def __init__(self, loader: Any) -> None:
        self.pid = os.getpid()
        self._loader = weakref.ref(loader)
        self._context = loader.multiprocessing_context
        self._device = torch.cuda.current_device() if loader.pin_memory and torch.cuda.is_available() else -1
        self._generation = 0
        self._may_move = True  # to another start method
        self._moved = False
        self._half_written: list[files.Version] = []
        self._waiting: Any = None
        self.asked: Fault | None = None  # brought by the supervisor, and not yet dealt with
        self.healing: Fault | None = None
        self._refused: Fault | None = None  # since the last batch
        self.begin_pass(0)

    # On the thread that reads the loader.

    def begin_pass(self, acknowledgements: int) -> None:
        """Reset the record of batches for a new epoch. Persistent workers first send so many `acknowledgements`."""
        self._acknowledgements = acknowledgements
        self._owed: dict[int, tuple[int, Any]] = {}  # by batch: its worker and its indices
        self.drawn: Any = None  # the indices that the sampler gave last
        self._ready: deque[Any] = deque()
        self._trials = Trials()

    def sent(self, batch: int, worker_id: int) -> None:
        self._owed[batch] = (worker_id, self.drawn)

    def get(self, iterator: Any, stock: Callable[[Any], Any]) -> Any:
        """Return the next worker result from `stock`, torch's `_get_data`, replacing the workers if they fail."""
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
        """Call `stock`, torch's `_try_get_data`, in short waits, since it checks for dead workers only every 5 s."""
        deadline = time.monotonic() + seconds
        while not self.asked:
            success, data = stock(iterator, min(pool.LOOK_S, seconds))
            if success:
                return success, data
            if time.monotonic() >= deadline:
                if iterator._timeout > 0:
                    self._time_out(iterator, seconds)
                return False, None
        raise self.asked

    def _time_out(self, iterator: Any, seconds: float) -> None:
        """Raise Fault for a DataLoader time-out if its workers are stuck or idle. For a slow one, torch raises."""
        worker_ids = self._owing(iterator)
        pids = [each.pid for each in iterator._workers]
        lost = {pid for pid in pids if obstacles.is_stopped(pid) or obstacles.is_deadlocked(pid)}
        if all(
            pids[worker_id] in lost or worker_status.state(pids[worker_id]) == worker_status.IDLE
            for worker_id in worker_ids
        ):
            text = f"DataLoader timed out after {seconds:g} seconds at batch {iterator._rcvd_idx + 1}"
            raise Fault(text, worker_ids, lost=lost)

    def _owing(self, iterator: Any) -> list[int]:
        """Return the ids of the DataLoader workers from which the training loop is waiting for its next batch."""
        if self._trials.pending:
            return [self._trials.pending[0].worker]
        head = self._owed.get(iterator._rcvd_idx) if getattr(iterator, "_in_order", True) else None
        return [head[0]] if head else list(range(iterator._num_workers))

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
            if behind := self._fault_behind(iterator, error):
                return behind
            raise
        finally:
            if entry:
                iterator._task_info[head] = entry
        self._accept(iterator, answer)
        return None

    def _fault_behind(self, iterator: Any, error: Exception) -> Fault | None:
        ending = iterator._shutdown or multiprocessing.util.is_exiting()
        if ending or _raised_by_the_job(error) or not (self.asked or self.results.await_dead()):
            return None
        return self.asked or Fault.of_deaths(self.results.workers, self.results.dead())

    def _accept(self, iterator: Any, answer: Any) -> None:
        trials, batch, self._refused = self._trials, answer[0], None
        handshake = isinstance(batch, _utils.worker._ResumeIteration)
        if self._acknowledgements:
            self._acknowledgements -= 1 if handshake else 0
            self._ready.append(answer)
            return
        if not handshake and batch != ALONE:
            self._owed.pop(batch, None)
            trials.delivered(batch)
            self._ready.append(answer)
        if trials.pending:
            if handshake:
                trials.has_started = True
            else:
                trials.passed()
            self._send(iterator)

    def _send(self, iterator: Any) -> None:
        queues, handshake = iterator._index_queues, _utils.worker._ResumeIteration()
        if self._trials.pending:
            trial = self._trials.pending[0]
            task = (trial.batch if trial.whole else ALONE, trial.indices)
            queues[trial.worker].put(task if self._trials.has_started else handshake)
            return
        if self._moved:  # and it has helped, so later passes start that way too
            self._moved, self._context = False, multiprocessing.get_context(fresh_start.METHOD)
            hooks.quietly(setattr, self._loader(), "multiprocessing_context", self._context)
        for queue in queues[: self._acknowledgements]:
            queue.put(handshake)
        for batch, (worker_id, indices) in self._owed.items():
            queues[worker_id].put((batch, indices))

    def _heal(self, iterator: Any, fault: Fault) -> None:
        """Replace a DataLoader's failed workers. Failing that, go on waiting or raise, as torch would have done."""
        self.healing, workers = fault, iterator._workers
        try:
            reason = (
                self._plain_obstacle(iterator, fault)
                or _let_finish(workers, fault, iterator._timeout or FINISH_S)
                or obstacles.unfinished_file(fault.lost)
                or obstacles.state_in_workers(iterator, self._start_method)
                or self._replace(iterator, fault)
            )
            if reason:
                fault.answer, self._refused = {"refused": fault.refusal(reason)}, fault
                if fault is not self.asked or iterator._shutdown:
                    record(False, fault.refusal(reason), fault.dead)
                    raise RuntimeError(_as_torch_says(fault.dead) + fault.refusal(reason))
        finally:
            self.healing = self.asked = None
            if "working" in fault.answer:
                fault.answer = {"refused": fault.refusal("the job interrupted the healing")}
            for each in workers:
                worker_status.set_paused(each.pid, False)

    def _plain_obstacle(self, iterator: Any, fault: Fault) -> str | None:
        """Return a quickly found reason not to replace the workers, such as a sample that always fails, or None."""
        verdict = self._trials.verdict(fault.worker_ids, self._owed, iterator._auto_collation)
        return verdict or obstacles.unfinished_file(fault.lost)

    def _replace(self, iterator: Any, fault: Fault) -> str | None:
        """Replace a DataLoader's workers and resend the unfinished batches. Return the reason if that fails."""
        remark = ""
        if self._moved and fault.dead and not self._trials.has_started:
            self._moved, remark = False, f" They are forked again, since they die under {fresh_start.METHOD}."
        self._trials.blame(fault.worker_ids, self._owed, iterator._auto_collation)
        self._half_written += filter(None, map(files.version, pool.end(iterator)))
        self._generation += 1
        try:
            if not fault.dead and self._trials.pending and self._may_move and self._forks():
                remark = self._move(iterator)
            else:
                self._start(iterator)
        except Exception as error:
            iterator._shutdown = True
            return f"new workers could not be started ({type(error).__name__}: {error})"
        self._send(iterator)
        replaced = f"Replaced the workers in {time.monotonic() - fault.began:.2f} s"
        text = f"{fault}. {replaced}, and replayed the batches that they owed ({len(self._owed)}).{remark}"
        record(True, text, fault.dead)
        fault.answer = {"text": text}
        return None

    @property
    def _start_method(self) -> Any:
        return fresh_start.METHOD if self._moved else self._context

    def _start(self, iterator: Any) -> None:
        salt = hash((iterator._base_seed, self._generation))
        init = worker.ReplacementInit(iterator, salt, self._half_written)
        pool.start(iterator, self._start_method, init, salt, self._device)
        self.results = pool.adopt(iterator)

    def _forks(self) -> bool:
        return bool((self._context or multiprocessing).get_start_method() == "fork")

    def _move(self, iterator: Any) -> str:
        """Start the DataLoader's workers by forkserver if possible, else by fork, and return a sentence on which."""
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

    # On the probe's thread.

    def ask(self, stuck: bool, never_moving: set[int], suspended: set[int]) -> Fault | None:
        """Ask for the workers to be replaced if they are stuck, and return the Fault; None if no batch is awaited.

        `stuck` means that the wait for the batch can never end. The two sets hold pids.
        """
        iterator = self._waiting
        if iterator is None:
            return None
        pids = [each.pid for each in iterator._workers]
        suspended = {pid for pid in pids if pid in suspended and obstacles.is_stopped(pid)}
        # An idle worker never moves either, until it is sent an index.
        lost = suspended | {
            pid for pid in pids if pid in never_moving and worker_status.state(pid) != worker_status.IDLE
        }
        under_way = self.healing or self.asked
        if under_way and lost - under_way.lost:
            under_way.lost = under_way.lost | lost
            return under_way
        if self._refused:
            return self._refused
        worker_ids = self._owing(iterator)
        fault = Fault(f"DataLoader is waiting for batch {iterator._rcvd_idx + 1}", worker_ids)
        if under_way or not (stuck or suspended or any(pids[worker_id] in lost for worker_id in worker_ids)):
            reason = "a worker is at work or may wake, and killing it could cut a sample short"
        else:
            fault = Fault(f"DataLoader is stuck at batch {iterator._rcvd_idx + 1}", worker_ids, lost=lost)
            reason = self._plain_obstacle(iterator, fault) or ""
        if reason:
            fault.answer = {"refused": fault.refusal(reason)}
        else:
            self.asked = fault
        return fault

    def hurry(self) -> None:
        """Kill the stuck DataLoader workers now if the training thread is blocked on half a message from one."""
        fault = self.asked
        if fault and not self.healing and time.monotonic() > fault.began + NOTICE_S:
            pool.kill([each for each in self.results.workers if each.pid in fault.lost])


def _let_finish(workers: list[Any], fault: Fault, seconds: float) -> str | None:
    """Pause the workers, and wait until each is idle, dead or stuck. If one is still busy after `seconds`, say so."""
    began = time.monotonic()
    while True:
        living = [each.pid for each in workers if each.is_alive() and each.pid not in fault.lost]
        for pid in living:
            worker_status.set_paused(pid, True)
        time.sleep(0.005)
        busy = [pid for pid in living if worker_status.state(pid) != worker_status.IDLE]
        if not busy:
            return None
        waited = time.monotonic() - began
        if waited > seconds:
            return f"worker {busy[0]} did not finish its batch within {seconds:g} s, and may not be killed in it"
        if waited > pool.LOOK_S:
            fault.lost = fault.lost | set(filter(obstacles.is_deadlocked, busy))
            time.sleep(pool.LOOK_S / 4)


def _as_torch_says(dead: list[int]) -> str:
    """Return torch's "DataLoader worker exited unexpectedly" text for these pids, which error handlers look for."""
    return f"DataLoader worker (pid(s) {', '.join(map(str, dead))}) exited unexpectedly. " if dead else ""


def _raised_by_the_job(error: BaseException) -> bool:
    """Return whether the error came from the job's signal handler, which torch may report as a worker's death."""
    traceback = (error.__cause__ or error).__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    file = traceback.tb_frame.f_code.co_filename if traceback else ""
    return not stacks.is_standard(file) and not file.startswith(os.path.dirname(torch.__file__) + os.sep)
