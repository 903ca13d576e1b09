import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from torch.testing._internal.two_tensor import TwoTensor

import hangdog
from hangdog.collect.probe_client.probes import Probes
from hangdog.supervise.recover import save_round
from tests.remedy.checks import assert_state
from tests.support.jobs import wait_for


def rescued(lab):
    action = lab.rescue()
    assert action.done, action.text
    return torch.load(lab.folder / "rescued.pt", weights_only=True)


def refusal(lab):
    action = lab.rescue()
    assert not action.done
    assert not [*lab.folder.glob("rescued*"), *lab.folder.glob("state/*/*.shard")]
    return action.text


def stuck(lab, place="forward", **options):
    pid = lab.start("training.train", stuck=place, **options)
    lab.await_file(f"stuck-{options.get('rank', 0)}")
    return pid


def truth(lab, step, rank=0):
    return torch.load(lab.folder / f"true-{rank}-{step}.pt", weights_only=False)


@pytest.mark.parametrize("options", [{"scaled": True}, {"closure": True}, {"wrap": ["compile"]}], ids=str)
def test_without_a_fault_nothing_changes(lab, bare, options):
    assert lab.run("training.train", **options) == bare.run("training.train", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"place": "backward"},
        {"closure": True},
        {"closure": True, "place": "backward"},
        {"wrap": ["compile"]},
        {"schedule": "numpy"},
        {"schedule": "sequence"},
    ],
    ids=str,
)
def test_the_last_finished_step_is_saved(lab, options):
    stuck(lab, **options)
    saved = rescued(lab)
    assert_state(saved, truth(lab, 3), 3)
    assert saved["approximate"] == ["random generators and the position in the data are not saved"]


def test_the_file_is_private_and_alone_and_keeps_weights_tied(lab):
    stuck(lab, scaled=True)
    saved = rescued(lab)
    assert_state(saved, truth(lab, 3), 3, ["model", "scaler"])
    assert saved["model"]["2.weight"].data_ptr() == saved["model"]["3.weight"].data_ptr()
    (path,) = lab.folder.glob("rescued*")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("schedule", ["step", "sequence", "chain", "cycle"])
def test_a_scheduler_that_had_yet_to_step_is_saved_as_if_it_had(lab, bare, schedule):
    stuck(lab, "scheduler", schedule=schedule)
    bare.run("training.train", schedule=schedule)
    assert_state(rescued(lab), truth(bare, 4), 4)
    assert_state(rescued(lab), truth(bare, 4), 4)  # so the job's own was not touched


@pytest.mark.parametrize(
    ("options", "doubt"),
    [
        ({"norm": True}, "BatchNorm"),
        ({"place": "scheduler", "scaled": True}, "scaler may be one update behind"),
        ({"loose": 1}, "under `parameters`"),
    ],
)
def test_what_is_approximate_is_said(lab, options, doubt):
    stuck(lab, **options)
    assert doubt in lab.rescue().text
    assert doubt in " ".join(rescued(lab)["approximate"])


def test_steps_count_on_from_an_earlier_rescue(lab):
    first = stuck(lab, sgd=True)
    rescued(lab)
    os.kill(first, signal.SIGKILL)
    (lab.folder / "stuck-0").unlink()
    stuck(lab, sgd=True, resume="rescued.pt")
    assert_state(rescued(lab), truth(lab, 6), 6, ["model", "optimizer"])


def test_several_optimizers_are_all_saved(lab):
    stuck(lab, split=True)
    assert_state(rescued(lab), truth(lab, 3), 3, ["model", "optimizer", "optimizers"])


def test_several_models_with_their_own_pace_are_all_saved(lab):
    lab.start("training.two_models")
    lab.await_file("stuck-0")
    assert_state(rescued(lab), {"models": torch.load(lab.folder / "true.pt")}, 7, ["models"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"place": "update"}, "in the middle of an optimizer step"),
        ({"place": "update", "closure": True}, "in the middle of an optimizer step"),
        ({"place": "scheduler", "split": True}, "only some of its optimizers"),
        ({"place": "swapped"}, "may not be the trained ones"),
        ({"extra": "Opaque"}, "holds a PosixPath"),
    ],
)
def test_a_state_that_is_torn_or_unreadable_is_refused(lab, options, reason):
    stuck(lab, **options)
    assert reason in refusal(lab)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        ("fsdp", "sharded (DTensor)"),
        ("zero", "sharded (ZeroRedundancyOptimizer)"),
        ("pipeline", "different weights"),
        ("by hand", "different weights"),
        ("subgroup", "only some of the ranks"),
        ("flat", "in no nn.Module"),
    ],
)
def test_a_sharded_state_is_refused(lab, scheme, reason):
    for rank in range(2):
        lab.start("training.sharded", scheme=scheme, rank=rank)
    for rank in range(2):
        lab.await_file(f"stuck-{rank}")
    assert reason in refusal(lab)


@pytest.mark.parametrize("wrap", [["ddp"], ["ddp", "outer"], pytest.param(["ddp", "compile"], marks=pytest.mark.slow)])
def test_a_rank_stuck_in_ddps_backward_stands_in_for_a_stopped_one(lab, wrap):
    lab.start("training.train", rank=1, world=2, wrap=wrap)
    culprit = stuck(lab, rank=0, world=2, wrap=wrap)
    lab.await_file("true-1-3.pt")
    os.kill(culprit, signal.SIGSTOP)
    assert_state(rescued(lab), truth(lab, 3), 3)


