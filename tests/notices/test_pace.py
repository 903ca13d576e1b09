"""Slow ranks and slowdowns, in simulated jobs whose ranks are sampled at random moments."""

import random
from dataclasses import dataclass

import msgspec
import pytest

from hangdog.collect.activity.pace import PaceMeter
from hangdog.collect.activity.spots import PAUSE_STEPS, StackSample
from hangdog.model.base import Frame
from hangdog.model.gpus import Gpu
from hangdog.model.pace import Spot
from hangdog.model.samples import RankSample
from hangdog.notices import slow_rank, slowdown


def at(line, part="compute", state="running", inside="", caller=99):
    return Spot(part, state, (Frame("/src/train.py", line, "work"), Frame("/src/train.py", caller, "main")), inside)


FORWARD, BACKWARD, HOOK = at(10), at(11, inside="backward"), at(12, inside="backward")
READ, DECODE = at(20, "data", "asleep", "worker"), at(21, "data", inside="worker")
LOG, SAVE, VALIDATE = at(30, "other"), at(40, "saving", "asleep"), at(50, "validation")
WAIT, SYNC = at(60, "waiting", "held"), at(61, state="held")
USUAL = {DECODE: 0.01, FORWARD: 0.03, BACKWARD: 0.06}


@dataclass
class Job:
    """Ranks in lock step. `work(rank, step)` gives a step's seconds at each spot, beside or in place of USUAL."""

    work: object
    ranks: int = 4
    steps: int = 900
    facts: object = lambda rank, step: {}  # further fields of the samples
    gpu: object = None  # gives the fields of a reading, from the same arguments
    lag: int = 0  # steps by which the second node's samples are old
    waits: bool = True

    def notices(self, seed):
        """Return the first notice of each kind, when the rules are run every 20 steps."""
        chance, found = random.Random(seed), {}
        meters, durations = [PaceMeter() for _ in range(self.ranks)], [0.1] * 16
        gaps = [[0.2, 0.2] for _ in meters]  # the whole time to each rank's next sample, and what is left of it
        posted = {}
        for step in range(1, self.steps):
            works = [USUAL | self.work(rank, step) for rank in range(self.ranks)]
            works = [{spot: each * chance.uniform(0.8, 1.2) for spot, each in work.items()} for work in works]
            longest, usual = max(sum(work.values()) for work in works), sorted(durations[-16:])[12]
            for rank, (work, meter, gap) in enumerate(zip(works, meters, gaps, strict=True)):
                wait = SYNC if self.gpu else WAIT
                work[wait] = work.get(wait, 0) + (longest - sum(work.values()) if self.waits else 0)
                age = 0
                for spot, seconds in work.items():
                    while gap[1] < seconds:
                        seconds, age = seconds - gap[1], age + gap[1]
                        facts = {"is_in_pause": age > PAUSE_STEPS * usual, **self.facts(rank, step)}
                        meter.add(StackSample(spot, gap[0], step, **facts))
                        gap[:] = [0.2 * chance.uniform(0.25, 1.75)] * 2
                    gap[1], age = gap[1] - seconds, age + seconds
                if self.gpu and step % 20 == 0:
                    reading = {"utilisation": 100, "memory_traffic": 40, "clock_mhz": 1980} | self.gpu(rank, step)
                    meter.add_gpu(Gpu("uuid", index=rank, **reading))
            durations.append(longest)
            if step % 20 == 0:
                posted[step] = [self._sample(rank, meter) for rank, meter in enumerate(meters)]
                half = self.ranks // 2
                samples = posted[step][:half] + posted.get(step - self.lag, [])[half:]
                for rule in (slow_rank, slowdown):
                    found = {each.kind: each for each in rule.find(samples, None)} | found
        return found

    def _sample(self, rank, meter):
        sample = RankSample(f"node{2 * rank // self.ranks}", 1, rank, self.ranks, pace=meter.summary())
        encoded = msgspec.json.encode(sample)
        assert len(encoded) < 2500
        return msgspec.json.decode(encoded, type=RankSample)


def on(ranks, work, since=0, every=1):
    """Return a job's work that differs on some ranks, or with None on all."""
    return lambda rank, step: work if (ranks is None or rank in ranks) and step >= since and step % every == 0 else {}


