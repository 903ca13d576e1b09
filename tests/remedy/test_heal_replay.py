"""A stream, or torchdata's loader, is healed by reading its pass again, and only if it comes out the same."""

import pytest

from tests.remedy.test_heal import FAULTY, heal_once_stuck
from tests.support.jobs import wait_for

KINDS = ["stream", "stateful", "stateful stream"]


def assert_exact(healed, clean):
    assert (healed["batches"], healed["next"]) == (clean["batches"], clean["next"])
    assert ["batches again, which were the same" in each for each in healed["notes"]] == [True]


@pytest.mark.parametrize("fault", ["killed", "torn"])
@pytest.mark.parametrize("kind", KINDS)
def test_after_a_death_the_batches_and_their_noise_are_those_of_a_clean_run(lab, bare, kind, fault):
    assert_exact(lab.run("replaying.read", kind=kind, plan=[(33, fault)]), bare.run("replaying.read", kind=kind))


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_deadlocked_worker_is_replaced(lab, bare, kind):
    pid = lab.start("replaying.read", kind=kind, plan=[(FAULTY, "deadlocked")])
    assert heal_once_stuck(lab).done
    assert_exact(lab.result(pid), bare.run("replaying.read", kind=kind))


def test_a_worker_that_may_wake_is_left_alone(lab):
    lab.start("replaying.read", kind="stream", plan=[(FAULTY, "slow")])
    assert "at work or may wake" in heal_once_stuck(lab).text


def test_a_loader_that_tells_its_state_is_read_only_from_a_recent_one(lab, bare):
    healed = lab.run("replaying.read", kind="stateful stream", size=600, plan=[(561, "killed")])
    assert_exact(healed, bare.run("replaying.read", kind="stateful stream", size=600))
    assert int(healed["notes"][0].partition("and read ")[2].split()[0]) < 128


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": "fresh", "plan": [(33, "killed")]}, "came out otherwise"),
        ({"kind": "stream", "plan": [(0, "killed")]}, "nothing could show"),
        ({"kind": "stream", "plan": [(33, "killed")], "in_order": False}, "no fixed order"),
        ({"kind": "stream", "plan": [(33, "killed")], "times": 100}, "is not healed"),
    ],
)
def test_what_cannot_be_read_again_exactly_raises_with_the_reason(lab, options, reason):
    pid = lab.start("replaying.read", **options)
    error = wait_for(lambda: lab.ended(pid))["error"]
    assert "exited unexpectedly" in error and reason in error
