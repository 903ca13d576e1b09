"""A state goes on at another number of ranks, with the same tensors and with each sample of the epoch once."""

import json
import uuid

import pytest

from tests.support.jobs import wait_for


def start(lab, world, **options):
    attempt = uuid.uuid4().hex
    return [lab.start("resizing.train", attempt=attempt, rank=rank, world=world, **options) for rank in range(world)]


def strike(lab, world, stuck, **options):
    for marker in lab.folder.glob("stuck-*"):
        marker.unlink()
    start(lab, world, stuck=stuck, **options)
    for rank in range(world):
        lab.await_file(f"stuck-{rank}")
    assert lab.save().done
    (lab.folder / f"first-{stuck[0]}").touch()


def finish(lab, world, **options):
    """Return the last batch's number and the loader's length, and what was told."""
    last, *_ = map(lab.result, start(lab, world, **options))
    return last, lab.all_notes(lab.pids[-world])["resumes"][-1]["differences"]


def samples(lab, epoch):
    logs = (json.loads(path.read_text()) for path in lab.folder.glob("samples-*"))
    return sorted(sample for at, batch in logs if at == epoch for sample in batch)


@pytest.mark.parametrize(
    ("wrap", "before", "after", "stuck", "workers"),
    [
        ("ddp", 3, 2, [3, "forward"], 0),
        ("fsdp", 2, 3, [3, "forward"], 0),
        ("fsdp", 3, 2, [5, "logging"], 0),
        pytest.param("ddp", 2, 4, [5, "logging"], 1, marks=pytest.mark.slow),
    ],
)
def test_the_tensors_are_the_same_and_no_sample_is_left_out_or_repeated(lab, wrap, before, after, stuck, workers):
    strike(lab, before, stuck, wrap=wrap, workers=workers)
    _, told = finish(lab, after, wrap=wrap, workers=workers)
    assert (lab.folder / "loaded-1").read_text() == (lab.folder / "saved-0").read_text()
    assert samples(lab, 0) == samples(lab, 1) == list(range(48))
    assert any(f"a step takes {after}/{before} of the samples" in each for each in told)
    assert not any("left out" in each for each in told)


def test_an_epoch_is_shared_out_again_at_each_resume_and_ends_at_the_loaders_length(lab):
    for world, step in ((3, 11), (2, 12), (2, 14)):
        strike(lab, world, [step, "forward"], wrap="ddp")
    assert finish(lab, 3, wrap="ddp")[0] == [8, 8]
    assert samples(lab, 1) == list(range(48))


def test_a_sampler_of_the_jobs_own_is_told(lab):
    strike(lab, 3, [3, "forward"], wrap="ddp", sampler=False)
    assert "`loader` cannot share out its epoch anew" in " ".join(finish(lab, 2, wrap="ddp", sampler=False)[1])


def test_a_state_with_parts_of_single_ranks_is_refused_and_kept(lab):
    strike(lab, 3, [3, "forward"], wrap="zero")
    pid = start(lab, 2, wrap="zero")[0]
    assert "each of its 3 ranks has its own `optimizer" in wait_for(lambda: lab.ended(pid))["error"]
    assert list(lab.folder.glob("state/*/manifest.json"))
