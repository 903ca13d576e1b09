"""Under the Trainer, Lightning and Fabric, a resumed job produces the weights, logs and checkpoints of a clean run.

`make test-oldest` runs this file with the oldest releases that are supported.
"""

import functools
import shutil
import uuid
from importlib.metadata import version

import psutil
import pytest

from tests.remedy.lab import Lab, host
from tests.support.jobs import wait_for

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def hosted():
    with host(
        ["rescue", "resume"], imports=["lightning", "transformers.trainer", "torch.utils.tensorboard"]
    ) as running:
        yield running


@pytest.fixture(scope="module")
def clean(hosted, tmp_path_factory):
    @functools.cache
    def produced(framework, **options):
        lab = Lab(hosted, tmp_path_factory.mktemp("clean"))
        return [each["produced"] for each in finish(lab, framework, is_followed=False, **options)]

    return produced


def start(lab, framework, stuck=None, world=1, **options):
    """The last rank is the one that is struck."""
    options.update(framework=framework, attempt=uuid.uuid4().hex, world=world)
    places = [None] * (world - 1) + [stuck]
    return [lab.start("habits.train", rank=rank, stuck=place, **options) for rank, place in enumerate(places)]


def finish(lab, framework, **options):
    def has_ended():
        lab.probes.refresh()
        for page in lab.probes.pages.values():
            assert not (page.pid in pids and (page.notes.get("halted") or page.notes.get("held"))), page.notes
        return all(map(lab.ended, pids)) or any("error" in (lab.ended(pid) or {}) for pid in pids)

    pids = start(lab, framework, **options)
    wait_for(has_ended)
    results = list(map(lab.result, sorted(pids, key=lambda pid: not lab.ended(pid))))
    assert not any(each["failures"] for each in results)
    return results


def strike(lab, framework, step, place, fault=None, world=1, **options):
    pids = start(lab, framework, [step, place], world, fault=fault, **options)
    lab.await_file(f"stuck-{world - 1}")
    if fault == "kill":
        wait_for(lambda: not psutil.pid_exists(pids[-1]))
    action = lab.save(is_moving=world > 1)
    for marker in lab.folder.glob("stuck-*"):
        marker.unlink()
    return action


def save(*args, **options):
    action = strike(*args, **options)
    assert action.done, action.text


def assert_exact(lab, clean, framework, step, **options):
    results = finish(lab, framework, **options)
    for result, expected in zip(results, clean(framework, **options), strict=True):
        assert result["resumes"] == [[step]]
        for key in expected:
            assert result["produced"][key] == expected[key], key


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
@pytest.mark.parametrize(
    ("step", "place"),
    [
        (8, "validation"),
        (5, "accumulation"),
        pytest.param(1, "forward", marks=slow),
        pytest.param(4, "forward", marks=slow),
        pytest.param(7, "forward", marks=slow),
        pytest.param(6, "updated", marks=slow),
        pytest.param(12, "validation", marks=slow),
    ],
)
def test_a_job_goes_on_exactly_and_logs_each_line_once(lab, clean, framework, step, place):
    save(lab, framework, step, place)
    assert_exact(lab, clean, framework, step)


@pytest.mark.parametrize(("framework", "options"), [("trainer", {"save_steps": 2}), ("lightning", {})])
@pytest.mark.parametrize(("step", "trainers"), [(7, 6), pytest.param(4, 4, marks=slow)])
def test_a_killed_job_goes_on_exactly_from_its_own_checkpoint(lab, clean, framework, options, step, trainers):
    assert not strike(lab, framework, step, "forward", "kill", **options).done
    assert_exact(lab, clean, framework, trainers if framework == "trainer" else 4, **options)


@pytest.mark.parametrize(
    ("step", "place", "options"),
    [(10, "logged", {}), pytest.param(12, "forward", {"fault": "kill", "snapshot_every": 5}, marks=slow)],
)
def test_fabrics_objects_are_taken_as_they_come(lab, clean, step, place, options):
    save(lab, "fabric", step, place, **options)
    assert_exact(lab, clean, "fabric", 10)


