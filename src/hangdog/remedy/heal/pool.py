"""Ends and replaces the workers and queues of one DataLoader iterator, all at once.

Replacing one worker is not enough. All of them share a result queue and an event, and the one that failed may have
taken a lock of either with it, or left half a message in the pipe. So nothing here ever takes one of their locks.
"""

from __future__ import annotations

import contextlib
import glob
import os
import select
import signal
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

from ...probe import hooks
from . import worker_status

LOOK_S = 0.2  # how often a wait for a batch looks at the workers
END_S = 2.0  # a worker in a call to a dead file server outlives SIGKILL

# What an iterator has of its pool.
_PARTS = (
    "_workers",
    "_index_queues",
    "_worker_result_queue",
    "_data_queue",
    "_workers_done_event",
    "_pin_memory_thread",
    "_pin_memory_thread_done_event",
)


class ResultPipe(Connection):
    """The read end of a DataLoader's result queue, which raises if a worker dies mid-message instead of hanging."""

    workers: list[Any]
    abandoned = False
    may_finish = False  # a worker leaves when its stream has ended

    def _recv(self, size: int) -> Any:
        return Connection._recv(self, size, self._read_while_alive)  # type: ignore[attr-defined]

    def _read_while_alive(self, fd: int, count: int) -> bytes:
        readable = select.poll()
        readable.register(fd, select.POLLIN)
        while not self.abandoned:
            if readable.poll(LOOK_S * 1000):
                data = os.read(fd, count)
                if not self.abandoned:
                    return data
            elif self.dead():
                break
        raise EOFError("a worker ended in the middle of a message")

    def dead(self) -> list[int]:
        """Return the ids of the workers that have died."""
        normal = (None, 0) if self.may_finish else (None,)
        return [number for number, worker in enumerate(self.workers) if worker.exitcode not in normal]

    def await_dead(self) -> list[int]:
        """Return the ids of dead workers after a short wait, since their sockets close just before their exit shows."""
        deadline = time.monotonic() + 5 * LOOK_S
        while not self.dead() and not self.abandoned and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.dead()


def adopt(iterator: Any, may_finish: bool = False) -> ResultPipe:
    """Turn the iterator's result pipe into one that notices a dead worker, and return it."""
    reader = iterator._worker_result_queue._reader
    reader.workers, reader.may_finish = iterator._workers, may_finish
    reader.__class__ = ResultPipe
    return reader  # type: ignore[no-any-return]


def kill(workers: list[Any]) -> None:
    """Kill these workers and the programs that they started. It does not block, so any thread may call it."""
    for worker in workers:
        if worker.is_alive():
            helpers = _helpers(worker.pid)
            worker.kill()
            for pid in helpers:
                hooks.attempt(os.kill, pid, signal.SIGKILL)


def _helpers(pid: int) -> list[int]:
    """Return a worker's descendants, except those that serve others too: daemons and torch's shared memory manager."""
    found = []
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, _text(listing).split()):
                if os.getsid(child) == os.getsid(pid) and not _text(f"/proc/{child}/comm").startswith("torch_shm"):
                    found += [child, *_helpers(child)]
    return found


def _text(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()


def end(iterator: Any) -> list[str]:
    """Kill a DataLoader iterator's workers, close their queues, and return the files that they were writing.

    The iterator may be only half built.
    """
    writing = []
    parts = vars(iterator)
    workers, results = parts.get("_workers", []), parts.get("_worker_result_queue")
    deadline = time.monotonic() + END_S
    if results:
        results._reader.abandoned = True
    kill(workers)
    if "_pin_memory_thread" in parts:
        iterator._pin_memory_thread_done_event.set()
        hooks.attempt(_wake_reader, results)
        iterator._pin_memory_thread.join(END_S)
    for worker in workers:
        while worker.is_alive() and time.monotonic() < deadline:  # `join` relies on a pipe that its children share
            time.sleep(0.001)
        hooks.quietly(_remove_segments, worker.pid)
        writing += worker_status.writing(worker.pid)
        worker_status.remove(worker.pid)
    for queue in parts.get("_index_queues", ()):
        hooks.attempt(_close_index_queue, queue)
    return writing


def _wake_reader(results: Any) -> None:
    os.set_blocking(results._writer.fileno(), False)
    os.write(results._writer.fileno(), b"\0")


def _close_index_queue(queue: Any) -> None:
    """Close and drain a worker's index queue, whose feeder thread may be blocked on a pipe that nobody will read."""
    with open(os.dup(queue._reader.fileno()), "rb", buffering=0) as pipe:
        os.set_blocking(pipe.fileno(), False)
        queue._buffer.clear()
        queue.close()
        deadline = time.monotonic() + END_S
        while queue._thread and queue._thread.is_alive() and time.monotonic() < deadline:
            if not pipe.read(1 << 16):
                queue._thread.join(0.001)


def _remove_segments(pid: int) -> None:
    """Delete the /dev/shm files that a killed DataLoader worker had created and not yet unlinked.

    Under the `file_system` strategy the names are in use, and torch's own manager removes them.
    """
    if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
        for path in glob.glob(f"/dev/shm/torch_{pid}_*"):
            if path not in _text("/proc/self/maps"):
                os.unlink(path)


def start(iterator: Any, context: Any, init: Any, seed: int, device: int) -> None:
    """Give the iterator new workers, with `init` as their `worker_init_fn`."""
    with torch.cuda.device(device):
        donor = _launch(iterator, context, init, seed, iterator._pin_memory)
    vars(iterator).update({name: value for name, value in vars(donor).items() if name in _PARTS})
    donor._workers = []  # or its finalizer would remove their status files


def run_aside(iterator: Any, context: Any, init: Any, seconds: float) -> list[int | None]:
    """Run a spare set of DataLoader workers with `init`, and return their exit codes; None for any not done in time."""
    donor = hooks.attempt(_launch, iterator, context, init, iterator._base_seed, False)
    if donor is None:
        return [None]
    try:
        deadline = time.monotonic() + seconds
        while any(worker.is_alive() for worker in donor._workers) and time.monotonic() < deadline:
            time.sleep(0.01)
        return [worker.exitcode for worker in donor._workers]
    finally:
        end(donor)


def _launch(iterator: Any, context: Any, init: Any, seed: int, pin_memory: bool) -> Any:
    """Return an iterator over an empty loader, for which torch has started workers just as it did for `iterator`."""
    empty = DataLoader(
        iterator._dataset,
        batch_size=1 if iterator._auto_collation else None,
        sampler=[],
        num_workers=iterator._num_workers,
        collate_fn=iterator._collate_fn,
        pin_memory=pin_memory,
        worker_init_fn=init,
        multiprocessing_context=context,
        generator=torch.Generator(torch.empty(()).device).manual_seed(seed),  # the job's own stream is not drawn from
    )
    donor = object.__new__(dataloader._MultiProcessingDataLoaderIter)
    try:
        donor.__init__(empty)
    except BaseException:
        end(donor)
        raise
    finally:
        donor._shutdown = True
        if vars(donor).get("_worker_pids_set"):
            torch._C._remove_worker_pids(id(donor))
    return donor
