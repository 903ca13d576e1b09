"""Each notice about one node, on facts made by hand: when it is given, and when it is not."""

import random

import pytest

from hangdog.model.base import Frame
from hangdog.model.evidence import Series
from hangdog.model.health import Health, Trainer
from hangdog.model.processes import Loader
from hangdog.notices import NODE_RULES

GIB = 2**30


def loader(line=5, **fields):
    return Loader(**{"created": (Frame("/src/train.py", line),), "passes": 1, "training": True} | fields)


def ranks(*each, **shared):
    return tuple(Trainer(100 + rank, rank, **{"steps": 500} | shared | own) for rank, own in enumerate(each))


def series(metric, values, **owner):
    return Series(metric, tuple((5.0 * index, value) for index, value in enumerate(values)), **owner)


def ramp(start, step, count=60):
    return [start + step * index for index in range(count)]


def said(**facts):
    return " ".join(notice.paragraph for rule in NODE_RULES for notice in rule(Health(**facts)))


def lengths(*counts, joins=False, **fields):
    return ranks(*({"loaders": (loader(length=count, **fields),)} for count in counts), joins=joins)


def test_uneven_loaders():
    assert "at train.py:5 has 45 batches on rank 1 and 46 on ranks 0, 2" in said(trainers=lengths(46, 45, 46))


@pytest.mark.parametrize(
    "trainers",
    [
        lengths(45, 45),
        lengths(45, 46, joins=True),
        lengths(45, 46, training=False),
        lengths(45, 46, passes=2),
        lengths(45, None),
        ranks({"loaders": (loader(5, length=45),)}, {"loaders": (loader(9, length=46),)}),
        ranks(*[{"loaders": (loader(length=45), loader(length=9))}] * 2),
    ],
    ids=["even", "join", "validation", "has-coped", "a-stream", "other-loaders", "two-made-on-one-line"],
)
def test_loaders_that_are_not_warned_of(trainers):
    assert not said(trainers=trainers)


def memory(values, main=0.0, worker=0.0, **facts):
    rss = [series("rss", ramp(GIB, main), pid=101), series("rss", ramp(GIB, worker), pid=201)]
    trainers = ranks({}, {"workers": (201,)})
    return said(trainers=trainers, history=(series("memory", values), *rss), memory_limit=64 * GIB, **facts)


def test_memory_with_who_grows_and_the_time_left():
    step = GIB / 4
    text = memory(ramp(19.25 * GIB, step), main=step)
    assert "in about 10 min at this rate: 34.0 GiB of 64.0 GiB in use, growing by 3.0 GiB a minute in rank 1" in text
    assert "in the loader workers of rank 1" in memory(ramp(20 * GIB, step), worker=step)
    assert "forked workers copy, or outside the job" in memory(ramp(20 * GIB, step))


@pytest.mark.parametrize(
    "values",
    [
        [60 * GIB] * 60,
        ramp(GIB, GIB / 100),
        ramp(20 * GIB, GIB, 30) + [50 * GIB] * 30,
        [20 * GIB] * 50 + [55 * GIB] * 10,
        [(58 - 40 * 0.85**index) * GIB for index in range(60)],
        ramp(20 * GIB, GIB, 30) * 2,
        ramp(20 * GIB, 5 * GIB, 4),
    ],
    ids=["high-but-flat", "far-off", "warmed-up", "one-jump", "levelling-off", "sawtooth", "too-early"],
)
def test_memory_that_is_not_warned_of(values):
    assert not memory(values)


def test_growth_during_start_up_is_not_counted():
    assert not memory(ramp(20 * GIB, GIB / 2), since=280.0)


def test_a_leak_is_found_under_noise_and_noise_alone_is_no_leak():
    for seed in range(100):
        noise = random.Random(seed)
        assert memory([value + noise.uniform(0, GIB / 2) for value in ramp(20 * GIB, GIB / 4)])
        assert not memory([50 * GIB + noise.uniform(0, GIB) for _ in range(60)])


def test_shared_memory():
    facts = {"history": (series("shm", ramp(0, 2**20, 40)),), "trainers": ranks({}, {"shared_memory": 39 * 2**20})}
    assert "39 MiB of 64 MiB in use, growing by 12 MiB a minute in rank 1" in said(**facts, shared_memory_limit=2**26)
    assert not said(**facts, shared_memory_limit=64 * GIB)


def test_descriptors():
    history = (series("descriptors", ramp(100, 10), pid=101),)
    assert "690 of 1024 in use, growing by 120 a minute in rank 1" in said(
        history=history, trainers=ranks({}, {}, descriptor_limit=1024)
    )
    assert not said(history=history, trainers=ranks({}, {}, descriptor_limit=2**20))


def test_gpu_memory_only_of_the_jobs_own_gpus():
    facts = {"history": (series("gpu-memory", ramp(30 * GIB, GIB / 2), gpu="A"),), "gpu_memory_limits": {"A": 80 * GIB}}
    assert "GPU memory will run out in about 3 min" in said(**facts, trainers=ranks({"gpus": ("A",)}))
    assert not said(**facts, trainers=ranks({"gpus": ("B",)}))


def restarting(start_s=4.0, now=100.0, **fields):
    own = loader(**{"workers": 2, "passes": 6, "startup_s": 30.0} | fields)
    return said(trainers=ranks({"loaders": (own,), "starts_s": (start_s,)}), now=now)


def test_restarted_workers_with_what_would_be_saved():
    assert "`persistent_workers=True` would save 4.0 s each time: 20 s so far, 20% of the run" in restarting()


@pytest.mark.parametrize("case", [{"persistent": True}, {"start_s": 0.1}, {"now": 5000.0}, {"passes": 2}], ids=str)
def test_restarts_that_are_not_warned_of(case):
    assert not restarting(**case)


def test_far_more_workers_than_cores():
    trainers = ranks({}, {}, loaders=(loader(workers=16), loader(9, workers=16)))
    assert "32 loader workers share 8 cores on this node" in said(trainers=trainers, cores=8)
    assert "`num_workers=4`" in said(trainers=trainers, cores=8)
    assert not said(trainers=trainers, cores=16)


@pytest.mark.parametrize(("used", "held", "warned"), [(60, 48, True), (60, 8, False), (50, 48, False)])
def test_more_workers_than_memory_allows(used, held, warned):
    trainers = ranks({"workers": tuple(range(200, 216)), "workers_memory": held * GIB})
    text = said(trainers=trainers, history=(series("memory", [used * GIB]),), memory_limit=64 * GIB)
    assert ("16 loader workers hold" in text) == warned
