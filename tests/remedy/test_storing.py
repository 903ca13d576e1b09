"""A large state is written once, by all who hold it, and what cannot be saved whole is refused or told."""

import json
import os
import shutil
import uuid
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import hangdog
from hangdog.remedy.state.store import exports
from hangdog.supervise.recover import save_round
from tests.support.jobs import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def start(lab, world=1, **options):
    attempt = uuid.uuid4().hex
    for marker in lab.folder.glob("stuck-*"):
        marker.unlink()
    return [lab.start("storing.train", attempt=attempt, rank=rank, world=world, **options) for rank in range(world)]


def finish(lab, **options):
    return [lab.result(pid) for pid in start(lab, **options)]


def strike(lab, step=3, world=1, has_time=True, **options):
    pids = start(lab, world, stuck=step, **options)
    lab.await_file(f"stuck-{world - 1}")
    if options.get("fault", {}).get("kill"):
        wait_for(lambda: not os.path.exists(f"/proc/{pids[-1]}"))
    return lab.save(is_moving=world > 1, has_time=has_time)


def failure(lab, **options):
    (pid,) = start(lab, **options)
    error = wait_for(lambda: lab.ended(pid))["error"]
    lab.pids.remove(pid)
    return error


def assert_goes_on_exactly(lab, bare, first=3, changed=(), **options):
    resumed, clean = finish(lab, **options, **dict(changed)), finish(bare, **options)
    assert resumed == [{**each, "first": first} for each in clean]


def writes(lab):
    """The rank and the file of each shard that was begun."""
    return [line.split() for line in (lab.folder / "writes.log").read_text().splitlines()]


def read(lab, key):
    tensors = {key: torch.zeros(64, 64)}
    dcp.load(tensors, storage_reader=hangdog.storage_reader(lab.folder))
    return tensors[key]


@pytest.mark.parametrize("optimizer", ["adam", "own state dict"])
def test_replicas_share_the_writing_and_write_nothing_twice(lab, bare, optimizer):
    assert strike(lab, world=2, optimizer=optimizer, disk={"write_s": 0.1}).done
    ranks, files = zip(*writes(lab), strict=True)
    assert set(ranks) == {"0", "1"}
    assert sum(path.stat().st_size for path in lab.folder.glob("state/*/*.shard")) < 13.5 * 64 * 64 * 4
    assert len(files) == len(set(files))
    assert_goes_on_exactly(lab, bare, world=2, optimizer=optimizer)


def test_tensors_that_differ_only_where_no_sample_looks_are_each_saved(lab, bare):
    assert strike(lab, world=2, unequal_at=63).done
    assert_goes_on_exactly(lab, bare, world=2, unequal_at=63)


@pytest.mark.slow
def test_one_replica_takes_over_from_a_writer_that_dies(lab, bare):
    assert strike(lab, world=4, disk={"dies": True, "write_s": 0.5}).done
    assert sorted(Counter(file for _, file in writes(lab)).values())[-2:] == [1, 2]
    assert_goes_on_exactly(lab, bare, world=4)


@pytest.mark.slow
def test_a_long_fsync_is_not_taken_for_a_dead_writer(lab, monkeypatch):
    monkeypatch.setattr(save_round, "PATIENCE_S", 3)
    assert strike(lab, world=3, part_bytes=1 << 30, has_time=False, disk={"fsync_s": 6}).done
    assert set(Counter(file for _, file in writes(lab)).values()) == {1}


def test_frozen_weights_that_were_left_out_are_proved_and_never_assumed(lab, bare):
    assert strike(lab, has_time=False).done
    assert not list(lab.folder.glob("state/*/ranks-frozen-*"))
    assert "the frozen `model.0.weight` has other values now" in failure(lab, base_seed=1)
    with pytest.raises(dcp.CheckpointException, match=r"model\.0\.weight"):
        read(lab, "model.0.weight")
    assert_goes_on_exactly(lab, bare)


