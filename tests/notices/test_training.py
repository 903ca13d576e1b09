"""`ranks-diverged` and `non-finite`, on what the probe notes of real trainings, and on samples made by hand."""

import marshal
import re
import time
from pathlib import Path

import msgspec
import pytest

from hangdog.collect.source.reader import SourceReader
from hangdog.model.samples import RankSample
from hangdog.model.training import NonFinite, Training, Weights, WeightSample
from hangdog.notices import non_finite, ranks_diverged
from tests.support import standin_gpu
from tests.support.jobs import watched

DESIGNS = Path(__file__).with_name("designs.py").read_text()
FAULTY = {
    "faulty_load": ("the weights of ranks 0-1 differ after step 1: `0.weight`", [0, 1]),
    "faulty_rate_of_shards": ("the learning rates of ranks 0-1 differ at step 1", [0, 1]),
    "faulty_last_step": ("rank 1 took 19 of 20 optimizer steps", [1]),
    "faulty_batches": ("from step 6: rank 0 had taken 7 batches and another rank 6", [0]),
    "faulty_pairs": ("all_reduce number 11 paired up from different lines", [0, 1]),
    "faulty_loss": ("after step 35 .* In step 35, the loss of rank 1 was not finite", [1]),
}


def found(ranks):
    reader = SourceReader(time.time())
    return [*ranks_diverged.find(ranks, reader), *non_finite.find(ranks, reader)]


@pytest.fixture(scope="module")
def notices_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("designs")
    with watched(folder, DESIGNS, ranks=2) as job:
        assert job.wait() == 0

    def sample(name, rank):
        noted, before, after, failures = marshal.loads((folder / f"{name}-{rank}").read_bytes())
        assert not failures
        training = msgspec.convert(noted | {"has_finished": True, "has_exited": True}, Training)
        return RankSample("node", rank, rank, 2, after - before, resumed_at=-before, training=training)

    return lambda name: found([sample(name, 0), sample(name, 1)])


@pytest.mark.parametrize("name", re.findall(r"def (sound_\w+)", DESIGNS))
def test_what_differs_by_design_is_no_notice(notices_of, name):
    assert notices_of(name) == []


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_told_with_its_step_rank_and_line(notices_of, name):
    (notice,), (words, ranks) = notices_of(name), FAULTY[name]
    assert re.search(words, notice.summary) and notice.ranks == ranks
    marked = {number for number, line in enumerate(DESIGNS.splitlines(), 1) if line.endswith(f"# {name}")}
    assert marked <= {each.line for each in notice.locations}


def ranks(*histories, replicas=None, **facts):
    """Return ranks that still run, from the magnitudes of their two weights by step."""
    return [
        RankSample("node", rank, rank, len(histories), max(history), training=Training((weights,), **facts))
        for rank, history in enumerate(histories)
        for samples in [tuple(WeightSample(step, step, each) for step, each in history.items())]
        for weights in [Weights(("a", "b"), max(history), 0, samples, (replicas or {}).get(rank, (0, 1, 2)))]
    ]


USUAL = {1: (1.0, 1.0), 16: (2.0, 2.0), 32: (3.0, 3.0), 48: (4.0, 4.0), 64: (5.0, 5.0)}
ODD = {1: (1.0, 1.0), 16: (2.0, 2.0), 32: (3.0, 3.1), 64: (5.0, 5.1)}


def test_ranks_are_compared_at_the_steps_that_all_have_sampled_and_the_minority_is_blamed():
    (notice,) = found(ranks(USUAL, ODD, USUAL))
    assert notice.summary == "the weights of rank 1 differ from the others' after step 32 (not yet at step 16): `b`."
    assert (notice.step, notice.ranks) == (32, [1])


def test_the_ranks_of_a_restarted_job_are_not_compared_with_the_old_ones():
    old, new = ranks(USUAL, ODD)
    old.training.weights[0].sampled, new.training.weights[0].sampled = (100, 200), (210, 220)
    assert found([old, new]) == []


