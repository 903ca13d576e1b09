import re
from pathlib import Path

import pytest

from tests.remedy.lab import PROGRAMS
from tests.remedy.whole_jobs import RESTARTING, chaos, ddp, lightning

long = [pytest.mark.slow, pytest.mark.timeout(1800)]


def done(run, kind):
    return sum(action["kind"] == kind and action["done"] for report in run.reports for action in report["actions"])


@pytest.mark.parametrize("faults", [pytest.param(1, marks=pytest.mark.slow), pytest.param(20, marks=long)])
def test_a_ddp_job_that_hangs_is_rescued_and_restarted_to_the_same_weights(tmp_path, faults):
    steps = 7 * faults + 5
    run = ddp(tmp_path / "hangs", [*RESTARTING, "--max-restarts", str(faults)], steps, list(range(7, steps, 7)))
    assert run.result == ddp(tmp_path / "clean", None, steps, []).result
    assert [step for step, _ in run.steps] == list(range(steps))
    assert done(run, "rescue") == done(run, "restart") == faults


@pytest.mark.slow
def test_a_lightning_job_resumes_to_the_same_weights(tmp_path):
    run = lightning(tmp_path / "hangs", [*RESTARTING, "--give-up-after", "30s"], "hang")
    assert run.result == lightning(tmp_path / "clean", None).result
    assert re.findall(r"step (\d+)", run.stdout) == [str(step) for step in range(10)]
    assert done(run, "rescue") == 1


@pytest.mark.parametrize(("deaths", "hangs"), [(6, 2), pytest.param(100, 20, marks=long)])
def test_chaos_changes_no_batch_and_leaks_nothing(tmp_path, deaths, hangs):
    run = chaos(tmp_path / "chaos", deaths, hangs)
    assert run.result["batches"] == chaos(tmp_path / "clean", 0, 0).result["batches"]
    assert len(run.result["lost"]) == deaths + hangs
    assert (run.result["repeats"], run.result["leaks"]) == (0, {})
    assert done(run, "heal") > hangs


def test_the_snippet_in_the_docs_is_the_one_that_these_tests_run():
    page = (Path(__file__).parents[2] / "docs" / "resume.md").read_text()
    assert re.findall(r"```python\n(.*?)```", page, re.S)[-1] in (PROGRAMS / "resumable.py").read_text()
