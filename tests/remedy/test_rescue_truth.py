"""A rescue writes the trained weights and the true step, or refuses with the reason."""

import pytest
import torch

from tests.remedy.checks import assert_state
from tests.remedy.test_rescue import refusal, rescued

ALL = ["model", "optimizer", "step"]


def stuck(lab, scenario, **options):
    lab.start(f"variants.{scenario}", **options)
    lab.await_file(f"stuck-{options.get('rank', 0)}")


def progress(lab):
    return next(each.progress for each in lab.evidence().snapshots[0].processes if each.pid == lab.pids[0])


def truth(lab):
    return torch.load(lab.folder / "true.pt")


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("how", ["copied", "assigned", "interpolated", "halved"])
def test_weights_that_were_swapped_through_data_are_refused(lab, how, clip):
    stuck(lab, "swap", how=how, clip=clip)
    assert "may not be the trained ones" in refusal(lab)


@pytest.mark.parametrize("how", ["copied", "assigned"])
def test_weights_that_were_swapped_back_are_saved(lab, how):
    stuck(lab, "swap", how=how, back=True)
    assert_state(rescued(lab), truth(lab), 6, ["model"])


def test_weights_that_are_clipped_after_each_step_are_saved(lab):
    stuck(lab, "swap", how=None, clip=True)
    saved = rescued(lab)
    assert_state(saved, truth(lab), 6, ["model"])
    assert "changes some weights after each step" in saved["approximate"][1]


@pytest.mark.parametrize("wrapper", ["accelerate", "lookahead"])
def test_a_wrapped_optimizer_is_saved_as_the_job_holds_it_and_with_its_scheduler(lab, wrapper):
    stuck(lab, "wrapped", wrapper=wrapper)
    assert_state(rescued(lab), truth(lab), 5)


def test_accumulated_batches_are_not_steps(lab):
    stuck(lab, "accumulate")
    assert_state(rescued(lab), truth(lab), 3, ["model"])


@pytest.mark.parametrize(("in_turn", "step"), [(True, 4), (False, 7)])
def test_two_optimizers_of_the_same_weights(lab, in_turn, step):
    stuck(lab, "two_optimizers", in_turn=in_turn)
    assert_state(rescued(lab), truth(lab), step, ["model"])


@pytest.mark.parametrize(
    ("options", "step", "doubt"),
    [
        ({"kind": "Adam", "saved": ["model", "optimizer"], "loaded": ["model", "optimizer"], "glance": True}, 13, ""),
        ({"kind": "SGD", "saved": ALL, "loaded": ["model", "optimizer"], "glance": True}, 13, "own checkpoint"),
        ({"kind": "SGD", "saved": ALL, "loaded": ["model"]}, 13, "own checkpoint"),
        ({"kind": "SGD", "saved": ALL, "loaded": ["model"], "age_s": 86400}, 3, "whose `step` was 10"),
        ({"kind": "SGD", "saved": ALL, "loaded": [], "glance": True}, 3, ""),
        ({"kind": "Adam", "saved": ["model"], "loaded": ["model"]}, 3, ""),
    ],
    ids=["counter", "step key", "weights of this run", "pretrained", "read but unused", "weights alone"],
)
def test_steps_count_on_from_what_the_job_really_resumed_from(lab, options, step, doubt):
    stuck(lab, "resume", **options)
    saved = rescued(lab)
    assert saved["step"] == progress(lab).resumed_at + 3 == step
    assert [doubt in each for each in saved["approximate"][1:]] == ([True] if doubt else [])


def test_a_step_that_nothing_tells_is_refused(lab):
    stuck(lab, "resume", kind="SGD", saved=["model", "optimizer"], loaded=["model", "optimizer"])
    assert "its step is unknown" in refusal(lab)


def test_steps_that_the_job_rolled_back_do_not_count(lab):
    stuck(lab, "roll_back")
    assert rescued(lab)["step"] == 6


@pytest.mark.parametrize(
    ("what", "step"), [("state", 4), ("module", 4), ("safetensors", 4), ("dcp", 4), ("predictions", None)]
)
def test_the_jobs_own_checkpoints_are_told_from_other_files_and_from_ours(lab, what, step):
    stuck(lab, "save", what=what)
    rescued(lab)
    assert progress(lab).checkpoint_step == step


def both_ranks(lab, head, lags=False):
    lab.start("variants.beside_ddp", rank=1, head=head)
    stuck(lab, "beside_ddp", rank=0, head=head, lags=lags)
    lab.await_file("stuck-1")


@pytest.mark.parametrize(
    ("head", "lags", "reason"),
    [("own", False, "different weights"), ("ignored", False, "different weights"), ("own", True, "outside DDP")],
)
def test_a_part_that_each_rank_holds_for_itself_is_refused(lab, head, lags, reason):
    both_ranks(lab, head, lags)
    assert reason in refusal(lab)


def test_a_part_outside_ddp_that_is_alike_on_all_ranks_is_saved(lab):
    both_ranks(lab, "shared")
    assert rescued(lab)["step"] == 4
