import pytest

from hangdog.model.report import SCHEMA, Finding, Location, Report
from hangdog.supervise.recover.restarts import LONG_ATTEMPT_S, Restarts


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
    assert restarts.plan(failure(20), saved).kind == "restart"
    assert restarts.plan(second, saved).kind == decision


def test_failures_without_a_line_are_not_called_the_same():
    restarts = Restarts(9)
    assert [restarts.plan(failure(20, line=None), False).kind for _ in range(3)] == ["restart"] * 3


def delays(restarts, count, ran_s=1.0, saved=False):
    found = []
    for _ in range(count):
        assert restarts.plan(failure(restarts.attempt + 1), saved).kind == "restart"
        found.append(restarts.next_delay(ran_s))
    return found


def test_the_pause_grows_by_half_up_to_a_minute():
    found = delays(Restarts(99), 40)
    assert found[:3] == [0.5, 0.75, 1.125]
    assert found[-1] == max(found) == 60


@pytest.mark.parametrize("sound", [{"ran_s": LONG_ATTEMPT_S + 1}, {"saved": True}], ids=str)
def test_the_pause_begins_afresh_after_a_long_attempt_or_one_that_saved(sound):
    restarts = Restarts(99)
    delays(restarts, 10)
    assert delays(restarts, 1, **sound) + delays(restarts, 2) == [0.5, 0.75, 1.125]
