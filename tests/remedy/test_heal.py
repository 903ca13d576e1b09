import os
import signal
from time import sleep

import psutil
import pytest

from hangdog.supervise.recover import healing
from tests.remedy.checks import assert_as_if_undisturbed
from tests.support.jobs import wait_for

DEATHS = ["killed", "crashed", "exited", "orphaned_lock", "orphaned_event", "torn"]
HANGS = ["stopped", "deadlocked", "piped", "lost", "torn_and_stopped"]
FAULTY = 17


def assert_fresh_noise(healed):
    assert len(set(healed["noise"])) == len(healed["noise"])


def heal_once_stuck(lab, time=0):
    """As the supervisor does: only when the loop has stopped moving."""
    lab.await_file(f"fault-{FAULTY}-{time}")
    return heal_when_still(lab)


def heal_when_still(lab):
    def served():
        lab.probes.refresh()
        return lab.probes.pages[lab.pids[0]].progress

    def still():
        before = served()
        sleep(0.7)
        return before == served()

    wait_for(still)
    (action,) = lab.heal()
    return action


@pytest.mark.parametrize("options", [{}, {"persistent_workers": True, "shape": "ragged"}, {"pin": "pretend"}], ids=str)
def test_without_a_fault_nothing_changes(lab, bare, options):
    assert lab.run("loading.read", **options) == bare.run("loading.read", **options)


@pytest.mark.parametrize("pin", [None, "pretend"])
@pytest.mark.parametrize("fault", DEATHS)
def test_a_death_is_healed_unasked(lab, bare, fault, pin):
    pid = lab.start("loading.read", plan=[(FAULTY, fault)], pin=pin)
    healed = lab.result(pid)
    assert_as_if_undisturbed(healed, bare.run("loading.read"))
    assert_fresh_noise(healed)
    assert len(healed["notes"]) == 1
    assert healed["notes"][0]["stack"][-1][0].endswith(("loading.py", "host.py"))
    assert "Traceback" not in lab.output(pid)


@pytest.mark.parametrize("pin", [None, pytest.param("pretend", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", HANGS)
def test_a_hang_is_healed_when_asked(lab, bare, fault, pin):
    pid = lab.start("loading.read", plan=[(FAULTY, fault)], pin=pin)
    assert heal_once_stuck(lab).done
    healed = lab.result(pid)
    assert_as_if_undisturbed(healed, bare.run("loading.read"))
    assert_fresh_noise(healed)
    with pytest.raises(ProcessLookupError):  # not even the program that a worker was waiting for is left
        wait_for(lambda: os.killpg(pid, 0))


@pytest.mark.parametrize(
    "options",
    [
        {"persistent_workers": True},
        {"shape": "ragged"},
        {"shape": "unbatched"},
        {"persistent_workers": True, "pin": "pretend", "prefetch_factor": 1},
        {"multiprocessing_context": "spawn", "epochs": 1, "check": False},
        pytest.param({"multiprocessing_context": "forkserver", "epochs": 1, "check": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_kind_of_loader_is_healed(lab, bare, options):
    healed = lab.run("loading.read", plan=[(FAULTY, "torn")], **options)
    assert_as_if_undisturbed(healed, bare.run("loading.read", **{**options, "multiprocessing_context": None}))
    assert_fresh_noise(healed)


def test_a_loader_that_is_read_by_a_side_thread_is_healed(lab, bare):
    assert_as_if_undisturbed(lab.run("loading.read_in_a_thread", plan=[(FAULTY, "torn")]), bare.run("loading.read"))


def test_out_of_order_delivery_loses_and_doubles_nothing(lab):
    healed = lab.run("loading.read", plan=[(FAULTY, "killed")], epochs=1, in_order=False)
    assert sorted(index for batch in healed["batches"] for index in batch) == list(range(48))
    assert healed["notes"]


def test_fixed_seeds_in_worker_init_fn_do_not_repeat_the_augmentation(lab):
    healed = lab.run(
        "loading.read", plan=[(9, "killed"), (FAULTY, "killed"), (30, "killed")], init="fixed_seeds", epochs=1
    )
    assert healed["notes"]
    assert_fresh_noise(healed)


def test_the_loaders_own_time_out_counts_as_a_stall(lab, bare):
    healed = lab.run("loading.read", plan=[(FAULTY, "deadlocked")], timeout=3)
    assert_as_if_undisturbed(healed, bare.run("loading.read"))
    assert "timed out after 3 seconds" in healed["notes"][0]["text"]


@pytest.mark.parametrize("scenario", ["killed_between_epochs", "healed_by_a_slow_parent"])
def test_persistent_workers_may_die_between_epochs_and_after_the_last(lab, scenario):
    assert lab.run(f"loading.{scenario}") == [[*range(48), *range(12), *range(48)], 0]


def test_a_feeder_blocked_on_a_dead_worker_is_not_leaked(lab):
    assert lab.run("loading.long_index_lists") == [sum(range(200_000)), {}]


def test_a_sample_that_fails_three_times_is_still_delivered(lab, bare):
    assert_as_if_undisturbed(lab.run("loading.read", plan=[(FAULTY, "killed")], times=3), bare.run("loading.read"))


@pytest.mark.parametrize("shape", ["plain", "subset", "unbatched", "ragged"])
def test_a_sample_that_always_kills_is_named(lab, shape):
    pid = lab.start("loading.read", plan=[(FAULTY, "killed")], times=99, shape=shape)
    assert f"the sample at index {FAULTY} breaks its worker every time" in wait_for(lambda: lab.ended(pid))["error"]
    assert len(list(lab.folder.glob("fault-*"))) <= 5


def test_a_sample_that_always_hangs_is_named_and_left_to_the_other_remedies(lab):
    pid = lab.start("loading.read", plan=[(FAULTY, "deadlocked")], times=99, shape="unpicklable")
    actions = [heal_once_stuck(lab, time) for time in range(4)]
    assert [action.done for action in actions] == [True, True, True, False]
    assert f"the sample at index {FAULTY} breaks" in actions[-1].text
    assert "the dataset cannot be sent" in lab.notes(pid)[1]["text"]
    assert not lab.ended(pid)


def test_workers_that_never_start_blame_no_sample(lab):
    pid = lab.start("loading.read", init="dies")
    assert "5 new workers in a row failed before fetching" in wait_for(lambda: lab.ended(pid))["error"]


@pytest.mark.slow
def test_when_fresh_forks_hang_too_the_workers_start_afresh(lab, bare):
    pid = lab.start("loading.read", held=True, check=False)
    wait_for(lambda: len(psutil.Process(pid).children()) == 2)
    assert heal_when_still(lab).done
    wait_for(lambda: lab.notes(pid))
    assert heal_when_still(lab).done
    healed = lab.result(pid)
    assert_as_if_undisturbed(healed, bare.run("loading.read"))
    assert healed["method"] == "forkserver"
    assert len(healed["notes"]) == 2, "the second epoch should not have needed healing"


def test_an_exception_from_the_jobs_signal_handler_is_not_swallowed(lab):
    pid = lab.start("loading.preempted")
    lab.await_file("ready")
    lab.await_file("fault-0-0")
    sleep(0.3)
    os.kill(pid, signal.SIGUSR1)
    assert "preempted" in wait_for(lambda: lab.ended(pid))["error"]


def test_a_hang_without_a_loader_asks_nobody(lab):
    lab.start("training.train", stuck="forward")
    lab.await_file("stuck-0")
    assert healing.heal(lab.probes, lab.evidence()) == []
