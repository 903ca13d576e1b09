"""The survey that tells whether a dataset may have changed."""

import collections
import dataclasses
import functools
import io
import random
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from hangdog.remedy.heal.memory import DatasetSurvey
from hangdog.remedy.heal.worker import digest


@dataclasses.dataclass(slots=True)
class Slotted:
    place: int = 0


class Holder(torch.utils.data.Dataset):
    def __init__(self, held):
        self.held = held

    def __len__(self):
        return 1


def counting():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


@pytest.mark.parametrize(
    "held",
    [
        [str(n) for n in range(100_000)],
        dict.fromkeys(range(1000)),
        set(range(1000)),
        tuple(range(1000)),
        Subset(TensorDataset(torch.zeros(1000, 8)), range(10)),
        torch.nn.Sequential(torch.nn.Linear(2, 2)),
        (Path("data"), np.zeros((100, 100)), threading.Lock(), functools.partial(max, 1), Slotted()),
    ],
    ids=lambda held: type(held).__name__,
)
def test_ordinary_datasets_have_a_steady_fingerprint(held):
    dataset = Holder(held)
    first = DatasetSurvey(dataset, default_collate).fingerprint
    assert first is not None
    assert DatasetSurvey(dataset, default_collate).fingerprint == first


@pytest.mark.parametrize(
    ("held", "change"),
    [
        (Slotted(), lambda held: setattr(held, "place", 1)),
        (types.SimpleNamespace(place=-1), lambda held: setattr(held, "place", -2)),
        (list(range(1000)), list.pop),
        (collections.deque(range(1000)), collections.deque.rotate),
        (torch.zeros(1), lambda held: held.data.add_(1)),
        (torch.zeros(1000), lambda held: held[500].add_(1)),
        (np.zeros(2), lambda held: held.fill(1)),
        (counting(), lambda held: held()),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_change_shows(held, change):
    dataset = Holder(held)
    before = DatasetSurvey(dataset).fingerprint
    change(held)
    assert DatasetSurvey(dataset).fingerprint != before


@pytest.mark.parametrize(
    "held",
    [iter([1]), (n for n in "a"), io.StringIO(), [[list(range(60)) for _ in range(60)] for _ in range(2)]],
    ids=["iterator", "generator", "file", "too much"],
)
def test_what_cannot_be_read_has_no_fingerprint(held):
    assert DatasetSurvey(Holder(held)).fingerprint is None


def test_the_generators_of_many_joined_datasets_are_all_found():
    parts = [Holder(random.Random()) for _ in range(100)]
    assert DatasetSurvey(ConcatDataset(parts)).generators == [part.held for part in parts]


def test_a_digest_goes_by_value():
    def batch(last):
        return {"x": torch.tensor([[1, 2], [3, last]]).T, "y": [np.ones((2, 2)), "a"], "z": torch.empty(0)}

    assert digest(batch(4)) == digest(batch(4)) != digest(batch(5))
