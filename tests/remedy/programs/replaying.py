"""Loaders whose workers each have a place in the data."""

import os
import random

import faults
import torch
from loading import notes
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Shards(IterableDataset):
    """The first worker's share is shorter, so that worker leaves before the pass is over."""

    def __init__(self, source, fresh):
        self.source, self.fresh = source, fresh

    def __iter__(self):
        worker = get_worker_info().id
        for index in range(worker, len(self.source) if worker else 12, 2):
            yield self.source[index], random.random(), os.urandom(4 * self.fresh)


class Counted(IterableDataset):
    def __init__(self, source):
        self.source, self.given = source, 0

    def __iter__(self):
        while (index := 2 * self.given + get_worker_info().id) < len(self.source):
            sample = self.source[index][0]
            self.given += 1
            yield sample
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def plain(batch):
    return batch.tolist() if torch.is_tensor(batch) else [plain(each) for each in batch if not isinstance(each, bytes)]


def read(kind, plan=(), times=1, size=48, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    torch.manual_seed(0)
    source, options = faults.Faulty(size, plan, times), {"batch_size": 2, "num_workers": 2, **options}
    loader = {
        "stream": lambda: DataLoader(Shards(source, False), **options),
        "fresh": lambda: DataLoader(Shards(source, True), **options),
        "stateful": lambda: StatefulDataLoader(source, shuffle=True, **options),
        "stateful stream": lambda: StatefulDataLoader(Counted(source), **options),
    }[kind]()
    batches = [plain(batch) for _ in range(2) for batch in loader]
    return {"batches": batches, "next": torch.rand(()).item(), "notes": [each["text"] for each in notes()]}
