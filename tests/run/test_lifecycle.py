"""Races and deadlines of the supervisor, in simulated time. The job goes quiet at second 5."""

import signal
from math import inf

import pytest

from hangdog.model.base import UsageError
from hangdog.supervise import attempt
from hangdog.supervise.options import Options
from hangdog.supervise.supervisor import Supervisor
from tests.support.simulation import World


@pytest.fixture
def world(tmp_path, monkeypatch):
    return World(tmp_path, monkeypatch)


@pytest.mark.parametrize("exit_s", [6.6, 9, 13, 15.4])
def test_a_crash_during_a_slow_look_drops_that_look_and_waits_for_it(world, exit_s):
    world.grade, world.slow["look"] = "hung", 10
    world.at(exit_s, world.job.exit, 3)
    assert world.run() == 3
    assert world.story() == [("crashed",)]
    assert [call.cancelled for call in world.called("look")] == [True, False]
    assert world.calls[-1].name == "close"


def test_a_look_that_outlives_its_attempt_says_nothing_of_the_next(world):
    world.grade, world.slow["look"] = "hung", 60
    world.at(8, world.job.exit, 3)
    world.at(100, world.job.exit, 0)
    assert world.run(on_hang="restart") == 0
    assert [each["HANGDOG_ATTEMPT"] for each in world.job.attempts] == ["0", "1"]
    assert [(call.attempt, call.cancelled) for call in world.called("look")] == [(0, True)]
    assert (world.story(), len(world.job.ends)) == ([("crashed", "restart")], 1)
    assert "could not be read in time" in str(world.stored("evidence.json"))


@pytest.mark.parametrize("stuck", ["poll", "look", "close"])
def test_a_call_that_never_returns_delays_the_exit_only_once(world, stuck):
    world.slow[stuck] = inf
    world.at(20, world.job.exit, 3)
    assert world.run() == 3
    assert world.clock.time <= 20 + 15


def test_a_save_that_outlasts_term_by_ten_minutes_is_called_off_and_the_incident_is_still_written(world):
    world.grade, world.slow["rescue"] = "hung", 612
    world.at(10, world.job.terminate)
    assert world.run(on_hang="restart", rescue=True) == 124
    assert world.story() == [("hung", "no rescue", "no restart")]
    assert world.called("rescue")[0].cancelled and len(world.job.attempts) == 1


def test_a_rescue_that_is_under_way_at_term_is_finished(world):
    world.grade, world.slow["rescue"] = "hung", 60
    world.at(10, world.job.terminate)
    assert world.run(rescue=True) == -signal.SIGTERM
    assert world.story() == [("hung", "rescue")]


@pytest.mark.parametrize(("look_s", "story"), [(1, [("stalled", "kill")]), (inf, [])])
def test_the_last_look_holds_back_term_for_ten_seconds_at_most(world, look_s, story):
    world.at(30, world.job.terminate)
    world.at(30, world.slow.update, {"look": look_s})
    assert world.run() == -signal.SIGTERM
    assert world.story() == story
    assert world.job.ends[0].gently and world.job.ends[0].time <= 40


def test_a_step_during_the_looks_takes_the_verdict_away(world):
    world.grade, world.slow["look"], world.moves_again = "hung", 5, 8
    world.at(20, world.job.exit, 0)
    assert (world.run(on_hang="kill"), world.story(), len(world.called("look"))) == (0, [], 1)


def test_a_job_that_moves_during_its_rescue_is_not_ended_and_a_later_restart_gets_that_state(world):
    world.slow["rescue"], world.moves_again = 10, 20
    world.at(40, world.job.exit, 3)
    world.at(50, world.job.exit, 0)
    assert world.run(on_hang="restart", rescue=True, give_up_after_s=10) == 0
    assert world.story() == [("stalled", "rescue"), ("crashed", "rescue", "restart")]
    assert ["HANGDOG_RESUME_FROM" in each for each in world.job.attempts] == [False, True]


def test_a_likely_hang_gets_its_remedies_and_its_end_only_at_the_stall_limit(world):
    world.grade = "likely"
    assert world.run(on_hang="kill", heal=True, rescue=True, stall_after_s=60) == 124
    assert world.story() == [("stalled",), ("stalled", "no heal", "rescue", "kill")]
    early, late = world.stored()
    assert early["quiet_s"] < 3 and 60 < late["quiet_s"] < 62
    assert late["likely_hung"] and world.job.ends[0].hung


@pytest.mark.parametrize(
    ("later", "status", "story"),
    [("hung", 124, [("stalled",), ("hung", "kill")]), (None, 0, [("stalled",)]), ("way-out", 0, [("stalled",)])],
)
def test_a_likely_hang_is_judged_afresh(world, later, status, story):
    world.grade = "likely"
    world.at(20, setattr, world, "grade", later)
    world.at(100, world.job.exit, 0)
    assert (world.run(on_hang="kill", stall_after_s=60), world.story()) == (status, story)