def test_ranks_whose_backend_has_no_store_are_saved(lab):
    lab.start("training.train", rank=1, world=2, wrap=["ddp"], storeless=True)
    stuck(lab, rank=0, world=2, wrap=["ddp"], storeless=True)
    lab.await_file("true-1-3.pt")
    assert_state(rescued(lab), truth(lab, 3), 3)


def test_a_step_that_only_one_rank_took_is_not_saved(lab):
    lab.start("training.train", rank=0, world=2, wrap=["ddp"], stuck="scheduler")
    stuck(lab, "backward", rank=1, world=2, wrap=["ddp"])
    lab.await_file("stuck-0")
    assert_state(rescued(lab), truth(lab, 3), 3)


def test_another_rank_is_tried_when_one_cannot_write(lab):
    lab.start("training.train", rank=1, world=2, wrap=["ddp"])
    stuck(lab, rank=0, world=2, wrap=["ddp"], extra="Opaque")
    lab.await_file("true-1-3.pt")
    assert "from rank 1" in lab.rescue().text


def test_a_rescue_that_gets_stuck_is_given_up(lab, monkeypatch):
    monkeypatch.setattr(save_round, "PATIENCE_S", 1)
    stuck(lab, extra="Gathers")
    assert "wrote nothing for 1 s" in refusal(lab)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_file_of_the_users_is_not_replaced_and_the_state_can_still_be_read(lab):
    stuck(lab)
    (lab.folder / "rescued.pt").write_text("mine")
    action = lab.rescue()
    assert (action.done, "is not hangdog's to replace" in action.text) == (False, True)
    assert (lab.folder / "rescued.pt").read_text() == "mine"
    weights = {"0.weight": torch.zeros(4, 4)}
    torch.distributed.checkpoint.load({"model": weights}, storage_reader=hangdog.storage_reader(lab.folder))
    assert torch.equal(weights["0.weight"], truth(lab, 3)["model"]["0.weight"])


def test_replicas_with_no_process_group_are_saved(lab):
    stuck(lab)
    (lab.folder / "stuck-0").unlink()
    stuck(lab)
    assert_state(rescued(lab), truth(lab, 3), 3)


def test_processes_that_train_different_weights_are_refused(lab):
    stuck(lab)
    stuck(lab, rank=1)
    assert "different weights" in refusal(lab)


@pytest.mark.filterwarnings("ignore")  # torch calls these kinds of tensor beta or deprecated.
@pytest.mark.parametrize("kind", ["sparse optimizers", "coo", "csr", "quantized", "subclass"])
def test_tensors_that_are_not_dense_are_saved(lab, kind):
    lab.start("training.unusual_tensors", kind=kind)
    lab.await_file("stuck-0")
    with torch.serialization.safe_globals([TwoTensor]):
        saved, true = rescued(lab), torch.load(lab.folder / "true.pt")
    assert saved["step"] == 3
    assert repr({key: saved[key] for key in true}) == repr(true)


@pytest.mark.parametrize("options", [{}, {"split": True}, {"wrap": ["compile"]}], ids=str)
def test_resume_loads_the_exported_file_by_type_whatever_the_names(lab, options):
    stuck(lab, split="split" in options)
    saved = rescued(lab)
    assert lab.run("training.resume_by_type", **options) == 3
    assert_state(saved, torch.load(lab.folder / "loaded.pt"), 3)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"without": "net"}, "needs both the model and the optimizer"), ({"norm": True}, "Missing key")],
)
def test_resume_raises_where_it_would_skip_steps_without_loading_them(lab, options, reason):
    stuck(lab)
    rescued(lab)
    pid = lab.start("training.resume_by_type", **options)
    assert reason in wait_for(lambda: lab.ended(pid))["error"]


def test_resume_loads_a_file_of_format_1(lab):
    shutil.copy(Path(__file__).parents[1] / "formats" / "1" / "rescued.pt", lab.folder)
    stored = torch.load(lab.folder / "rescued.pt")
    assert lab.run("training.resume_linear") == [3, stored["model"]["weight"].tolist()]


def test_a_job_that_has_not_stepped_has_nothing_to_save(lab):
    lab.start("training.hang")
    wait_for((lab.folder / "stuck-0").exists)
    lab.probes = Probes(lab.probes.folder)  # without the dead trainers of earlier tests
    assert "has finished an optimizer step" in refusal(lab)


@pytest.mark.parametrize("ahead", [0, 2])
def test_steps_that_a_simulated_gpu_has_not_begun_are_taken_back(lab, ahead):
    lab.start("device.simulate", ahead=ahead)
    lab.await_file("stuck-0")
    assert_state(rescued(lab), torch.load(lab.folder / "true.pt"), 3)


def test_a_simulated_gpu_that_is_stuck_inside_an_update_is_refused(lab):
    lab.start("device.simulate", ahead=1, stuck_in_update=True)
    lab.await_file("stuck-0")
    assert "in the middle of an optimizer step" in refusal(lab)
