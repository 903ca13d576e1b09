"""Whole jobs in which a remedy once did harm, or claimed too much. The breadth is in the other tests here."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.jobs import HANGDOG, Job, torchrun

CASES = Path(__file__).with_name("cases")
RESTARTING = "--rescue --on-hang restart"

pytestmark = pytest.mark.slow


def run(folder, script, flags, *arguments, ranks=0, env=None):
    command = torchrun(ranks, CASES / script) if ranks else [sys.executable, CASES / script]
    with Job(folder, [HANGDOG, "run", "--dir", "watch", *flags.split(), "--", *command, *arguments], env) as job:
        status = job.process.wait(280)
    assert "internal error" not in job.stderr
    actions = [action for report in job.reports() for action in report["actions"]]
    return SimpleNamespace(status=status, stdout=job.stdout, reports=job.reports(), actions=actions)


def outcomes(ran, kind):
    return [(action["done"], action["text"]) for action in ran.actions if action["kind"] == kind]


def assert_refused(ran, kind, reason):
    assert {(done, reason in text) for done, text in outcomes(ran, kind)} == {(False, True)}


@pytest.mark.parametrize(
    ("script", "result"), [("heal_slow_healthy.py", "rows in sample 25: 20 "), ("heal_slow_always.py", "RESULT True")]
)
def test_a_slow_worker_is_not_healed(tmp_path, script, result):
    ran = run(tmp_path, script, "--heal --stall-after 3s")
    assert (ran.status, result in ran.stdout) == (0, True)
    assert not any(action["done"] for action in ran.actions)


def test_a_death_that_cannot_be_healed_is_named_with_the_reason(tmp_path):
    ran = run(tmp_path, "heal_stateful_map.py", "--heal")
    assert (ran.status, [report["findings"][0]["cause"] for report in ran.reports]) == (1, ["worker-died"])
    assert_refused(ran, "heal", "keeps state in its workers")


def test_torchdatas_loader_is_healed(tmp_path):
    ran = run(tmp_path, "stateful_loader_worker_killed.py", "--heal")
    assert (ran.status, ran.stdout, [done for done, _ in outcomes(ran, "heal")]) == (0, "done 50\n", [True])


def test_a_killed_ranks_replica_saves_the_step(tmp_path):
    ran = run(tmp_path, "killed_rank.py", "--rescue --on-hang restart", ranks=2)
    assert (ran.status, "attempt 1 HANGDOG_RESUME_FROM = /" in ran.stdout) == (0, True)
    assert torch.load(tmp_path / "watch" / "rescued.pt")["step"] == 20


def test_a_deadlock_in_torchdatas_loader_is_healed(tmp_path):
    ran = run(tmp_path, "stateful_loader_deadlock.py", "--heal --on-hang kill --give-up-after 40s")
    assert (ran.status, ran.reports[-1]["findings"][0]["cause"]) == (0, "fork-unsafe")
    assert [done for done, _ in outcomes(ran, "heal")] == [True]


def test_an_ema_is_not_saved_as_the_model(tmp_path):
    assert_refused(run(tmp_path, "rescue_ema_swap.py", RESTARTING), "rescue", "may not be the trained ones")


def test_one_ranks_head_is_not_saved_as_everyones(tmp_path):
    ran = run(tmp_path, "rescue_partial_fc.py", "--rescue --on-hang kill", ranks=2)
    assert_refused(ran, "rescue", "outside DDP")


def test_a_job_is_not_sent_back_behind_its_own_checkpoint(tmp_path):
    ran = run(tmp_path, "rescue_stale_resume.py", RESTARTING)
    assert re.findall(r"starts at (\d+)", ran.stdout) == ["0", "20", "100"]


def test_a_scheduler_on_accelerates_optimizer_is_rescued(tmp_path):
    ran = run(tmp_path, "accelerate_scheduler_not_rescued.py", RESTARTING)
    assert (ran.status, ran.stdout, ran.reports[0]["step"]) == (0, "done\n", 17)


def test_steps_count_on_from_a_trainers_own_checkpoint(tmp_path):
    environment = {"HANG_AT": "17,27", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    ran = run(tmp_path, "hf_night.py", f"--heal {RESTARTING} --stall-after 60s", "out", ranks=2, env=environment)
    assert ran.status == 0
    rescues = [report for report in ran.reports if any(action["kind"] == "restart" for action in report["actions"])]
    assert [report["step"] for report in rescues] == [17, 27]
    assert [text.split()[2] for _, text in outcomes(ran, "rescue")] == ["17", "27"]


def test_a_bug_after_the_last_save_is_not_trained_for_again_and_again(tmp_path):
    ran = run(tmp_path, "final_bug_retrains.py", "--on-hang restart")
    assert (ran.stdout.count("JOB trains"), ran.actions[-1]["kind"]) == (2, "give-up")
