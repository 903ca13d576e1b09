"""A state belongs to one training: an edit is refused, a harmless change is not, and no trial gets another's."""

import json
import os
import shutil
import sys

import pytest

from hangdog.remedy.state.store import records, states
from tests.remedy.lab import PROGRAMS
from tests.support.jobs import HANGDOG, Job, hangdog, wait_for, watched

FIRST, SECOND = {"run": "first"}, {"run": "second"}
ARGUMENTS = ["--alpha", "1", "--port", "2950", "--run-name", "a-20260102-031545", "--out=/tmp/tmpab12cd34", "beta=2"]


def strike(lab, scenario="one", stuck=5, context=FIRST, **options):
    (lab.folder / "stuck-0").unlink(missing_ok=True)
    lab.start(f"trials.{scenario}", context=context, stuck=stuck, **options)
    lab.await_file("stuck-0")
    assert (action := lab.save()).done, action.text


def attempt(lab, scenario="one", context=SECOND, **options):
    """Return the result of an attempt, or None if it has halted, and then its notes."""
    pid = lab.start(f"trials.{scenario}", context=context, **options)

    def notes():
        lab.probes.refresh()
        return next((page.notes for page in (*lab.probes.departed, *lab.probes.pages.values()) if page.pid == pid), {})

    wait_for(lambda: lab.ended(pid) or "halted" in notes())
    result, last = lab.ended(pid) and lab.result(pid), notes()
    lab.close()
    return result, last


def told(notes):
    return [difference for resume in notes.get("resumes", ()) for difference in resume["differences"]]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"lr": 0.05}, "`lr` of `optimizer`"),
        ({"seed": 1}, "the seed"),
        ({"seed": 1, "data": 1}, "the data"),
        ({"rows_from": 1}, "the data"),
        ({"context": SECOND | {"argv": [*ARGUMENTS, "hunter2="]}}, "the argument `1`"),
        ({"context": SECOND | {"argv": [*ARGUMENTS, "--lora-rank", "8"]}}, "the argument `--lora-rank`"),
        ({"dropout": 0.2}, "its dropout"),
        ({"gamma": 0.5}, "`gamma` of scheduler 1"),
        ({"context": SECOND | {"argv": ["--alpha", "2", *ARGUMENTS[2:]]}}, "the argument `--alpha`"),
        ({"context": SECOND | {"argv": [*ARGUMENTS[:-1], "beta=hunter2"]}}, "the argument `beta`"),
        ({"context": SECOND | {"argv": [*ARGUMENTS, "--fast"]}}, "the argument `--fast`"),
        ({"context": SECOND | {"argv": [*ARGUMENTS[:-2], "--out=other", "beta=2"]}}, "the argument `--out`"),
        ({"context": FIRST | {"argv": ARGUMENTS}, "lr": 0.05}, "`lr` of `optimizer`"),
    ],
)
def test_an_edit_ends_the_job_and_is_named_and_the_state_stays(lab, edit, named):
    context = SECOND | {"argv": ARGUMENTS}
    strike(lab, context=FIRST | {"argv": ARGUMENTS})
    result, notes = attempt(lab, **{"context": context, **edit})
    assert result is None
    assert all(text in notes["halted"] for text in (named, "--allow-inexact", "--dir"))
    stored = [path.read_text() for path in lab.folder.glob("state/*.json")]
    assert not any("hunter2" in text for text in (str(notes), *stored))
    result, notes = attempt(lab, context=context)
    assert (result["first"], told(notes)) == (5, [])


@pytest.mark.parametrize(
    "change",
    [
        {"argv": [*ARGUMENTS[:3], "4711", *ARGUMENTS[4:]]},
        {"argv": [*ARGUMENTS[:5], "a-20260103-120000", "--out=/tmp/tmpzx9k_q0w", "beta=2"]},
        {"argv": ["beta=2", *ARGUMENTS[:-1], "--resume", "last.pt", "--num-workers=4", "--hf-token", "abc"]},
        {"variables": {"MASTER_PORT": "1", "UNREAD": "x", "ALPHA": "1"}},
    ],
)
def test_a_harmless_change_does_not_stop_a_resume(lab, change):
    clean = attempt(lab, context={"run": "clean"})[0]
    strike(lab, context=FIRST | {"argv": ARGUMENTS})
    result, notes = attempt(lab, context=SECOND | {"argv": ARGUMENTS} | change)
    assert (result["first"], result["end"], told(notes)) == (5, clean["end"], [])


@pytest.mark.parametrize(
    ("before", "after", "context", "differences"),
    [
        ({"seed": 4711}, {"seed": 815}, FIRST, []),
        ({"seed": None}, {"seed": None}, SECOND, []),
        ({"seed": None, "data": None}, {"seed": None, "data": None}, FIRST, ["the data is not what it was"]),
    ],
)
def test_a_job_that_draws_its_seed_goes_on(lab, before, after, context, differences):
    strike(lab, **before)
    result, notes = attempt(lab, context=context, **after)
    assert (result["first"], told(notes)[:1]) == (5, differences)


