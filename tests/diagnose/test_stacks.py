"""Recordings of jobs on other stacks, and those with one fact changed so that the job could still wake."""

import pytest
from msgspec.structs import replace

from hangdog import libraries
from hangdog.diagnose import diagnose
from hangdog.diagnose.job import JobIndex
from hangdog.model.base import Frame
from hangdog.model.threads import Results, Syscall, Thread
from tests.support.cases import recorded

RAY = "/venv/lib/python3.11/site-packages/ray"


def each_process(evidence, change, chosen=lambda _: True):
    for process in (each for snapshot in evidence.snapshots for each in snapshot.processes if chosen(each)):
        change(process)
    return evidence


def is_actor(kind):
    return lambda process: process.runner and process.runner.kind == kind


def is_proved(evidence):
    evidence.overdue = True
    report = diagnose(evidence)
    return report.verdict == "hung" or report.likely_hung


def change_results(**fields):
    def change(process):
        process.main.subjects = (replace(process.main.subject(Results), **fields),)

    return change


def add_a_sleeper(process):
    stack = (Frame("/job/train.py", 1, "watch"),)
    process.threads += (Thread(999_999, "watch", 7, "S", 1, syscall=Syscall("sleep", True), stack=stack),)


def run_calls_on_a_side_thread(process):
    process.runner.tasks = tuple(replace(task, thread=7) for task in process.runner.tasks)


def test_a_cycle_of_actors_is_told_in_the_users_names():
    report = diagnose(recorded("ray-rl-actor-cycle"))
    assert report.likely_hung
    assert [(link.waiter, link.via) for link in report.findings[0].chain] == [
        ("the driver", "Learner.sync"),
        ("actor Learner", "Rollout.refresh"),
        ("actor Rollout", "Learner.weights"),
    ]


@pytest.mark.parametrize(
    ("change", "chosen"),
    [
        (change_results(timed=True), is_actor("Rollout")),
        (change_results(timed=True), lambda process: process.runner.driver),
        (change_results(owed=()), is_actor("Rollout")),
        (change_results(complete=False), is_actor("Learner")),
        (add_a_sleeper, is_actor("Rollout")),
        (add_a_sleeper, lambda process: process.runner.driver),
        (run_calls_on_a_side_thread, is_actor("Learner")),
        (lambda process: setattr(process.runner, "tasks", ()), is_actor("Learner")),
        (lambda process: setattr(process.runner, "internal", True), is_actor("Learner")),
        (lambda process: setattr(process, "runner", None), is_actor("Rollout")),
    ],
)
def test_a_cycle_of_actors_that_could_still_wake_is_not_proved(change, chosen):
    assert not is_proved(each_process(recorded("ray-rl-actor-cycle"), change, chosen))


def test_an_actor_that_cannot_be_placed_is_told_with_the_resource_and_its_holders():
    finding = diagnose(recorded("ray-actor-unschedulable")).findings[0]
    assert finding.summary == "Actor Worker cannot be placed: it needs 1 CPU, and the best node has 2, with 0 free."
    assert "held by 2 Worker actors" in finding.evidence[1]


def test_an_actor_that_lives_unseen_is_said_first_and_not_called_unplaced():
    def place(process):
        results = process.main.subject(Results)
        change_results(owed=tuple(replace(each, placed=True) for each in results.owed))(process)

    report = diagnose(each_process(recorded("ray-actor-unschedulable"), place, lambda each: each.runner.driver))
    assert report.findings[0].cause == "unknown"
    assert report.blind.startswith("The actor that is to run Worker.ready is not seen")


@pytest.mark.parametrize(
    ("command", "is_daemon"),
    [
        (f"{RAY}/core/src/ray/raylet/raylet --store_socket_name=x ", True),
        (f"/venv/bin/python -u {RAY}/autoscaler/_private/monitor.py --logs-dir=x ", True),
        (f"/venv/bin/python {RAY}/dashboard/dashboard.py --host=127.0.0.1 ", True),
        ("ray::DashboardAgent   ", True),
        (f"/venv/bin/python -u {RAY}/_private/workers/default_worker.py --raylet-name=/tmp/raylet ", False),
        ("ray::Dashboard.draw   ", False),
        ("python train.py --log /tmp/raylet ", False),
    ],
)
def test_only_rays_daemons_are_left_out(command, is_daemon):
    assert libraries.is_daemon(command) == is_daemon


def change_call(begun=None, **fields):
    def change(process):
        (call,) = process.exchanges.calls
        process.exchanges.calls = (replace(call, **fields),)
        process.exchanges.begun = {call.group: begun or call.seq}

    return change


@pytest.mark.parametrize(
    "change",
    [
        change_call(name="Allreduce"),
        change_call(begun=43, seq=43),
        change_call(begun=41, name="Send", seq=0, peer=1),
        lambda process: setattr(process, "exchanges", None),
        add_a_sleeper,
    ],
    ids=["the same call", "gone on", "a send", "not seen", "a side thread"],
)
def test_ranks_in_mpi_that_could_still_get_on_are_not_proved(change):
    evidence = recorded("mpi-gather-on-rank0")
    assert is_proved(evidence)
    assert not is_proved(each_process(evidence, change, lambda process: process.rank == 0))


def test_jaxs_calls_are_named_as_the_user_wrote_them():
    assert [each.doing for each in diagnose(recorded("jax-multi-allgather-rank0")).positions] == [
        "process_allgather",
        "wait_at_barrier",
    ]


def test_the_thread_that_trains_is_the_root_only_while_the_first_has_nothing_else_to_do():
    evidence = recorded("train-loop-in-thread")
    assert {root.thread.name for root in JobIndex(evidence).roots} == {"TrainingThread"}

    def compute(process):
        process.main.state, process.main.syscall, process.main.subjects = "R", None, ()

    assert all(root.is_first for root in JobIndex(each_process(evidence, compute, lambda p: p.joined)).roots)
