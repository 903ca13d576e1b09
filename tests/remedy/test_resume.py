"""A resumed run is the run that would have been, and a state that would be wrong is neither written nor loaded."""

import json
import os
import shutil
import signal
import stat
import uuid
from pathlib import Path

import numpy
import pytest

from tests.support.jobs import wait_for


def start(lab, world=1, culprit=0, stuck=None, **options):
    attempt = uuid.uuid4().hex
    for marker in lab.folder.glob("stuck-*"):
        marker.unlink()
    places = [stuck if rank == culprit else options.get("others") for rank in range(world)]
    return [
        lab.start("resuming.train", attempt=attempt, rank=rank, world=world, stuck=place, **options)
        for rank, place in enumerate(places)
    ]


def finish(lab, **options):
    results = [lab.result(pid) for pid in start(lab, **options)]
    return results[0]["first"], [each["end"] for each in results]


def strike(lab, step, place, culprit=0, **options):
    """What came of saving a job that is stuck there."""
    pids = start(lab, stuck=[step, place], culprit=culprit, **options)
    lab.await_file(f"stuck-{culprit}")
    if options.get("others"):
        lab.await_file(f"stuck-{1 - culprit}")
    if options.get("fault") == "kill":
        wait_for(lambda: not os.path.exists(f"/proc/{pids[culprit]}"))
    return lab.save(is_moving=options.get("world", 1) > 1 and not options.get("others"))


def failure(lab, **options):
    (pid,) = start(lab, **options)
    error = wait_for(lambda: lab.ended(pid))["error"]
    lab.pids.remove(pid)
    return error


def states(lab):
    manifests = lab.folder.glob("state/*/manifest.json")
    return {json.loads(path.read_text())["step"]: path.parent for path in manifests}


def assert_exact(lab, bare, step, place, first, fault=None, culprit=0, others=None, **options):
    action = strike(lab, step, place, culprit, fault=fault, others=others, **options)
    assert action.done, action.text
    clean = {key: value for key, value in options.items() if key != "replay_s"}
    assert finish(lab, **options) == (first, finish(bare, **clean)[1])
    return action.text


POINTS = [(5, "forward", 5), (4, "forward", 4), (6, "accumulation", 6), (6, "updated", 6), (8, "validation", 7)]


@pytest.mark.parametrize(("step", "place", "first"), POINTS)
@pytest.mark.parametrize("loader", ["shuffled", "stream", "stateful", "none"])
def test_a_job_goes_on_exactly_from_wherever_it_stuck(lab, bare, loader, step, place, first):
    assert_exact(lab, bare, step, place, first, loader=loader)


@pytest.mark.parametrize(
    "options",
    [
        {"loader": "seeded"},
        {"loader": "workers"},
        {"loader": "persistent"},
        {"loader": "plain workers", "replay_s": 0},
        {"replay_s": 0},
        {"optimizer": "sgd"},
        {"optimizer": "two"},
        {"optimizer": "two", "given": 1},
        {"scaled": True},
        {"average": "module"},
        {"average": "object"},
        {"average": "module", "loader": "none"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("place", "first"), [("accumulation", 7), ("logging", 6)])
def test_each_kind_of_state_goes_on_exactly(lab, bare, options, place, first):
    assert_exact(lab, bare, 7, place, first, **options)


def test_strikes_in_a_row_keep_two_private_states_and_lose_nothing(lab, bare):
    for step, place in [(2, "logging"), (3, "forward"), (4, "validation"), (6, "updated")]:
        assert strike(lab, step, place).done
    assert sorted(states(lab)) == [4, 7]
    assert len(list(lab.folder.glob("state/*.0"))) == 2
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in lab.folder.glob("state/**/*")} == {0}
    assert finish(lab) == (6, finish(bare)[1])


def test_a_strike_in_the_step_that_is_gone_through_again_leaves_the_state(lab, bare):
    assert strike(lab, 4, "validation").done
    assert "taken no step since it began" in strike(lab, 4, "logging").text
    assert finish(lab) == (3, finish(bare)[1])


@pytest.mark.parametrize("wrap", ["ddp", "fsdp", "zero", "head"])
@pytest.mark.parametrize(("place", "first"), [("accumulation", 5), ("logging", 4)])
def test_ranks_save_their_own_shares(lab, bare, wrap, place, first):
    assert_exact(lab, bare, 5, place, first, world=2, wrap=wrap, culprit=1)


@pytest.mark.parametrize("world", [1, 3])
def test_torchs_own_loader_reads_the_shards_at_another_world_size(lab, bare, world):
    assert strike(lab, 5, "forward", world=2, wrap="fsdp", whole_at=5).done
    bare.folder, options = lab.folder, {"attempt": "dcp", "world": world, "wrap": "fsdp" if world > 1 else None}
    pids = [bare.start("resuming.read_with_dcp", rank=rank, **options) for rank in range(world)]
    assert bare.result(pids[0]) == [5, json.loads((lab.folder / "whole.json").read_text())]


def test_a_stored_state_of_format_2_is_resumed(lab, bare):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "2" / "state", lab.folder / "state")
    first, ends = finish(lab, world=2, wrap="fsdp")
    assert first == 5
    for (weights, *draws), (clean, *clean_draws) in zip(ends, finish(bare, world=2, wrap="fsdp")[1], strict=True):
        assert draws == clean_draws
        assert numpy.allclose(weights[0], clean[0], atol=1e-4)  # another CPU may round otherwise


