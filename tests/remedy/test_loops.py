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


TEMPLATE = """
import collections, json, os, random, time
import hangdog, numpy as np, torch
from torch.utils.data import DataLoader
import sys; sys.path.insert(0, {loops!r})
from kit import data, digest, loss_of, net, result, strike

torch.manual_seed(0)
model, loader, is_second = net(), DataLoader(data(), 8, shuffle=True), os.path.exists("struck-0")
optimizer, out = torch.optim.Adam(model.parameters(), 0.01), None
{before}
step = hangdog.resume(model=model, optimizer=optimizer, loader=loader)
{after}
for epoch in range(step // len(loader), 3):
    for i, batch in enumerate({batches}):
        {body}
        strike(step)
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        step += 1
        {tail}
    strike(f"after{{epoch}}")
result(weights=digest(model), out={out})
"""


def resumed(lab, place=13, **parts):
    """What comes of a loop with these parts that is struck and then run again."""
    empty = {"before": "", "after": "", "batches": "loader", "body": "", "tail": "", "out": "out"}
    (program := lab.folder / "train.py").write_text(TEMPLATE.format(loops=str(LOOPS), **{**empty, **parts}))
    strike(lab, program, place)
    return finish(lab, program)


SECRET = 0.0123456
OTHER_RATE = f"optimizer.param_groups[0]['lr'] = {SECRET} * (step + 1) / (2 if is_second else 1)"
GRAVE = {
    "another learning rate": ({"body": OTHER_RATE}, "`optimizer` has another learning rate"),
    "the same in a repeated step": ({"body": OTHER_RATE, "place": "after1"}, "`optimizer` has another learning rate"),
    "other frozen weights": ({"before": "model[0].bias.requires_grad_(is_second)"}, "`model.0.bias`"),
    "a module in a variable": (
        {"body": "if step == 3: out = net()", "out": "digest(out)"},
        "`out` could not be restored",
    ),
    "a scheduler that is not made again": (
        {"body": "if step == 3: out = torch.optim.lr_scheduler.StepLR(optimizer, 1)", "out": "out.last_epoch"},
        "`out` could not be restored",
    ),
    "a layer that is not made again": (
        {"body": "if step == 3: optimizer.add_param_group({'params': [torch.zeros(1, requires_grad=True)]})"},
        "had been given a new layer",
    ),
    "training before the loop": (
        {"after": "if is_second: loss_of(model, data().tensors).backward(); optimizer.step()"},
        "trains before it has come back",
    ),
}
TOLD = {
    "another order": (
        {
            "before": "order = random.SystemRandom().sample(range(64), 64)",
            "batches": "DataLoader(data(), 8, sampler=order)",
        },
        "`for i, batch` goes on from another place",
    ),
    "a large array that changes within the step": (
        {"before": "out = np.zeros(10**6)", "body": "out[step] += 1", "out": "out.sum()"},
        "`out` is too large to copy",
    ),
    "a log whose lines differ between attempts": (
        {"tail": "print(f'{step} by {os.getpid()}', file=open('log', 'a'))", "place": "after1"},
        "log has lines of work that was done again",
    ),
    "a library's value that is changed in place": (
        {"before": "import array; out = array.array('i')", "body": "out.append(step)", "out": "len(out)"},
        "`out` could not be saved",
    ),
    "a library's value that is replaced": (
        {"before": "import fractions; out = fractions.Fraction()", "body": "out += 1", "out": "int(out)"},
        "`out` could not be saved",
    ),
    "gradients from before the batch": (
        {"tail": "optimizer.zero_grad(); loss_of(model, batch).backward()"},
        "gradients that were computed between the last update and the next batch",
    ),
}


@pytest.mark.parametrize(("parts", "difference"), GRAVE.values(), ids=GRAVE)
def test_a_difference_in_what_is_learnt_ends_the_job_and_keeps_the_state(lab, parts, difference):
    outcome, differences = resumed(lab, **parts)
    assert outcome is None and difference in differences[0]
    assert str(SECRET)[2:6] not in str(lab.all_notes(lab.pids[-1])["halted"])
    assert list(lab.folder.glob("state/*/manifest.json"))


@pytest.mark.parametrize(("parts", "difference"), TOLD.values(), ids=TOLD)
def test_what_cannot_be_restored_or_compared_is_told(lab, parts, difference):
    outcome, differences = resumed(lab, **parts)
    assert outcome and difference in " ".join(differences)


def test_clocks_and_constants_are_each_attempts_own(lab):
    after = (
        "began, first, limit = time.monotonic(), step, 99 if is_second else 50; open('began', 'w').write(str(began))"
    )
    tail = "last = time.time() if step < 3 else globals().get('last')"
    outcome, differences = resumed(lab, after=after, tail=tail, out="[began, first, limit]")
    assert (outcome["out"], differences) == ([float((lab.folder / "began").read_text()), 13, 99], [])


