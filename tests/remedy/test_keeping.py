"""hangdog removes only files that it made, and only once their training has run to its end."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from hangdog.cluster.identity import NodeIdentity
from hangdog.model.evidence import FORMAT, Evidence
from hangdog.remedy.state.store import exports, records, states
from hangdog.runfolder import folder as run_folder
from hangdog.supervise.options import Options
from hangdog.supervise.recover.endings import TrainingEndings
from hangdog.supervise.recover.state_folder import StateFolder
from tests.remedy.lab import PROGRAMS
from tests.support.jobs import HANGDOG, Job

FORMATS = Path(__file__).parents[1] / "formats"
USERS_FILES = (
    "state/ckpt-100/model.bin",
    "state/ckpt-100/manifest.json",
    "state/ckpt-100/rank-0.shard",
    "state/checkpoint-0.json",
    "state/crowded",
    "rescued_best.pt",
    "rescued.pt",
)


def run(folder, how, *flags, then=""):
    """Return the steps at which the attempts of one run began."""
    script = shlex.join([sys.executable, str(PROGRAMS / "ending.py"), how]) + then
    with Job(folder, [HANGDOG, "run", "--dir", "d", "--resume", *flags, "--", "bash", "-c", script]) as job:
        assert job.wait() == 0, job.stderr
        return [int(step) for step in re.findall(r"begins at (\d+)", job.stdout)]


def saved_steps(folder):
    return [manifest["step"] for _, manifest in states.complete(folder / "d" / "state")]


def plant(folder):
    for name in USERS_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"mine": name}))


def assert_untouched(folder):
    assert [json.loads((folder / name).read_text())["mine"] for name in USERS_FILES] == list(USERS_FILES)


@pytest.mark.parametrize("how", ["raise", pytest.param("kill", marks=pytest.mark.slow)])
def test_a_crash_behind_tee_is_restarted_and_the_finish_removes_only_our_files(tmp_path, how):
    plant(tmp_path / "d")
    flags = ["--on-hang", "restart", *(["--snapshot-every", "5"] if how == "kill" else [])]
    assert run(tmp_path, how, *flags, then=" | tee log") == [0, 5]
    assert not states.folders(tmp_path / "d" / "state")
    assert_untouched(tmp_path / "d")


@pytest.mark.parametrize(
    ("how", "then"),
    [pytest.param("raise", "; echo done", marks=pytest.mark.slow), ("term", ""), ("time limit", "")],
)
def test_an_unfinished_job_that_exits_with_0_keeps_its_state(tmp_path, how, then):
    assert run(tmp_path, how, *([] if then else ["--on-hang", "restart"]), then=then) == [0]
    assert saved_steps(tmp_path) == [5]


def test_a_command_that_trains_nothing_removes_nothing(tmp_path):
    shutil.copytree(FORMATS / "2" / "state", tmp_path / "d" / "state")
    plant(tmp_path / "d")
    with Job(tmp_path, [HANGDOG, "run", "--dir", "d", "--resume", "--", "true"]) as job:
        assert job.wait() == 0
    assert saved_steps(tmp_path) == [5]
    assert_untouched(tmp_path / "d")


def test_a_released_state_is_removed_without_what_the_user_put_in_it_or_copied_from_it(tmp_path):
    root = shutil.copytree(FORMATS / "2" / "state", tmp_path / "state")
    ((ours, _),) = states.complete(root)
    copy = shutil.copytree(ours, root / "best")
    (ours / "notes.txt").touch()
    states.remove_trainings(root, {0})
    assert states.names(ours) == ["notes.txt"]
    assert states.names(copy) == states.names(FORMATS / "2" / "state" / ours.name)


def test_an_exported_file_is_known_by_its_contents_and_its_name(tmp_path):
    plant(tmp_path)
    for name in ("rescued-best.pt", "rescued-slurm-7.0.1.pt"):
        shutil.copy(FORMATS / "1" / "rescued.pt", tmp_path / name)
    own = exports.path_for(tmp_path, "")
    assert not own.exists()
    assert [(path.name, exports.step_of(path)) for path in exports.find(own)] == [("rescued-slurm-7.0.1.pt", 3)]


@pytest.mark.parametrize(
    ("resume", "checkpoint_step", "is_offered"), [(True, 3, True), (True, 4, False), (False, 4, False)]
)
def test_an_earlier_runs_file_is_offered_only_by_resume_and_never_behind_the_jobs_checkpoint(
    tmp_path, resume, checkpoint_step, is_offered
):
    shutil.copy(FORMATS / "1" / "rescued.pt", tmp_path)  # of step 3
    folder = StateFolder(Options(rescue=True, resume=resume), tmp_path, NodeIdentity("node"))
    folder.take_over()
    folder.withdraw_export(checkpoint_step)
    assert ("HANGDOG_RESUME_FROM" in folder.variables()) is is_offered
    assert (tmp_path / "rescued.pt").exists() is (is_offered or not resume)


def test_old_incidents_that_hold_a_file_of_the_users_are_not_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "MOST_INCIDENTS", 8)
    folder = run_folder.RunFolder(tmp_path)
    incidents = [folder.open_incident(Evidence(FORMAT, "run")) for _ in range(7)]
    (incidents[5] / "notes.txt").touch()
    for _ in range(5):
        folder.open_incident(Evidence(FORMAT, "run"))
    assert (incidents[5].exists(), incidents[6].exists()) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_framework_has_finished_at_its_last_step_and_not_at_its_time_limit(lab, framework):
    assert lab.run("time_limits.run", framework=framework) == [False, True]


@pytest.mark.parametrize(("saved_by", "is_removed"), [("own", True), ("other", False)])
def test_a_finish_removes_the_exported_state_of_its_own_training_and_not_another_jobs(tmp_path, saved_by, is_removed):
    folder = StateFolder(Options(resume=True), tmp_path, NodeIdentity("node"))
    folder.take_over()
    run = records.RunIdentity(*json.loads(folder.variables()[records.VARIABLE]))
    records.TrainingRecord("a" * 12, 1, {}, is_discovered=True, run=run.name).write(folder.root)
    records.TrainingRecord("b" * 12, 1 if saved_by == "own" else 2, {}, is_discovered=True, run="x").write(folder.root)
    (state := folder.root / f"{'b' * 12}.0").mkdir()
    states.write_json(state / states.MANIFEST, {"hangdog": 2, "training": states.DISCOVERED, "step": 3, "time": 0})
    shutil.copy(FORMATS / "1" / "rescued.pt", tmp_path)
    folder.remove_finished(TrainingEndings(finished=frozenset([states.DISCOVERED])))
    folder.close(has_finished=True)
    assert [folder.root.exists(), (tmp_path / "rescued.pt").exists()] == [not is_removed] * 2