def test_with_nothing_to_do_a_likely_hang_is_told_once(world):
    world.grade = "likely"
    world.at(100, world.job.exit, 0)
    assert (world.run(stall_after_s=20), world.story()) == (0, [("stalled",)])


def test_a_job_with_a_way_out_is_left_alone_until_it_is_given_up(world):
    world.grade = "way-out"
    assert world.run(on_hang="kill", heal=True, stall_after_s=20, give_up_after_s=90) == 124
    assert world.story() == [("stalled",), ("stalled", "no heal", "kill")]
    assert [round(report["quiet_s"], -1) for report in world.stored()] == [0, 90]


def test_report_and_rescue_come_well_before_the_abort_and_the_end_just_before(world):
    world.timeout_s = 600
    assert world.run(on_hang="kill", rescue=True, stall_after_s=720, give_up_after_s=1800) == 124
    assert world.story() == [("stalled", "rescue"), ("stalled", "rescue", "kill")]
    assert [round(report["quiet_s"], -1) for report in world.stored()] == [480, 580]
    assert len(world.called("rescue")) == 1


def test_a_stall_that_was_told_long_before_is_still_rescued_in_time_and_its_abort_is_explained(world):
    world.timeout_s = 60
    world.at(66, world.job.exit, -6)
    world.at(80, world.job.exit, 0)
    assert world.run(on_hang="restart", rescue=True, stall_after_s=10) == 0
    assert world.story() == [("stalled",), ("stalled", "rescue"), ("crashed", "rescue", "restart")]
    assert "HANGDOG_RESUME_FROM" in world.job.attempts[1]
    evidence = world.stored("evidence.json")[-1]
    assert evidence["timed_out"] and 50 < evidence["snapshots"][0]["time"] < 65


def test_the_steps_that_an_abort_on_a_gpu_lets_through_are_no_recovery(world):
    world.timeout_s, world.on_gpu, world.moves_again = 60, True, 66
    world.at(68, world.job.exit, -6)
    world.run(stall_after_s=10)
    evidence = world.stored("evidence.json")[-1]
    assert evidence["timed_out"] and 50 < evidence["snapshots"][0]["time"] < 65
    assert "moving again" not in (world.folder / "watch" / "hangdog.log").read_text()


def test_a_job_that_keeps_moving_after_a_time_out_on_a_gpu_has_recovered(world):
    world.timeout_s, world.on_gpu, world.moves_again = 60, True, 66
    world.at(90, world.job.exit, 1)
    world.run(stall_after_s=10)
    assert not world.stored("evidence.json")[-1].get("timed_out")
    assert "moving again" in (world.folder / "watch" / "hangdog.log").read_text()


def test_a_job_at_work_is_given_up_only_once_its_work_has_stopped_for_as_long(world):
    world.works_until = 1000
    assert world.run(on_hang="kill", stall_after_s=100, give_up_after_s=300) == 124
    assert world.story() == [("stalled",), ("stalled", "kill")]
    assert 1280 < world.job.ends[0].time < 1320


def test_a_job_at_work_is_told_once_of_a_time_out_that_is_near_and_is_not_ended_for_it(world):
    world.works_until, world.timeout_s, world.moves_again = 1000, 600, 600
    world.at(650, world.job.exit, 0)
    assert world.run(on_hang="kill", give_up_after_s=200) == 0
    assert (world.story(), world.job.ends) == ([("stalled",)], [])
    assert round(world.stored()[0]["quiet_s"], -1) == 480


def test_a_crash_long_before_the_time_out_is_not_put_down_to_it(world):
    world.timeout_s = 600
    world.at(30, world.job.exit, 1)
    assert world.run() == 1
    assert not world.stored("evidence.json")[0].get("timed_out")


def test_a_job_that_catches_a_short_time_out_is_told_of_once_and_never_ended(world):
    world.timeout_s = 20
    world.is_moving = lambda _: world.clock.time % 25 < 4
    world.at(102, world.job.exit, 0)
    assert world.run(on_hang="kill", give_up_after_s=1800) == 0
    assert (world.story(), world.job.ends) == ([("stalled",)], [])


def test_when_the_supervisor_itself_fails_the_job_runs_on_and_its_status_gets_through(world, monkeypatch):
    monkeypatch.setattr(attempt.Attempt, "watch", lambda _: open("/proc/none"))  # noqa: SIM115
    world.at(50, world.job.exit, 7)
    assert (world.run(on_hang="kill"), world.job.ends) == (7, [])
    assert "FileNotFoundError" in (world.folder / "watch" / "hangdog.log").read_text()
    assert '"exit_status":7' in next(world.folder.glob("watch/status/*")).read_text()


def test_a_probe_that_cannot_be_set_up_is_named_and_leaves_a_final_status(world):
    def no_room(*_):
        raise OSError(28, "No space left on device")

    with pytest.raises(UsageError, match=r"could not set up the probe: .*No space"):
        Supervisor(Options(dir=world.folder), world.job, world.clock, no_room).run()
    assert '"exit_status":125' in next(world.folder.glob("status/*")).read_text()
