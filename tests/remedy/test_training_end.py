"""Only loops that cannot stop early show that a training has run to its end. Each loop here is really run."""

import pytest

from hangdog.remedy.state.tracking import training_end

PRELUDE = """
import contextlib, itertools, threading, time, types
import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm
def resume(): return 0
def on_term():
    global stop_requested
    stop_requested = True
def budgeted(batches):
    for batch in batches:
        if time.time() > deadline: return
        yield batch
class Stream(IterableDataset):
    def __iter__(self): return budgeted([1])
    def __len__(self): return 1
class Limited(DataLoader):
    def __iter__(self): return budgeted(super().__iter__())
loader, args, event = DataLoader([1, 2]), types.SimpleNamespace(steps=2), threading.Event()
stop_requested, allowed, deadline = False, 2, time.time() + 3600
first = step = resume()
"""
FINISHING = [
    "for epoch in range(step // len(loader), 3):\n  for batch in loader: STEP",
    "for step in range(first, args.steps): STEP",
    "for number, batch in enumerate(tqdm(loader), 1): STEP",
    "bar = tqdm(range(first, args.steps))\nfor _ in bar: STEP",
    "def epoch(data):\n  for batch in data['train']: STEP\nfor _ in range(2): epoch({'train': loader})",
    "def moved(data):\n  batches = iter(data)\n  for each in batches: yield each\nfor batch in moved(loader): STEP",
    "while step < args.steps:\n  STEP\n  step += 1",
    "while step < args.steps:\n  for batch in budgeted(loader):\n    STEP\n    step += 1",
    "while True:\n  STEP\n  step += 1\n  if step == args.steps: break",
    "for epoch in itertools.count():\n  STEP\n  step += 1\n  if step >= args.steps: break",
    "for batch in loader:\n  if batch == 2: continue\n  STEP\n  if time.time() > deadline: print()",
    "try:\n  for batch in loader: STEP\nexcept OSError:\n  raise",
]
DOUBTFUL = [
    "while time.time() < deadline:\n  STEP\n  deadline = 0",
    "while not stop_requested and step < args.steps:\n  STEP\n  step += 1",
    "for batch in itertools.takewhile(lambda _: time.time() < deadline, loader): STEP",
    "for batch in budgeted(loader): STEP",
    "batches = budgeted(loader)\nfor number, batch in enumerate(tqdm(batches)): STEP",
    "def moved(data):\n  data = budgeted(data)\n  for each in data: yield each\nfor batch in moved(loader): STEP",
    "for _, batch in zip(range(2), budgeted(loader)): STEP",
    "limited = Limited([1])\nfor batch in limited: STEP",
    "stream = DataLoader(Stream())\nfor batch in stream: STEP",
    "sampled = DataLoader([1], sampler=budgeted([0]))\nfor batch in sampled: STEP",
    "for epoch in itertools.count():\n  STEP\n  if time.time() < deadline: break",
    "def epoch():\n  for batch in budgeted(loader): STEP\nfor _ in range(2): epoch()",
    "def epoch():\n  for batch in loader:\n    STEP\n    if event.is_set(): return\nfor _ in range(2): epoch()",
    "def epoch():\n  if stop_requested: return\n  for batch in loader: STEP\nfor _ in range(2): epoch()",
    "for _ in range(2): STEP\nfor batch in budgeted(loader): STEP",
    "for batch in budgeted(loader): STEP\nfor _ in range(2): STEP",
    "for _ in range(2):\n  [STEP for batch in budgeted(loader)]",
    "for batch in loader:\n  if time.time() < deadline: STEP",
    "for batch in loader:\n  if stop_requested: continue\n  STEP",
    "for batch in loader:\n  STEP\n  if step - first == allowed: break",
    "for step in range(first, first + allowed): STEP",
    "begin = 0\nfor _ in range(begin, begin + allowed): STEP",
    "last = min(args.steps, first + allowed)\nwhile step < last:\n  STEP\n  step += 1",
    "bar = tqdm(range(first, first + allowed))\nfor _ in bar: STEP",
    "def check():\n  raise SystemExit(0)\nfor batch in loader: STEP",
    "try:\n  for batch in loader: STEP\nexcept KeyboardInterrupt:\n  pass",
    "with contextlib.suppress(TimeoutError):\n  for batch in loader: STEP",
    "STEP",
]


@pytest.fixture
def has_finished(tmp_path, monkeypatch):
    """Run a script, and return what the supervisor is told. The frames of the test runner are left out."""
    told, job_frames = [], training_end.job_frames
    monkeypatch.setattr(training_end, "_can_finish", {})
    monkeypatch.setattr(training_end, "note", lambda _, is_finished: told.append(is_finished))

    def run(loop, name="train.py"):
        path, variables = tmp_path / name, {"examine": training_end.examine_loops}
        path.parent.mkdir(exist_ok=True)
        path.write_text(PRELUDE + loop.replace("STEP", "examine(0)"))
        monkeypatch.setattr(training_end, "job_frames", lambda: [f for f in job_frames() if f.f_globals is variables])
        exec(compile(path.read_text(), str(path), "exec"), variables)
        return told[-1]

    return run


@pytest.mark.parametrize("loop", FINISHING + DOUBTFUL)
def test_only_a_loop_that_cannot_stop_early_shows_that_the_training_has_finished(has_finished, loop):
    assert has_finished(loop) is (loop in FINISHING)


@pytest.mark.parametrize("loop", [FINISHING[0], DOUBTFUL[0]])
def test_the_loop_of_an_installed_package_is_judged_like_any_other(has_finished, loop):
    assert has_finished(loop, "site-packages/fit.py") is (loop in FINISHING)
