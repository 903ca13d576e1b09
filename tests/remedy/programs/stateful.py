"""Scenarios whose datasets keep something in the worker, or on disk, from one fetch to the next."""

import os
import random
import time
from pathlib import Path

import faults
import loading
import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

SIZE = 48
COUNTS = {"served": 0}


class Remembering(faults.Faulty):
    """`kind` is the method that makes a sample."""

    served = 0
    stream = lazy = None

    def __init__(self, kind, plan):
        super().__init__(SIZE, plan)
        self.kind, self.cache, self.left = kind, {}, list(range(1000))
        self.generators = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()]

    def __getitem__(self, index):
        noise = super().__getitem__(index)[1]
        return torch.tensor([*np.atleast_1d(getattr(self, self.kind)(index)), *noise])

    def iterator(self, _):
        self.stream = self.stream or iter(range(get_worker_info().id, 10**6, 2))
        return next(self.stream)

    def counter(self, _):
        self.served += 1
        return self.served

    def class_counter(self, _):
        type(self).served += 1
        return self.served

    def global_counter(self, _):
        COUNTS["served"] += 1
        return COUNTS["served"]

    def buffer(self, _):
        return self.left.pop()

    def file_position(self, _):
        self.lazy = self.lazy or os.open("lines", os.O_RDONLY)
        return os.read(self.lazy, 1)[0]

    def late_generator(self, _):
        self.lazy = self.lazy or random.Random(0)
        return self.lazy.random()

    def cached(self, index):
        return self.cache.setdefault(index, index)

    def seeking(self, index):
        self.lazy = self.lazy or Path("lines").open("rb")  # noqa: SIM115
        self.lazy.seek(index)
        return self.lazy.read(1)[0]

    def own_generators(self, index):
        python, new, old, torchs = self.generators
        drawn = [python.random(), new.random(), old.rand(), torch.rand((), generator=torchs).item()]
        return index, *(number + get_worker_info().id for number in drawn)

    def own_generators_and_cache(self, index):
        return self.own_generators(self.cached(index))


def read(kind, plan):
    Path("lines").write_bytes(bytes(range(200)))
    return [row for batch in DataLoader(Remembering(kind, plan), 2, num_workers=2) for row in batch.tolist()]


class Entropic(torch.utils.data.Dataset):
    """No two fetches are alike, though it keeps nothing."""

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if index == 17 and not os.path.exists("died"):
            open("died", "w").close()
            faults.killed()
        return index, np.random.default_rng().random()


def entropy():
    return [int(index) for index, _ in DataLoader(Entropic(), num_workers=2)], len(loading.notes())


class Caching(faults.Faulty):
    """Each sample is written to a file of two lines, and then read. A fault strikes between the lines."""

    def __getitem__(self, index):
        path = Path(f"cache-{index}")
        if not path.exists():
            with path.open("w") as file:
                print("first", file=file, flush=True)
                super().__getitem__(index)
                print("second", file=file)
        return len(path.read_text().split())


class CachingAtomically(faults.Faulty):
    def __getitem__(self, index):
        path, partial = Path(f"cache-{index}"), Path(f"cache-{index}.partial")
        if not path.exists():
            with partial.open("w") as file:
                print("first", file=file, flush=True)
                super().__getitem__(index)
                print("second", file=file)
            partial.rename(path)
        return len(path.read_text().split())


class CachingFirst(Caching):
    """A fault strikes once the file is whole."""

    def __getitem__(self, index):
        path = Path(f"cache-{index}")
        if not path.exists():
            path.write_text("first second")
        faults.Faulty.__getitem__(self, index)
        return len(path.read_text().split())


def cache(plan, kind="Caching"):
    return {"lines": [int(n) for n in DataLoader(globals()[kind](SIZE, plan), num_workers=2)], "notes": loading.notes()}


def sibling_caches(fault):
    """The first worker fails while the second is half way through a file."""

    class Ordered(Caching):
        def __getitem__(self, index):
            while index == 16 and not Path("fault-17-0").exists():
                time.sleep(0.01)
            if index == 16:
                faults.Faulty.__getitem__(self, index)
                return 2
            return super().__getitem__(index)

    return [int(lines) for lines in DataLoader(Ordered(SIZE, {16: fault, 17: "slow"}), num_workers=2)]
