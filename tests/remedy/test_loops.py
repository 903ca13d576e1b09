"""Hand-written loops with the habits of real ones come back as they would have been, or say what is not."""

import json
import re
import uuid

import pytest

from benchmarks.resumes import LOOPS, outcomes, strikes_of
from tests.support.jobs import wait_for

# These need the whole supervisor, or import a framework.
WHOLE_JOBS = [LOOPS / f"loop_{name}.py" for name in ("nan_rows", "fabric", "kfold_skip_done")]
WHOLE_JOBS += sorted({*LOOPS.glob("*_*.py")} - {*LOOPS.glob("loop_*")})
FAST = ("enumerate_lr", "best_and_patience", "cycle", "one_batch_ahead", "add_group", "while_true", "meters", "gan")

_clean = {}


def start(lab, program, **options):
    return lab.start("scripts.run", path=str(program), attempt=uuid.uuid4().hex, **options)


def finish(lab, program, **options):
    """What the program prints as its result, or None if it was stopped, and how it differs from the last attempt."""
    pid = start(lab, program, **options)
    wait_for(lambda: lab.ended(pid) or lab.all_notes(pid).get("halted"))
    notes = lab.all_notes(pid)
    assert not notes.get("failures")
    differences = [text for each in notes.get("resumes", ()) for text in each["differences"]]
    if notes.get("halted"):
        return None, differences or [notes["halted"]]
    lab.result(pid)
    return json.loads(re.search(r"^RESULT (.*)", lab.output(pid), re.M)[1]), differences


def strike(lab, program, place, **options):
    (lab.folder / "struck-0").unlink(missing_ok=True)
    start(lab, program, strike=f"hang@{place}", **options)
    lab.await_file("struck-0")
    action = lab.save()
    assert action.done, action.text


def clean(bare, program):
    if program not in _clean:
        _clean[program] = finish(bare, program)[0]
    return _clean[program]


def faults():
    for program in sorted({*LOOPS.glob("loop_*.py")} - {*WHOLE_JOBS}):
        for number, each in enumerate(strikes_of(program)):
            marks = [] if program.stem.removeprefix("loop_") in FAST and not number else [pytest.mark.slow]
            yield pytest.param(program, place := each.partition("@")[2], id=f"{program.stem}-{place}", marks=marks)


@pytest.mark.parametrize(("program", "place"), list(faults()))
def test_a_loop_comes_back_exactly(lab, bare, program, place):
    strike(lab, program, place)
    assert finish(lab, program) == (clean(bare, program), [])
    assert "resuming after" in lab.said(lab.pids[-1])


@pytest.mark.slow
@pytest.mark.parametrize("program", WHOLE_JOBS, ids=lambda program: program.stem)
def test_a_whole_job_comes_back_exactly(tmp_path, program):
    # No finite state can be saved once the weights hold NaN.
    wanted = ("exact", "afresh", "told") if program.stem == "loop_nan_rows" else ("exact",)
    assert [each for each in outcomes(program, tmp_path) if each[1] not in wanted] == []
