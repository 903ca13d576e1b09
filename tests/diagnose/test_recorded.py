"""Every case's evidence, as recorded from a real run by `python -m benchmarks.cases --record`."""

import msgspec
import pytest

from hangdog.diagnose import diagnose
from hangdog.libraries import call_on
from hangdog.model.base import Frame
from tests.support.cases import RECORDED, all_cases, recorded

# A healthy job that never stalled has left no evidence.
CASES = [case for case in all_cases() if not case.healthy or (RECORDED / f"{case.name}.json.gz").exists()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_diagnosis_is_the_known_answer(case):
    assert case.faults(msgspec.to_builtins(diagnose(recorded(case.name)))) == []


@pytest.mark.parametrize(
    ("functions", "advice"),
    [(("evaluate",), "trainer.evaluate()"), (("evaluate", "_maybe_log_save_evaluate", "train"), "callbacks")],
)
def test_a_frameworks_fix_is_for_the_call_that_the_user_made(functions, advice):
    inside = (Frame("/venv/site-packages/transformers/trainer.py", 1, function) for function in functions)
    assert advice in call_on((*inside, Frame("/job/train.py", 1, "<module>"))).fix


def test_a_cycle_that_is_not_proved_says_what_stands_in_the_way():
    evidence = recorded("barrier-inside-file-lock")
    for thread in (t for snapshot in evidence.snapshots for p in snapshot.processes for t in p.threads if not t.stack):
        thread.name = "pt_main_thread"  # torch 2.4 does not name Gloo's threads
    evidence.overdue = True
    report = diagnose(evidence)
    assert (report.verdict, report.findings[0].cause) == ("stalled", "lock-cycle")
    assert report.findings[0].evidence[-1].startswith('Not proved, as thread "pt_main_thread" in rank')
    assert not any("the same on" in line for line in report.findings[0].evidence)


def test_a_mismatch_is_told_the_same_in_whatever_order_the_processes_were_found():
    evidence = recorded("fsdp2-generation-lengths-differ")
    before = diagnose(evidence).findings[0]
    for snapshot in evidence.snapshots:
        snapshot.processes = snapshot.processes[::-1]
    after = diagnose(evidence).findings[0]
    assert (after.summary, after.locations) == (before.summary, before.locations)


def test_an_exception_that_cannot_be_unpickled_is_found_when_python_does_not_name_its_class():
    evidence = recorded("pool-error-cannot-be-unpickled")
    before = diagnose(evidence).findings[0].locations
    errors = (error for snapshot in evidence.snapshots for p in snapshot.processes for error in p.errors)
    naming = [error for error in errors if error.message.startswith("BadMolecule.__init__()")]
    assert naming
    for error in naming:
        error.message = error.message.removeprefix("BadMolecule.")  # as Python 3.9 words it
    assert diagnose(evidence).findings[0].locations == before


def test_a_loop_that_is_caught_waiting_for_the_gil_is_still_running():
    evidence = recorded("rank-spins-outside-the-epoch")
    spinning = next(each.main for each in evidence.snapshots[-1].processes if each.rank == 1)
    spinning.state, spinning.syscall = "S", None
    finding = diagnose(evidence).findings[0]
    assert (finding.cause, finding.diverged_at.code) == ("busy-loop", "if dist.get_rank() == 0:")


def test_a_rank_whose_own_exception_kept_it_from_joining_is_told_to_mend_that():
    evidence = recorded("rank-fails-while-its-peer-waits-to-join")
    assert "init_process_group" in diagnose(evidence).findings[0].fix
    [error] = next(each for each in evidence.snapshots[-1].processes if each.rank == 0).errors
    error.type, error.message, error.stack = "FileNotFoundError", "config.yaml", error.stack[-1:]
    assert diagnose(evidence).findings[0].fix == "mend the exception."
