"""What healing must not do: kill a worker that will wake, repeat or cut a sample, or claim what it did not do."""

import os

import psutil
import pytest

from hangdog.supervise.recover import healing
from tests.remedy.test_heal import FAULTY, heal_once_stuck, heal_when_still
from tests.support.jobs import wait_for


def workers(pid):
    return {child.pid for child in psutil.Process(pid).children()}


def error(lab, pid):
    return wait_for(lambda: lab.ended(pid))["error"]


@pytest.mark.parametrize("wait", ["slow", "slow_program", "slow_thread", "computing", "timed", "reading"])
def test_a_worker_that_will_wake_is_left_alone(lab, bare, wait):
    os.mkfifo(lab.folder / "fifo")
    pid = lab.start("loading.read", plan=[(FAULTY, wait)])
    action = heal_once_stuck(lab)
    assert not action.done
    assert "at work or may wake" in action.text
    (lab.folder / "go").touch()
    if wait == "reading":
        (lab.folder / "fifo").write_text("")
    assert lab.result(pid) == bare.run("loading.read")


def test_a_slow_worker_meets_the_loaders_time_out_as_ever(lab):
    pid = lab.start("loading.read", plan=[(FAULTY, "slow")], timeout=2)
    assert error(lab, pid).endswith("RuntimeError: DataLoader timed out after 2 seconds\n")


def test_a_stopped_worker_is_left_alone_until_the_stall_limit(lab):
    pid = lab.start("loading.read", plan=[(FAULTY, "stopped")])
    lab.await_file(f"fault-{FAULTY}-0")
    wait_for(lambda: any(child.status() == psutil.STATUS_STOPPED for child in psutil.Process(pid).children()))
    evidence = lab.evidence()
    evidence.overdue = False
    assert not any(action.done for action in healing.heal(lab.probes, evidence))
    assert heal_when_still(lab).done


@pytest.mark.parametrize("fault", ["killed", "deadlocked"])
def test_a_sibling_finishes_its_sample_first(lab, fault):
    pid = lab.start("stateful.sibling_caches", fault=fault)
    lab.await_file("fault-16-0")
    if fault == "deadlocked":
        begun = heal_when_still(lab)
        assert begun.done
        assert "will be replaced once" in begun.text
    assert not heal_when_still(lab).done, "it would keep --give-up-after from firing"
    (lab.folder / "go").touch()
    assert lab.result(pid) == [2] * 48


def test_a_sibling_that_is_deadlocked_is_not_waited_for(lab):
    pid = lab.start("loading.read", plan=[(0, "deadlocked")], shape="unbatched", epochs=1)
    lab.await_file("fault-0-0")
    (_, second) = sorted(psutil.Process(pid).children(), key=psutil.Process.create_time)
    second.kill()
    assert lab.result(pid)["batches"] == list(range(48))


@pytest.mark.parametrize("fault", ["stopped", "deadlocked"])
def test_a_worker_that_is_half_way_through_a_file_is_not_killed(lab, fault):
    pid = lab.start("stateful.cache", plan=[(FAULTY, fault)])
    lab.await_file(f"fault-{FAULTY}-0")
    before, action = workers(pid), heal_when_still(lab)
    assert not action.done
    assert f"writing {lab.folder}/cache-{FAULTY}" in action.text
    assert workers(pid) == before


def test_a_file_that_a_dead_worker_left_half_written_is_not_taken_for_a_sample(lab):
    pid = lab.start("stateful.cache", plan=[(FAULTY, "killed")])
    assert f"left {lab.folder}/cache-{FAULTY} half written" in error(lab, pid)


@pytest.mark.parametrize("kind", ["CachingAtomically", "CachingFirst"])
def test_a_cache_that_is_whole_does_not_stand_in_the_way(lab, kind):
    healed = lab.run("stateful.cache", plan=[(FAULTY, "killed")], kind=kind)
    assert healed["lines"] == [2] * 48
    assert [note["done"] for note in healed["notes"]] == [True]


@pytest.mark.parametrize("index", [4, 40])  # in a worker's second fetch, and in a late one
@pytest.mark.parametrize(
    "kind", ["iterator", "counter", "class_counter", "global_counter", "buffer", "file_position", "late_generator"]
)
def test_a_dataset_with_state_in_its_workers_is_refused(lab, kind, index):
    raised = error(lab, lab.start("stateful.read", kind=kind, plan=[(index, "killed")]))
    assert "DataLoader worker (pid(s)" in raised
    assert "keeps state in its workers" in raised


def test_a_hang_that_is_refused_for_its_state_leaves_the_job_as_it_was(lab):
    pid = lab.start("stateful.read", kind="iterator", plan=[(FAULTY, "deadlocked")])
    lab.await_file(f"fault-{FAULTY}-0")
    before = workers(pid)
    for action in (heal_when_still(lab), heal_when_still(lab)):
        assert not action.done
        assert "keeps state in its workers" in action.text
    assert workers(pid) == before
    assert not lab.ended(pid)


@pytest.mark.parametrize("kind", ["cached", "seeking"])
def test_state_that_does_not_decide_the_samples_is_healed(lab, kind):
    rows = lab.run("stateful.read", kind=kind, plan=[(FAULTY, "killed")])
    assert (lab.folder / f"fault-{FAULTY}-0").exists()
    assert [row[0] for row in rows] == list(range(48))


def test_a_dataset_that_keeps_nothing_need_not_be_repeatable(lab):
    assert lab.run("stateful.entropy") == [list(range(48)), 1]


@pytest.mark.parametrize("kind", ["own_generators", "own_generators_and_cache"])
def test_generators_that_the_dataset_owns_do_not_repeat(lab, kind):
    rows = lab.run("stateful.read", kind=kind, plan=[(FAULTY, "killed"), (30, "killed")])
    assert [row[0] for row in rows] == list(range(48))
    assert [len(set(column)) for column in zip(*rows, strict=True)] == [48] * 8


def test_no_healing_is_claimed_for_a_loader_that_has_moved_on(lab):
    pid = lab.start("loading.read", plan=[(FAULTY, "slow"), (40, "reading")], shape="unbatched")
    os.mkfifo(lab.folder / "fifo")
    heal_once_stuck(lab)
    earlier = lab.evidence()
    (lab.folder / "go").touch()
    lab.await_file("fault-40-0")
    assert healing.heal(lab.probes, earlier) == []
    assert not lab.notes(pid)


def test_workers_leave_nothing_in_the_probes_folder(lab):
    before = {*lab.probes.folder.glob("*.status"), *lab.probes.folder.glob("*.fetch*")}
    lab.run("stateful.read", kind="cached", plan=[(FAULTY, "killed")])
    assert {*lab.probes.folder.glob("*.status"), *lab.probes.folder.glob("*.fetch*")} == before