def test_a_long_list_is_cut_back_and_large_tensors_come_back(lab):
    before = "history, table, counts = [], torch.zeros(10**5), np.zeros(10**4)"
    parts = {
        "body": "history += [step] * 2000; counts[step] += 1",
        "tail": "table[::100] += step",
        "out": "[sum(history), table[0].item(), counts.sum()]",
    }
    outcome, differences = resumed(lab, before=before, **parts)
    assert (outcome["out"], differences) == ([2000 * sum(range(24)), sum(range(25)), 24], [])


def test_work_that_is_done_again_leaves_the_jobs_files_as_they_were(lab):
    save = "if i == 7: torch.save(digest(model), 'draft'); os.replace('draft', f'last{epoch}.pt')"
    parts = {"before": "log = open('log', 'a')", "tail": "print(f'{step} at {time.time()}', file=log)"}
    out = "[log.flush(), [int(line.split()[0]) for line in open('log')], torch.load('last1.pt')]"
    outcome, differences = resumed(
        lab, "after1", body=f"{save}; open('digests', 'a').write(digest(model))", out=out, **parts
    )
    assert outcome["out"] == [None, list(range(1, 25)), (lab.folder / "digests").read_text()[10:20]]
    assert differences == []


def test_a_table_is_told_only_if_it_has_changed(lab):
    pytest.importorskip("pandas")
    before = "import pandas; labels, history = (pandas.DataFrame({'loss': [0.0] * 30}) for _ in 'ab')"
    _, differences = resumed(lab, before=before, body="history.loc[step, 'loss'] = 1.0 + labels.loss[0]")
    assert differences == ["`history` could not be saved, and is as this attempt has made it"]


def test_tensorboard_gets_no_line_twice(lab):
    before = """
from torch.utils.tensorboard import SummaryWriter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
board = SummaryWriter('board', filename_suffix=str(is_second))"""
    out = "[board.close(), sorted(each.step for each in EventAccumulator('board').Reload().Scalars('step'))]"
    outcome, differences = resumed(lab, "after1", before=before, tail="board.add_scalar('step', step, step)", out=out)
    assert (outcome["out"][1], differences) == (list(range(1, 25)), [])


def test_a_collection_of_metrics_comes_back(lab):
    before = "metrics = torch.nn.ModuleDict({'seen': type('Sum', (torch.nn.Module,), {'total': 0})()})"
    outcome, differences = resumed(lab, before=before, body="metrics['seen'].total += 1", out="metrics['seen'].total")
    assert (outcome["out"], differences) == (24, [])


@pytest.mark.slow
def test_a_loop_in_an_installed_package_goes_on_from_its_batch_and_is_told(lab, bare):
    (packages := lab.folder / "site-packages").mkdir()
    step = (
        "strike(f'{epoch}.{int(batch[2][0])}'); loss_of(model, batch).backward(); optimizer.step(); model.zero_grad()"
    )
    library = (
        f"from kit import *\ndef train(model, optimizer, loader, epoch):\n    for batch in loader:\n        {step}"
    )
    (packages / "library.py").write_text(library)
    (program := lab.folder / "train.py").write_text(f"""
import sys; sys.path += [{str(packages)!r}, {str(LOOPS)!r}]
import hangdog
from library import *
torch.manual_seed(0)
model, loader = net(), torch.utils.data.DataLoader(list(zip(*data().tensors, range(64))), 8)
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(hangdog.resume(model=model, optimizer=optimizer, loader=loader) // 8, 3):
    train(model, optimizer, loader, epoch)
result(weights=digest(model))
""")
    strike(lab, program, "1.56")
    outcome, differences = finish(lab, program)
    assert outcome == clean(bare, program) and "could not be followed" in differences[0]


def test_a_script_that_makes_up_for_enumerate_is_not_corrected_twice(lab):
    after = "skipped, first_epoch, out = step % len(loader), step // len(loader), []"
    outcome, _ = resumed(lab, after=after, body="out.append(i + (skipped if epoch == first_epoch else 0))")
    assert outcome["out"] == list(range(8)) * 3


def test_two_optimizers_of_the_same_weights_must_be_named(lab):
    program = lab.folder / "train.py"
    made = "model = torch.nn.Linear(1, 1); one, two = (torch.optim.SGD(model.parameters()) for _ in 'ab')"
    program.write_text(f"import hangdog, torch; {made}; hangdog.resume()")
    pid = start(lab, program)
    assert "`one` and `two` train the same weights" in wait_for(lambda: lab.ended(pid))["error"]