def test_three_replicas_are_told_that_their_sums_may_round_otherwise(lab):
    assert "their last bits may differ" in strike(lab, 2, "forward", world=3, wrap="ddp").text


def test_replicas_write_their_weights_once(lab):
    strike(lab, 5, "forward", world=2, wrap="ddp")
    assert len(list(states(lab)[5].glob("*.shard"))) == 1


@pytest.mark.parametrize(("place", "first"), [("accumulation", 5), ("backward", 5), ("logging", 4)])
def test_a_killed_rank_is_saved_by_its_replica_and_its_journal(lab, bare, place, first):
    assert_exact(lab, bare, 5, place, first, "kill", culprit=1, world=2, wrap="ddp", average="module")


def test_of_replicas_a_step_apart_the_earlier_is_taken(lab, bare):
    assert_exact(lab, bare, 5, "backward", 5, culprit=1, others=[5, "updated"], world=2, wrap="ddp")


@pytest.mark.parametrize(("wrap", "lost"), [("fsdp", "its shard"), ("head", "its `model`")])
def test_a_killed_ranks_own_share_is_never_filled_in(lab, wrap, lost):
    action = strike(lab, 5, "forward", 1, fault="kill", world=2, wrap=wrap)
    assert f"no other rank is known to hold {lost} for rank 1 (it is gone)" in action.text
    assert not states(lab) and not list(lab.folder.glob("state/*/*.shard"))


def test_shards_a_step_apart_are_refused(lab):
    action = strike(lab, 5, "backward", 1, others=[5, "updated"], world=2, wrap="fsdp")
    assert not action.done
    assert "for rank 0 (it is at step 6)" in action.text


@pytest.mark.parametrize(
    ("options", "first"), [({"world": 2, "wrap": "fsdp"}, 6), ({}, 6), ({"loader": "none"}, 6)], ids=str
)
def test_a_snapshot_outlives_a_killed_rank(lab, bare, options, first):
    assert "last snapshot" in assert_exact(lab, bare, 7, "forward", first, "kill", snapshot_every=2, **options)


@pytest.mark.parametrize("options", [{"world": 2, "wrap": "fsdp"}, {}], ids=str)
def test_a_short_job_that_asked_for_no_interval_loses_at_most_half_of_its_steps(lab, bare, options):
    assert_exact(lab, bare, 7, "forward", 4, "kill", snapshot_every="", **options)


def test_snapshots_that_have_no_room_are_not_taken(lab):
    (pid,) = start(lab, snapshot_every=1, free_memory=1000)
    lab.result(pid)
    assert "--snapshot-every takes no snapshots: they need" in lab.said(pid)


def test_ranks_that_are_moving_stop_at_one_step(lab, bare):
    start(lab, world=2, wrap="fsdp", pause_s=0.05)
    lab.await_file("passed-2")
    assert lab.save(is_moving=True).done
    assert finish(lab, world=2, wrap="fsdp")[1] == finish(bare, world=2, wrap="fsdp")[1]