def test_another_order_of_the_same_samples_does_not_stop_a_resume(lab):
    strike(lab)
    assert attempt(lab, is_shuffled=True)[0]["first"] == 5


def test_a_training_of_which_nothing_was_saved_says_that_it_begins_again(lab):
    lab.start("trials.one", context=FIRST, stuck=5)
    lab.await_file("stuck-0")
    lab.close()
    assert "begins again at step 0" in str(attempt(lab, context=FIRST)[1]["said"])


def test_another_value_of_a_variable_that_the_script_reads_is_told(lab):
    strike(lab, context=FIRST | {"variables": {"ALPHA": "1"}})
    result, notes = attempt(lab, context=SECOND | {"variables": {"ALPHA": "2"}})
    assert (result["first"], told(notes)) == (5, ["the variable `ALPHA` is not what it was"])


@pytest.mark.parametrize("skipped", [[], [0]])
@pytest.mark.parametrize(("scenario", "key"), [("sweep", "lr"), ("study", "lr"), ("study", "seed"), ("study", "data")])
def test_each_trial_gets_its_own_state_whichever_are_skipped(lab, scenario, key, skipped):
    trials = [{key: number / 10 if key == "lr" else number} for number in (1, 2, 3)]
    clean = attempt(lab, scenario, {"run": "clean"}, trials=trials)[0]
    shutil.rmtree(lab.folder / "state")
    strike(lab, scenario, [1, 5], trials=trials)
    result, notes = attempt(lab, scenario, FIRST, trials=trials, skipped=skipped)
    assert result == [clean[0], [5, clean[1][1]], clean[2]][len(skipped) :]
    assert told(notes) == []


@pytest.mark.parametrize(("scenario", "struck"), [("study", 1), ("sweep", 0)])
def test_a_trial_that_takes_the_place_of_the_struck_one_begins_afresh_and_that_is_told(lab, scenario, struck):
    trials, context = [{"lr": 0.1}, {"lr": 0.2}, {"lr": 0.3}], FIRST | {"variables": {"HANGDOG_ALLOW_INEXACT": "1"}}
    strike(lab, scenario, [struck, 5], trials=trials)
    result, notes = attempt(lab, scenario, context, trials=trials, skipped=[0, 1])
    assert result[0][0] == 0
    assert "begins at step 0" in told(notes)[0]


def test_the_state_of_a_trial_that_has_since_been_left_is_not_told_of_as_passed_over(lab):
    trials = [{"lr": number / 10} for number in range(1, 4)]
    strike(lab, "sweep", [0, 5], trials=trials)
    strike(lab, "sweep", [1, 5], trials=trials)
    result, notes = attempt(lab, "sweep", FIRST, trials=trials, skipped=[0])
    assert ([first for first, _ in result], told(notes)) == ([5, 0], [])


def test_trials_that_nothing_tells_apart_are_not_matched_by_their_order(lab):
    strike(lab, "study", [1, 5], trials=[{}] * 3)
    result, notes = attempt(lab, "study", FIRST, trials=[{}] * 3, skipped=[0])
    assert result is None
    assert "tells this training from another" in notes["halted"]


def test_the_file_of_rescue_is_loaded_only_into_its_own_trial(lab):
    context, trials = FIRST | {"resume": False}, [{"lr": 0.1}, {"lr": 0.2}, {"lr": 0.3}]
    strike(lab, "sweep", [1, 5], context, trials=trials)
    assert [first for first, _ in attempt(lab, "sweep", context, trials=trials)[0]] == [0, 5, 0]


def test_a_state_that_was_copied_without_its_record_is_loaded(lab):
    strike(lab)
    for path in lab.folder.glob("state/*.json"):
        path.unlink()
    assert attempt(lab)[0]["first"] == 5


@pytest.mark.parametrize(
    "options",
    [{}, {"save_at": 2}, {"save_at": 2, "seed": None}, {"loads": "pretrained"}, {"loads": "pretrained", "save_at": 2}],
    ids=str,
)
def test_a_script_that_loads_no_state_does_not_begin_again_unasked(lab, options):
    strike(lab, "unedited", **options)
    assert "loads" in lab.said(lab.pids[0])
    result, notes = attempt(lab, "unedited", FIRST, **options)
    assert result is None
    assert "would begin again from step 0, although step 5 is saved" in notes["halted"]
    assert attempt(lab, "unedited", FIRST | {"variables": {"HANGDOG_ALLOW_INEXACT": "1"}}, **options)[0]["first"] == 0


def test_nor_does_it_replace_its_checkpoint_before_its_first_step(lab):
    strike(lab, "unedited", save_at=2)
    checkpoint = (lab.folder / "own.pt").read_bytes()
    assert attempt(lab, "unedited", FIRST, saves_first=True)[0] is None
    assert (lab.folder / "own.pt").read_bytes() == checkpoint


