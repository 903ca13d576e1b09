"""Scenarios that read a DataLoader."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import faults
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset

SIZE = 48


class Ragged:
    """A batch sampler with batches of several sizes, which draws on the main process's generator as it goes."""

    def __iter__(self):
        order = torch.randperm(SIZE).tolist()
        while order:
            count = int(torch.randint(1, 6, ()))
            yield order[:count]
            order = order[count:]


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(SIZE))


def fixed_seeds(worker):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(worker)


def dies(_worker):
    faults.killed()


def pretend_to_pin():
    """torch's own pin-memory thread, on a machine that has nothing to pin for."""
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda _: None
    torch.Tensor.pin_memory = lambda tensor, *_: tensor.clone()


def notes():
    return sys.modules["_hangdog.probe.page"].notes.get("remedies", [])


def read(plan=(), times=1, epochs=2, shape="plain", init=None, pin=None, held=False, check=True, **options):
    torch.manual_seed(0)
    dataset = faults.Faulty(SIZE, plan, times)
    if pin == "pretend":
        pretend_to_pin()
    elif pin:
        torch.zeros(1).pin_memory().cuda()
    if held:
        faults.HELD_AT_FORK.acquire()
    if shape == "unpicklable":
        dataset.transform = lambda sample: sample
    dataset = {"stream": Stream(dataset), "subset": Subset(dataset, range(SIZE))}.get(shape, dataset)
    batching = {
        "ragged": {"batch_sampler": Ragged()},
        "unbatched": {"batch_size": None},
        "stream": {"batch_size": 4},
    }.get(shape, {"batch_size": 4, "shuffle": True})
    before, workers = faults.holdings(), set()
    loader = DataLoader(
        dataset, num_workers=2, worker_init_fn=globals().get(init), pin_memory=bool(pin), **batching, **options
    )
    batches, noise, pinned = [], [], True
    for _ in range(epochs):
        for indices, drawn in loader:
            batches.append(torch.as_tensor(indices).tolist())
            noise += drawn.flatten().tolist()
            pinned &= pin == "real" and drawn.is_pinned()
            workers.update(child.pid for child in multiprocessing.active_children())
    method = loader.multiprocessing_context and loader.multiprocessing_context.get_start_method()
    del loader, indices, drawn
    return {
        "batches": batches,
        "noise": noise,
        "next": torch.rand(()).item(),
        "pinned": pinned,
        "method": method,
        "notes": notes(),
        "leaks": faults.leaks(before, workers) if check else None,
    }


def read_in_a_thread(**options):
    results = []
    thread = threading.Thread(target=lambda: results.append(read(**options)))
    thread.start()
    thread.join()
    return results[0]


def killed_between_epochs():
    loader = DataLoader(faults.Faulty(SIZE), batch_size=4, num_workers=2, persistent_workers=True)
    seen = []
    for epoch in range(3):
        for number, (indices, _) in enumerate(loader):
            seen += indices.tolist()
            if epoch == 1 and number == 2:
                break
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        time.sleep(0.2)  # the training step in which torch's SIGCHLD handler would raise
    del loader
    return seen, len(multiprocessing.active_children())


def healed_by_a_slow_parent():
    """The new workers are up before the parent has gone on."""
    pool = sys.modules["_hangdog.remedy.heal.pool"]
    launch = pool._launch
    pool._launch = lambda *args: (launch(*args), time.sleep(0.5))[0]
    return killed_between_epochs()


def long_index_lists():
    """They fill the pipe to a dead worker, and so block the thread that feeds it."""
    before = faults.holdings()
    loader = DataLoader(Counting(), batch_size=40_000, num_workers=1, prefetch_factor=4, collate_fn=sum)
    return sum(loader), faults.leaks(before, ())


class Counting(faults.Faulty):
    def __init__(self):
        super().__init__(200_000, {5: "killed"})

    def __getitem__(self, index):
        return super().__getitem__(index)[0] if index == 5 else index


def preempted():
    """The scheduler signals the whole job, and the script's handler raises while it waits for a batch."""

    def stop(*_):
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGKILL)
            worker.join()
        raise RuntimeError("preempted")

    batches = iter(DataLoader(faults.Faulty(SIZE, {0: "deadlocked"}), num_workers=1))
    signal.signal(signal.SIGUSR1, stop)
    Path("ready").touch()
    next(batches)