def scaled(factor):
    return {spot: seconds * factor for spot, seconds in USUAL.items()}


ON_GPU = {DECODE: 0.005, FORWARD: 0.005, BACKWARD: 0, SYNC: 0.09}
THROTTLED = {"clock_mhz": 1100, "throttled": "its temperature"}


def on_gpus(work, readings=lambda rank, step: {}, **options):
    return Job(lambda rank, step: ON_GPU | work(rank, step), gpu=readings, **options)


def part_of_a_step(rank, step):
    chance = random.Random(rank * 10**6 + step)
    return {"utilisation": chance.choice((0, 100, 100)), "memory_traffic": chance.choice((5, 60))}


SLOW_RANKS = {
    "a worker": (Job(on({1}, {READ: 0.2}), ranks=2), [1], 20, "loading data at train.py:20, in a loader's worker"),
    "a hook": (Job(on({2}, {HOOK: 0.15})), [2], 12, "at train.py:12, in the backward pass"),
    "rank 0's data": (Job(on({0}, {READ: 0.2})), [0], 20, "rank 0 on node0 keeps"),
    "a whole node": (Job(on({2, 3}, {READ: 0.2}), lag=100), [2, 3], 20, "ranks 2-3 on node1 keep"),
    "workers in bursts": (Job(on({3}, {READ: 1.6}, every=8)), [3], 20, "loading data"),
    "half as long again": (Job(on({3}, {READ: 0.05}), steps=6000), [3], 20, "rank 3 on node1"),
    "a host": (on_gpus(on({1}, {READ: 0.2})), [1], 20, "The host is slow"),
    "a host, while the others spin at their launches": (
        on_gpus(
            lambda rank, _: {SYNC: 0} | ({READ: 0.1} if rank == 1 else {FORWARD: 0.1}), on({1}, {"utilisation": 40})
        ),
        [1],
        20,
        "GPU 1 is busy 40%",
    ),
    "a hot GPU": (on_gpus(on((), {}), on({0}, THROTTLED)), [0], None, "throttled by its temperature: it runs at 1100"),
    "a low clock": (on_gpus(on((), {}), on({3}, {"clock_mhz": 900})), [3], None, "GPU 3 is slow"),
    "a busy GPU": (on_gpus(on((), {}), on({2}, {"memory_traffic": 80})), [2], None, "The GPU is slow, and not its"),
}
SLOWDOWNS = {
    "storage": (Job(on(None, {READ: 0.1}, 300)), [0, 1, 2, 3], 20, "in a loader's worker"),
    "one rank's storage": (Job(on({2}, {READ: 0.2}, 300)), [2], 20, "on rank 2 (node1)"),
    "saving at every step": (Job(on(None, {SAVE: 0.2}, 300), ranks=1), [0], 40, "spent saving at train.py:40"),
    "a growing list": (Job(lambda _, step: {LOG: max(step - 300, 0) / 1000}, ranks=1), [0], 30, "at train.py:30"),
    "a growing graph": (Job(lambda _, step: {HOOK: max(step - 300, 0) / 500}, ranks=1), [0], 12, "backward pass"),
    "many lines under one": (
        Job(on(None, {at(line, "other", caller=70): 0.03 for line in range(80, 88)}, 300), ranks=1),
        [0],
        70,
        "at train.py:70",
    ),
    "the network": (Job(on(None, {WAIT: 0.3}, 300)), [0, 1, 2, 3], 60, "waiting for other ranks"),
    "a host": (on_gpus(on(None, {READ: 0.2}, 300), ranks=1), [0], 20, "The host is slow, not the GPU"),
    "a GPU": (on_gpus(on(None, {SYNC: 0.5}, 300), ranks=1), [0], 61, "The host waits there for the GPU"),
    "a hot GPU": (on_gpus(on(None, {SYNC: 0.16}, 300), on({1}, THROTTLED, 300)), [1], None, "down from 1980 MHz"),
}
HEALTHY = {
    "even ranks": Job(on((), {}), ranks=16),
    "batches of random sizes": Job(lambda rank, step: scaled(random.Random(rank * 10**6 + step).uniform(0.3, 3))),
    "validation": Job(on(None, {VALIDATE: 8}, since=400, every=30)),
    "checkpoints on one rank": Job(on({1}, {SAVE: 3}, since=400, every=10)),
    "an unnamed evaluation on one rank": Job(on({1}, {FORWARD: 3}, every=12)),
    "compilation": Job(lambda rank, step: {at(10, "startup"): 2} if 400 < step < 480 and rank == 1 else {}),
    "a rank 0 that logs": Job(on({0}, {LOG: 0.2})),
    "stages": Job(on({3}, {FORWARD: 0.3}), facts=lambda rank, step: {"is_stage": rank == 0}),
    "ranks that do not wait for each other": Job(on({1}, {READ: 0.2}), waits=False),
    "a curriculum": Job(on(None, {FORWARD: 0.5}, 300), facts=lambda _, step: {"inputs": 64 if step < 300 else 256}),
    "a curriculum whose inputs are not seen": Job(on(None, scaled(5), 300)),
    "more batches in a step": Job(
        on(None, {DECODE: 0.3}, 300), facts=lambda _, step: {"batches": step + 3 * max(step - 300, 0)}
    ),
    "layers that begin to train": Job(on(None, {BACKWARD: 0.2}, 300)),
    "another training": Job(on(None, {HOOK: 0.6}, 300), facts=lambda _, step: {"optimizers": 1 + step // 300 % 2}),
    "a loaded machine": Job(
        on(None, {DECODE: 0.1, WAIT: 0.3}, 300), facts=lambda _, step: {"starved": 0.8 if step >= 300 else 0}
    ),
    "a loaded machine that slows the backend's threads most": Job(
        on(None, {WAIT: 0.9}, 300), facts=lambda _, step: {"starved": 0.3 if step >= 300 else 0}
    ),
    "one rank on a shared core": Job(on({1}, scaled(3)), facts=lambda rank, _: {"starved": 0.67 if rank == 1 else 0}),
    "a hiccup": Job(lambda rank, step: {READ: 0.5} if rank == 1 and 400 < step < 425 else {}),
    "a slow start": Job(lambda _, step: {READ: 0.3} if step < 200 else {}),
    "a change that one node has yet to report": Job(
        lambda _, step: {WAIT: 0.2} if step < 400 else {READ: 0.2}, ranks=2, lag=200
    ),
    "a host that waits at a launch": on_gpus(on({1}, {FORWARD: 0.095, SYNC: 0}), ranks=2),
    "GPUs that are all hot": on_gpus(on((), {}), on(None, THROTTLED)),
    "a rank 0 that logs while its GPU idles": on_gpus(
        on({0}, {LOG: 0.2}), on({0}, {"utilisation": 30, "clock_mhz": 600})
    ),
    "readings that each catch a part of a long step": on_gpus(on((), {}), part_of_a_step, steps=400),
}


def assert_told(notice, ranks, line, text):
    assert (notice.ranks, [at.line for at in notice.locations[:1]]) == (ranks, [line] if line else [])
    assert text in notice.summary and notice.fix


@pytest.mark.parametrize("name", SLOW_RANKS)
def test_a_slow_rank_is_named_with_its_line(name):
    job, *expected = SLOW_RANKS[name]
    found = job.notices(seed=0)
    assert list(found) == ["slow-rank"]
    assert_told(found["slow-rank"], *expected)


@pytest.mark.parametrize("name", SLOWDOWNS)
def test_a_slowdown_is_told_with_its_line_and_first_step(name):
    job, *expected = SLOWDOWNS[name]
    notice = job.notices(seed=0)["slowdown"]
    assert_told(notice, *expected)
    assert 270 <= notice.step <= 380


@pytest.mark.parametrize("name", HEALTHY)
def test_what_is_ordinary_gets_no_notice(name):
    assert not HEALTHY[name].notices(seed=0)


def test_a_pause_of_any_length_takes_little_room():
    meter = PaceMeter()
    for _ in range(10_000):
        meter.add(StackSample(VALIDATE, 10, steps=5, is_in_pause=True))
    assert len(meter._step) == 1


def test_samples_are_frequent_only_while_steps_have_just_become_much_slower():
    meter, slowing = PaceMeter(), []
    for step in range(1, 900):
        meter.add(StackSample(FORWARD, 0.1 if step < 300 else 0.13 if step < 600 else 0.4, step))
        slowing += [step] if meter.is_slowing else []
    assert 600 < min(slowing) < max(slowing) < 750