def test_nor_after_a_kill_that_left_only_its_own_checkpoint(lab):
    lab.start("trials.unedited", context=FIRST, stuck=5, save_at=2)
    lab.await_file("stuck-0")
    lab.close()
    assert "it has written a checkpoint of its own" in attempt(lab, "unedited", FIRST)[1]["halted"]


@pytest.mark.parametrize(("loads", "caveat"), [("export", "random generators"), ("own", "has loaded itself")])
def test_a_script_that_loads_a_state_itself_goes_on_and_is_not_called_exact(lab, loads, caveat):
    strike(lab, "unedited", loads=loads, save_at=2)
    result, notes = attempt(lab, "unedited", FIRST, loads=loads)
    assert result
    assert caveat in told(notes)[0]


def test_its_edit_ends_it_too(lab):
    strike(lab, "unedited", loads="export")
    assert "`lr` of `optimizer`" in attempt(lab, "unedited", loads="export", lr=0.05)[1]["halted"]


def test_a_training_that_another_run_is_at_work_on_is_left_to_it(lab):
    strike(lab, context=FIRST | {"is_shared": True})
    lock = records.lock(records.RunIdentity(str(lab.folder / "state"), "first"))
    assert attempt(lab, context=SECOND | {"is_shared": True})[0]["first"] == 0
    os.close(lock)
    assert attempt(lab, context=FIRST | {"is_shared": True})[0]["first"] == 5


def run(folder, script=PROGRAMS / "configured.py", flags=("--dir", "d"), **variables):
    with Job(folder, [HANGDOG, "run", "--resume", *flags, "--", sys.executable, script], variables) as job:
        return job.wait(), job.stdout, job.stderr


@pytest.mark.slow
def test_an_edited_rate_is_refused_in_a_real_run_and_a_comment_is_not(tmp_path):
    script = shutil.copy(PROGRAMS / "configured.py", tmp_path)
    assert run(tmp_path, script, FAIL_AT="5")[0] == 1
    (tmp_path / "config.json").write_text(json.dumps({"lr": 0.05}))
    status, _, said = run(tmp_path, script)
    assert status == 124
    assert all(text in said for text in ("`lr` of `optimizer`", "run --dir OTHER ...`", "run --allow-inexact ...`"))
    (tmp_path / "config.json").unlink()
    (tmp_path / "configured.py").write_text("# A comment.\n\n" + (PROGRAMS / "configured.py").read_text())
    assert run(tmp_path, script)[:2] == (0, "begins at 5\n")
    assert not (tmp_path / "d" / "state").exists()


@pytest.mark.slow
def test_two_jobs_with_one_hangdog_dir_and_command_each_keep_their_own(tmp_path):
    shared = {"flags": (), "HANGDOG_DIR": "d"}
    assert run(tmp_path, **shared, DATA="1", FAIL_AT="5")[0] == 1
    assert run(tmp_path, **shared, DATA="2", FAIL_AT="7")[:2] == (1, "begins at 0\n")
    assert run(tmp_path, **shared, DATA="2")[:2] == (0, "begins at 7\n")
    assert [manifest["step"] for _, manifest in states.complete(tmp_path / "d" / "state")] == [5]
    assert run(tmp_path, **shared, DATA="1")[:2] == (0, "begins at 5\n")
    assert not (tmp_path / "d" / "state").exists()


@pytest.mark.parametrize(("edit", "rate"), [({"lr": 0.05}, 0.05 * 0.9**8), ({"gamma": 0.5}, 0.1 * 0.9**5 * 0.5**3)])
def test_an_edit_that_is_allowed_takes_effect_and_is_told(lab, edit, rate):
    strike(lab)
    result, notes = attempt(lab, context=SECOND | {"variables": {"HANGDOG_ALLOW_INEXACT": "1"}}, **edit)
    assert (result["first"], result["lr"]) == (5, pytest.approx(rate))
    assert f"`{next(iter(edit))}` of" in told(notes)[0]


FOLDS = """
    import os, torch, hangdog

    for fold in range(3):
        if os.path.exists(f"done-{fold}"):
            continue
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(hangdog.resume(model=model, optimizer=optimizer), 6):
            if (fold, step) in [(0, 2), (1, 4)] and fold == int(os.environ["HANGDOG_ATTEMPT"]):
                raise RuntimeError("bad batch")
            model(torch.ones(2)).backward()
            optimizer.step()
        open(f"done-{fold}", "w").close()
"""


@pytest.mark.slow
def test_a_finish_removes_the_states_of_the_trials_that_earlier_attempts_finished(tmp_path):
    with watched(tmp_path, FOLDS, "--resume", "--on-hang", "restart") as job:
        assert job.wait() == 0
    resumes = json.loads(hangdog("status", "--json", tmp_path / "watch").stdout)["resumes"]
    assert [(each["step"], each["differences"]) for each in resumes] == [(2, []), (4, [])]
    assert not (tmp_path / "watch" / "state").exists()