def test_on_gpus_the_weights_take_turns():
    turns = {32: (3.0, None), 64: (None, 5.0)}
    assert "`a`, `b`" in found(ranks(turns, {32: (3.1, None), 64: (None, 5.1)}))[0].summary


@pytest.mark.parametrize(
    "job",
    [
        ranks(USUAL, USUAL | {64: (5.0, 5.1)}),
        ranks(USUAL, {step: (a * (1 + 1e-7), b) for step, (a, b) in USUAL.items()}),
        ranks(USUAL, ODD, joins=True),
        ranks(USUAL, ODD, USUAL, ODD, replicas={0: (0, 2), 2: (0, 2), 1: (1, 3), 3: (1, 3)}),
        ranks(USUAL, {1: USUAL[1]}),
    ],
    ids=["only-just", "rounding", "join", "two-groups", "a-node-lags"],
)
def test_differences_that_are_no_notice(job):
    assert found(job) == []


@pytest.mark.parametrize(("samples", "has_exited", "is_told"), [(1, False, False), (2, False, True), (1, True, True)])
def test_non_finite_weights_are_told_once_they_last(samples, has_exited, is_told):
    weights = Weights(("a",), 64, non_finite=NonFinite(64, 32, ("a",), samples))
    notices = found([RankSample("node", 1, resumed_at=100, training=Training((weights,), has_exited=has_exited))])
    told = "the weights hold NaN or infinity after step 164 (`a`); they were finite after step 132."
    assert [each.summary for each in notices] == [told] * is_told


def test_no_rank_is_blamed_for_its_loss_before_all_nodes_have_reported_that_step():
    def rank(number, steps, first=None):
        record = first and NonFinite(first, 128, ("a",), 5, (first, ()))
        return RankSample("node", 1, number, 2, steps, training=Training((Weights(("a",), steps, non_finite=record),)))

    assert found([rank(0, 150, 138), rank(1, 100)]) == []
    assert found([rank(0, 150, 138)])[0].ranks == []
    assert [(each.step, each.ranks) for each in found([rank(0, 150, 138), rank(1, 150, 137)])] == [(137, [1])]


ON_A_GPU = """
    import collections, ctypes, json, sys, time, torch
    counts = ctypes.CDLL("libcuda.so.1").standin_counts
    counts.restype = ctypes.c_char_p
    def calls():
        return {name: int(n) for n, name in (line.split(" ", 1) for line in counts().decode().splitlines())}
    model = torch.nn.Linear(4, 4, bias=False).to("cuda:1", torch.bfloat16)
    model(torch.ones(4).to(model.weight)).sum().backward()
    optimizer, ours = torch.optim.SGD(model.parameters()), collections.Counter()
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    optimizer.register_step_post_hook(lambda *_: calls())  # It runs before ours.
    hooks["last"] = lambda *_: ours.update(calls())
    notes, began = sys.modules["_hangdog.probe.page"].notes, time.monotonic()
    def train_until(key):
        while not any(each.get(key) for each in notes.get("trained", {}).get("weights", ())):
            optimizer.step()
            time.sleep(0.01)
    train_until("samples")
    model.weight.grad.fill_(torch.nan)
    train_until("non_finite")
    print(json.dumps([ours, time.monotonic() - began, notes.get("failures")]))
"""


@standin_gpu.needs_cuda_torch
def test_a_gpu_gets_one_asynchronous_copy_every_few_seconds_and_no_other_work(tmp_path):
    with watched(tmp_path, ON_A_GPU, env=standin_gpu.environment(tmp_path, count=True)) as job:
        assert job.wait() == 0
        calls, seconds, failures = msgspec.json.decode(job.stdout)
    assert 2 <= calls["memcpy D2H"] <= 1 + seconds / 2 and not failures
    assert calls.keys() == {"memcpy D2H", "cudaHostAlloc"} and calls["cudaHostAlloc"] == 1
    assert "notice [non-finite]" in job.stderr