def test_frozen_weights_follow_when_there_is_time_and_are_written_only_once(lab, bare):
    assert strike(lab, 2).done and strike(lab, 3).done
    assert [file.startswith("ranks-frozen") for _, file in writes(lab)].count(True) == 1
    torch.manual_seed(0)
    assert torch.equal(torch.nn.Linear(64, 64).weight, read(lab, "model.0.weight"))
    assert_goes_on_exactly(lab, bare, changed={"base_seed": 1})


@pytest.mark.parametrize(("has_time", "base_seed"), [(False, 0), (True, 1)])
def test_sharded_frozen_weights_are_proved_or_loaded(lab, bare, has_time, base_seed):
    assert strike(lab, world=2, shards=True, has_time=has_time).done
    assert len(list(lab.folder.glob("state/*/ranks-frozen-*"))) == (2 if has_time else 0)
    assert_goes_on_exactly(lab, bare, world=2, shards=True, changed={"base_seed": base_seed})


def test_frozen_weights_that_had_to_be_loaded_are_not_left_out(lab, bare):
    assert strike(lab, 2).done and strike(lab, 3, base_seed=1, has_time=False).done
    assert_goes_on_exactly(lab, bare, changed={"base_seed": 2})


@pytest.mark.parametrize(
    ("fault", "optimizer", "key"),
    [
        ({"poison": "weight"}, "adam", "model.2.weight"),
        ({"poison": "weight", "value": "inf"}, "adam", "model.2.weight"),
        ({"poison": "exp_avg"}, "adam", "optimizer.state.2.weight.exp_avg"),
        ({"poison": "exp_avg"}, "own state dict", "optimizer#"),
        ({"poison": "momentum"}, "wrapper", "optimizer.state.2.weight.momentum"),
    ],
    ids=str,
)
def test_one_nan_in_what_is_trained_is_refused(lab, fault, optimizer, key):
    assert f"not finite, so training has diverged: see `{key}" in strike(lab, fault=fault, optimizer=optimizer).text
    assert not list(lab.folder.glob("state/*/*.shard*"))


@pytest.mark.parametrize(("poison", "optimizer"), [("weight", "adam"), ("exp_avg", "adam"), ("momentum", "wrapper")])
def test_one_nan_is_refused_in_objects_that_were_found_in_memory(lab, poison, optimizer):
    assert "not finite" in strike(lab, fault={"poison": poison}, optimizer=optimizer, hands_over=False).text
    assert not (lab.folder / "rescued.pt").exists()


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ({"poison": "buffer"}, ["`model.mask`."]),
        ({"poison": "average"}, ["`average.weight`."]),
        ({"poison": "weight", "value": "-inf"}, []),
    ],
    ids=str,
)
def test_other_nans_are_saved_and_told_and_a_mask_is_neither_refused_nor_told(lab, fault, told):
    action = strike(lab, fault=fault)
    assert (action.done, action.text.split("With NaN: ")[1:]) == (True, told)


def test_a_snapshot_with_nan_does_not_replace_the_last_finite_one(lab):
    action = strike(lab, 5, diverges_at=2, snapshot_every=1, fault={"kill": True})
    assert "Saved step 2" in action.text and "last snapshot" in action.text


def test_all_but_a_killed_ranks_own_average_is_saved_and_that_is_told(lab, bare):
    options = {"world": 2, "unequal_at": 0}
    action = strike(lab, 3, fault={"kill": True}, **options)
    assert action.done and "Not saved, since no other rank has the same: rank 1's `average`" in action.text
    (manifest,) = lab.folder.glob("state/*/manifest.json")
    assert json.loads(manifest.read_text())["missing"] == ["rank 1's `average`"]
    resumed, clean = finish(lab, allow_inexact="1", **options), finish(bare, **options)
    assert (resumed[0], resumed[1]["averaged"]) == ({**clean[0], "first": 3}, 3)
    lab.probes.refresh()
    notes = next(page.notes for page in (*lab.probes.departed, *lab.probes.pages.values()) if page.pid == lab.pids[-1])
    assert "rank 1's `average` was lost with that rank" in notes["resumes"][-1]["differences"]