@slow
@pytest.mark.parametrize(
    ("framework", "step", "place", "options"),
    [
        ("trainer", 6, "forward", {"masks": True}),
        ("trainer", 6, "saved", {"save_steps": 2}),
        ("trainer", 6, "accumulation", {"is_stream": True}),
        ("trainer", 6, "validation", {"is_stream": True}),
        ("trainer", 5, "accumulation", {"world": 2}),
        ("trainer", 6, "validation", {"world": 2}),
        ("lightning", 8, "saved", {}),
        ("lightning", 8, "saved", {"logger": "tensorboard"}),
        ("lightning", 6, "forward", {"averages": True}),
        ("lightning", 6, "updated", {"averages": True}),
        ("lightning", 6, "forward", {"unfreezes": True}),
        ("lightning", 10, "forward", {"unfreezes": True}),
        ("lightning", 5, "accumulation", {"world": 2}),
        ("lightning", 8, "validation", {"world": 2}),
    ],
    ids=str,
)
def test_each_habit_goes_on_exactly(lab, clean, framework, step, place, options):
    if "averages" in options and version("lightning") < "2.6":
        pytest.skip("WeightAveraging came with Lightning 2.6")
    save(lab, framework, step, place, **options)
    assert_exact(lab, clean, framework, step, **options)


@slow
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_strikes_in_a_row_lose_nothing(lab, clean, framework):
    for step, place in [(2, "forward"), (4, "validation"), (6, "accumulation"), (7, "forward")]:
        save(lab, framework, step, place)
    assert_exact(lab, clean, framework, 7)


@slow
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
@pytest.mark.parametrize(("options", "step"), [({"snapshot_every": 5}, 5), ({"world": 2}, 7)], ids=str)
def test_a_killed_rank_loses_no_line_and_repeats_none(lab, clean, framework, options, step):
    save(lab, framework, 7, "accumulation" if "world" not in options else "forward", "kill", **options)
    assert_exact(lab, clean, framework, step, **options)


@slow
def test_an_epoch_that_the_trainer_entered_from_its_own_checkpoint_can_be_saved(lab, tmp_path_factory):
    finish(lab, "trainer", save_steps=1, is_followed=False)
    (lab.folder / "out/checkpoint-5").rename(lab.folder / "begin")
    other = Lab((lab.probes, lab._host), shutil.copytree(lab.folder, tmp_path_factory.mktemp("clean") / "job"))
    expected = finish(other, "trainer", begins_at="begin", is_followed=False)
    save(lab, "trainer", 7, "forward", begins_at="begin")
    (result,) = finish(lab, "trainer", begins_at="begin")
    assert (result["produced"], result["resumes"]) == (expected[0]["produced"], [[7]])


@slow
def test_a_line_that_cannot_be_taken_back_is_told(lab):
    save(lab, "trainer", 6, "validation", logs_time=True)
    assert "cannot be taken back" in finish(lab, "trainer", logs_time=True)[0]["resumes"][0][1]


@slow
@pytest.mark.parametrize(("framework", "options"), [("trainer", {"save_steps": 4}), ("lightning", {})])
def test_a_checkpoint_without_the_generators_is_told(lab, framework, options):
    assert not strike(lab, framework, 4, "saved", "kill", **options).done
    (step, difference), *_ = finish(lab, framework, **options)[0]["resumes"]
    assert step == 4
    assert "its own checkpoint" in difference


@pytest.mark.parametrize(("framework", "release"), [("trainer", "4.56.2"), ("lightning", "2.1.4")])
def test_an_older_release_is_told_at_the_start(lab, framework, release):
    (pid,) = start(lab, framework, [0, "forward"], release=release)
    lab.await_file("stuck-0")
    assert "--resume cannot follow this training: it needs" in lab.said(pid)
    assert f"or later, and this is {release}" in lab.said(pid)
