"""Every log gets its known answer, however it was saved."""

import json
import random

import pytest

from hangdog.diagnose import diagnose
from tests.support.jobs import hangdog
from tests.support.logs import FOLDER, FORMS, LOGS, answer, mutate, read, read_text

ALARMS = ("stalled", "crashed")


def check(report, truth):
    assert (report.verdict, report.ended_by) == (truth["verdict"], truth.get("ended_by"))
    if not truth["causes"]:
        assert report.verdict not in ALARMS
        return
    first = report.findings[0]
    assert first.cause in truth["causes"]
    assert truth["causes"] == ["unknown"] or "unknown" not in truth["causes"]  # or losing the cause would pass
    assert first.cause == "unknown" or (report.verdict in ALARMS and first.evidence)
    assert all(finding.quotes and finding.fix for finding in report.findings)
    assert truth.get("fix_says", "`hangdog " if first.cause == "unknown" else "") in first.fix
    assert not set(first.ranks) & set(truth.get("innocent_ranks", ()))
    if "blame_ranks" in truth:
        assert first.ranks and set(first.ranks) <= set(truth["blame_ranks"])


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.sampled
def test_a_log_gets_its_answer_in_every_form(tmp_path, name):
    check(diagnose(read(LOGS[name])), answer(name))
    for form in FORMS.values():
        check(diagnose(read_text(tmp_path, form(LOGS[name].read_text()))), answer(name))


def test_flight_recorder_dumps_name_the_ranks_that_broke_their_habit():
    check(diagnose(read(FOLDER / "recorded/flight_recorder")), answer("flight_recorder"))


def test_the_log_of_one_rank_does_not_blame_all_the_others(tmp_path):
    lines = [line for line in LOGS["nccl_watchdog_2"].read_text().splitlines() if "[rank5]" in line]
    (first,) = diagnose(read_text(tmp_path, "\n".join(lines))).findings
    assert (first.cause, first.ranks) == ("unknown", [])


def test_lines_that_ray_folded_blame_nobody(tmp_path):
    text = LOGS["watchdog_old_error_survived"].read_text() + "[rank0]: retrying [repeated 3x across cluster]\n"
    assert diagnose(read_text(tmp_path, text)).findings[0].ranks == []


def test_only_the_last_attempt_of_a_restarted_job_counts(tmp_path):
    text = LOGS["gloo_victim_printed_first"].read_text() + LOGS["watchdog_old_silent_rank"].read_text()
    (first,) = diagnose(read_text(tmp_path, text)).findings
    assert (first.cause, first.ranks) == ("unknown", [0])


def test_steps_flushed_after_a_traceback_are_no_recovery(tmp_path):
    text = LOGS["loader_bus_error"].read_text() + "".join(f"step {n}/9000 loss 2.0\n" for n in range(430, 480, 10))
    assert diagnose(read_text(tmp_path, text)).verdict == "crashed"


def test_one_dump_of_running_code_is_no_busy_loop(tmp_path):
    text = LOGS["pyspy_rank_spins"].read_text()
    report = diagnose(read_text(tmp_path, text[: len(text) // 2]))
    assert (report.verdict, report.findings[0].cause, report.findings[0].ranks) == ("inconclusive", "unknown", [2])


@pytest.mark.parametrize(("reply", "verdict"), [("", "stalled"), ("3", "inconclusive")])
def test_a_question_counts_until_it_is_answered(tmp_path, reply, verdict):
    assert diagnose(read_text(tmp_path, f"wandb: Enter your choice: {reply}")).verdict == verdict


@pytest.mark.parametrize("seed", range(4))
def test_damaged_logs_get_a_report_whose_alarm_has_a_fix_and_real_lines(tmp_path, seed):
    rng, logs = random.Random(seed), [path.read_bytes().split(b"\n") for path in LOGS.values()]
    for _ in range(100):
        lines = mutate(rng, rng.choice(logs) + rng.choice(logs))
        text = b"\n".join([*lines, b"the end of the log"])
        report = diagnose(read_text(tmp_path, text))
        assert report.verdict not in ALARMS or report.findings[0].fix
        assert all(0 < quote.line <= text.count(b"\n") for finding in report.findings for quote in finding.quotes)


@pytest.mark.parametrize(
    ("name", "status", "verdict"),
    [("nccl_info_4", 0, "healthy"), ("slurm_time_limit", 0, "healthy"), ("loader_2", 1, "crashed")],
)
def test_the_command(name, status, verdict):
    done = hangdog("explain", "--json", "-", input=LOGS[name].read_text())
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (status, verdict)