def test_a_replica_that_had_drifted_stands_in_only_with_a_word(lab):
    action = strike(lab, 5, world=2, drifts=True, fault={"kill": True})
    assert action.done and "rank 1's own version of the weights or optimizer state" in action.text
    assert [each["first"] for each in finish(lab, world=2, drifts=True, allow_inexact="1")] == [5, 5]


def test_a_whole_snapshot_is_preferred_to_a_part_of_a_later_state(lab, bare):
    options = {"world": 2, "unequal_at": 0}
    assert "last snapshot" in strike(lab, 3, fault={"kill": True}, snapshot_every=2, **options).text
    assert_goes_on_exactly(lab, bare, first=2, **options)


def test_the_rescued_file_has_the_frozen_weights_too(lab):
    assert strike(lab, world=2, hands_over=False, has_time=False).done
    torch.manual_seed(0)
    assert torch.equal(torch.nn.Linear(64, 64).weight, torch.load(lab.folder / "rescued.pt")["model"]["0.weight"])


def test_a_stored_state_of_format_3_is_resumed(lab, bare):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "3" / "state", lab.folder / "state")
    options = {"world": 2, "base": "wrapper", "optimizer": "wrapper"}
    # Another CPU may draw other bits for the data, and round otherwise.
    resumed, clean = finish(lab, base_seed=1, allow_inexact="1", **options)[1], finish(bare, **options)[1]
    assert (resumed["first"], resumed["averaged"]) == (3, 6)
    assert resumed["output"] == pytest.approx(clean["output"], abs=1e-5)


def needing(package, **options):
    missing = pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")
    return pytest.param(options, marks=[missing, pytest.mark.slow])


@pytest.mark.parametrize(
    "options",
    [
        {"base": "wrapper", "optimizer": "wrapper"},
        needing("torchao", base="torchao nf4", optimizer="torchao AdamW8bit"),
        needing("torchao", optimizer="torchao AdamW4bit", float8=True),
        needing("torchao", optimizer="torchao AdamWFp8"),
        needing("torchao", optimizer="torchao AdamW8bit", world=2, shards=True),
        needing("bitsandbytes", base="bitsandbytes nf4", optimizer="bitsandbytes"),
    ],
    ids=str,
)
def test_quantised_weights_and_optimizer_state_go_on_exactly(lab, bare, options):
    action = strike(lab, **options)
    assert action.done and "NaN" not in action.text, action.text
    assert_goes_on_exactly(lab, bare, changed={"base_seed": 1}, **options)


@pytest.mark.parametrize(
    "options",
    [
        needing("torchao", base="torchao nf4", optimizer="torchao AdamW8bit"),
        needing("bitsandbytes", base="bitsandbytes nf4", optimizer="bitsandbytes"),
    ],
    ids=str,
)
def test_quantised_objects_that_were_found_in_memory_are_rescued(lab, options):
    action = strike(lab, hands_over=False, **options)
    assert action.done and exports.step_of(lab.folder / "rescued.pt") == 3, action.text


@pytest.mark.parametrize("options", [needing("bitsandbytes", base="bitsandbytes int8")], ids=str)
def test_8_bit_codes_are_never_loaded_under_other_scales(lab, bare, options):
    assert strike(lab, **options).done
    assert "the 8-bit `model.0.weight` has other values now" in failure(lab, base_seed=1, **options)
    assert_goes_on_exactly(lab, bare, **options)


def test_a_wrapper_that_could_not_be_built_again_is_refused_at_the_first_step(lab):
    assert "holds a Decimal" in strike(lab, 1, optimizer="wrapper with an object").text
    assert "--resume cannot save this job: its state holds a Decimal" in lab.said(lab.pids[0])