def test_a_stopped_replica_is_saved_from_its_journal(lab, bare):
    pids = start(lab, world=2, wrap="ddp", culprit=1, stuck=[5, "accumulation"])
    lab.await_file("stuck-1")
    os.kill(pids[1], signal.SIGSTOP)
    assert lab.save(is_moving=True).done
    assert finish(lab, world=2, wrap="ddp") == (5, finish(bare, world=2, wrap="ddp")[1])


@pytest.mark.parametrize(
    ("place", "options", "reason"),
    [
        ("validation", {"fault": "swap"}, "may not be the trained ones"),
        ("forward", {"fault": "nan"}, "not finite"),
        ("updated", {"optimizer": "two"}, "only some of its optimizers"),
    ],
)
def test_a_state_that_would_be_wrong_is_refused(lab, place, options, reason):
    assert reason in strike(lab, 4, place, **options).text
    assert not states(lab)


def test_a_disk_that_fills_leaves_the_last_good_state(lab):
    assert strike(lab, 2, "forward", width=2000).done
    assert "it could not write: File too large" in strike(lab, 5, "forward", fault="full", width=2000).text
    assert list(states(lab)) == [2]
    assert {path.parent for path in lab.folder.glob("state/*/*.shard*")} == {states(lab)[2]}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"width": 7}, "`model.0.weight` was float32 [5, 6] and is now float32 [7, 6]"),
        ({"optimizer": "sgd"}, "`optimizer` was AdamW"),
        ({"loader": "longer"}, "`loader` was 8 batches from 16 samples and is now 16 batches"),
        ({"average": "object"}, "`average` was absent"),
    ],
)
def test_a_state_for_another_job_is_refused_and_kept(lab, options, reason):
    strike(lab, 5, "forward")
    assert reason in failure(lab, **options)
    assert finish(lab)[0] == 5


def test_a_state_for_more_ranks_is_refused(lab):
    strike(lab, 5, "forward", world=2, wrap="ddp")
    assert "it is for 2 ranks, and the job has 1" in failure(lab)


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_a_damaged_shard_is_refused_by_name_and_the_state_before_it_is_next(lab, damage):
    strike(lab, 2, "forward")
    strike(lab, 5, "forward")
    shard = min(states(lab)[5].glob("*.shard"))
    data = shard.read_bytes()
    shard.unlink()
    if damage != "missing":
        shard.write_bytes(bytes([data[0] ^ 1]) + data[1:] if damage == "flipped" else data[:-1])
    assert str(shard) in failure(lab)
    assert finish(lab)[0] == 2
    assert "step 5 is passed over" in lab.said(lab.pids[-1])


@pytest.mark.parametrize(("own_at", "first"), [(2, 5), (8, 8)])
def test_the_newer_of_the_jobs_checkpoint_and_ours_wins(lab, bare, own_at, first):
    strike(lab, 5, "forward")
    finish(bare, own_at=own_at)
    (bare.folder / "own.pt").rename(lab.folder / "own.pt")
    assert finish(lab, own_first=True)[0] == first


def test_a_stream_that_cannot_be_read_again_is_said(lab):
    strike(lab, 6, "forward", loader="unseeded")
    finish(lab, loader="unseeded")
    assert "gave other data when it was read again" in str(lab.all_notes(lab.pids[-1])["resumes"])


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"world": 2, "wrap": "ddp"}, "--resume saves model, optimizer, loader, scheduler, scaler and the random gen"),
        ({"world": 2, "wrap": "fsdp"}, "cannot save a killed rank's state, which has no replica. There are no"),
        ({"world": 2, "wrap": "fsdp", "snapshot_every": ""}, "limit the work that a lost node costs to about 60 s"),
        ({"snapshot_every": "", "free_memory": 1000}, "There are no snapshots, as they need 0 MB on this node"),
    ],
)
def test_without_a_fault_nothing_changes_and_one_line_says_what_is_saved(lab, bare, options, line):
    assert finish(lab, **options) == finish(bare, **{key: options[key] for key in options.keys() - {"free_memory"}})
    assert line in lab.said(lab.pids[0])
