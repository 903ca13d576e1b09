import pytest

from hangdog.cluster.messages import End
from hangdog.model.report import SCHEMA, Finding, Location, Report
from hangdog.supervise.recover.restarts import FIRST_DELAY_S, LONG_ATTEMPT_S, Restarts


def failure(step, line=7):
    finding = Finding("rank-exception", "", locations=[Location("train.py", line)] if line else [])
    return Report(SCHEMA, "crashed", [finding], step=step)


@pytest.mark.parametrize(
    ("second", "saved", "decision"),
    [
        (failure(20), False, "give-up"),
        (failure(20), True, "give-up"),
        (failure(None), True, "give-up"),  # it resumed, and failed before another step
        (failure(15), False, "give-up"),
        (failure(15), True, "restart"),
        (failure(21), False, "restart"),
        (failure(20, line=8), False, "restart"),
    ],
)
def test_the_same_failure_at_the_same_line_and_step_stops_the_restarts(second, saved, decision):
    restarts = Restarts(9)
    assert restarts.plan(failure(20), saved=saved).kind == "restart"
    assert restarts.plan(second, saved=saved).kind == decision


def test_failures_without_a_line_are_not_called_the_same():
    restarts = Restarts(9)
    assert [restarts.plan(failure(20, line=None), saved=False).kind for _ in range(3)] == ["restart"] * 3


def decisions(restarts, steps, **facts):
    """Return what is decided after failures at these steps, each at another line."""
    return [restarts.plan(failure(step, line), saved=False, **facts).kind for line, step in enumerate(steps, 1)]


@pytest.mark.parametrize(
    ("steps", "facts", "restarted"),
    [
        (range(100, 1000, 100), {}, 9),
        ([100, 50, 100, 70, 200], {}, 3),
        ([100, 50, 60, 101, 10, 20, 30], {}, 6),
        ([None] * 5, {}, 3),
        ([500, 40, 30, 20, 10], {"is_kept": True}, 5),
    ],
)
def test_only_restarts_in_a_row_that_get_no_further_are_counted(steps, facts, restarted):
    assert [*decisions(Restarts(3), steps, **facts), "give-up"].index("give-up") == restarted


def test_no_progress_earns_a_restart_that_was_never_allowed():
    assert decisions(Restarts(0), [100], is_kept=True) == ["give-up"]


def test_a_node_that_takes_over_the_lead_has_the_same_counts_and_pause():
    leader, follower = Restarts(3), Restarts(3)
    decisions(leader, [100, 50, 60])
    follower.adopt_counts(leader.with_counts(End("crashed", "", restart=True)))
    assert follower.next_delay(1.0) == leader.next_delay(1.0) > FIRST_DELAY_S
    assert decisions(follower, [70]) == ["give-up"]


def delays(restarts, count, ran_s=1.0, step=None):
    found = []
    for _ in range(count):
        assert restarts.plan(failure(step, line=None), saved=False).kind == "restart"
        found.append(restarts.next_delay(ran_s))
    return found


def test_the_pause_grows_by_half_up_to_a_minute():
    found = delays(Restarts(99), 40)
    assert found[:3] == [0, 0.5, 0.75]
    assert found[-1] == max(found) == 60


@pytest.mark.parametrize("sound", [{"ran_s": LONG_ATTEMPT_S + 1}, {"step": 5}], ids=str)
def test_there_is_no_pause_after_a_long_attempt_or_one_that_got_further(sound):
    restarts = Restarts(99)
    delays(restarts, 10)
    assert delays(restarts, 1, **sound) == [0]
