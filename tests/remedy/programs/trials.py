"""Small trainings that a test edits between two attempts. Each gets stuck at the step that `stuck` names."""

import json
import os
import sys
import uuid

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset
from training import hang

import hangdog

STEPS = 8
STUCK = []  # As an argument, the step would tell one trial from another.


def enter(run, argv=(), variables=None, is_shared=False, resume=True):
    """Set what a supervisor would. Attempts with the same `run` are restarts."""
    root = os.path.abspath("state")
    os.environ.update(variables or {}, TORCHELASTIC_RESTART_COUNT=uuid.uuid4().hex)
    os.environ["HANGDOG_RUN"] = json.dumps([root, run, run, is_shared])
    if resume:
        os.environ["HANGDOG_STATE_DIR"] = root
    if os.path.exists("rescued.pt"):
        os.environ["HANGDOG_RESUME_FROM"] = os.path.abspath("rescued.pt")
    sys.argv[1:] = argv


def build(lr=0.1, seed=0, data=0, dropout=0.1, batch=5, gamma=0.9, rows_from=0, is_shuffled=False):
    torch.manual_seed(seed) if seed is not None else torch.seed()
    rows = torch.randn(30, 2, generator=None if data is None else torch.Generator().manual_seed(data))
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(dropout), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    chosen = sorted(range(rows_from, rows_from + 20), reverse=is_shuffled)
    loader = DataLoader(Subset(TensorDataset(rows), chosen), batch, shuffle=True)
    return {"model": model, "optimizer": optimizer, "loader": loader, "scheduler": scheduler}


def loop(objects, step, stuck=None, save_at=None):
    while step < STEPS:
        for (batch,) in objects["loader"]:
            if step == stuck:
                hang(0)
            objects["optimizer"].zero_grad()
            objects["model"](batch).square().mean().backward()
            objects["optimizer"].step()
            objects["scheduler"].step()
            step += 1
            if step == save_at:
                torch.save(objects["model"].state_dict(), "own.pt")
    return objects["model"][0].weight.tolist()


def one(context, stuck=None, **settings):
    enter(**context)
    os.environ.get("ALPHA")
    objects = build(**settings)
    first = hangdog.resume(**objects)
    return {"first": first, "end": loop(objects, first, stuck), "lr": objects["optimizer"].param_groups[0]["lr"]}


def trial(settings):
    objects = build(**settings)
    first = hangdog.resume(**objects)
    return first, loop(objects, first, STUCK.pop())


def sweep(context, trials, skipped=(), stuck=None):
    """Run trials in a `for` loop. `stuck` is a trial's place and a step."""
    enter(**context)
    found = []
    for place, settings in enumerate(trials):
        if place not in skipped:
            STUCK.append(stuck[1] if stuck and stuck[0] == place else None)
            found.append(trial(settings))
    return found


def study(context, trials, skipped=(), stuck=None):
    """Run them as a tuner does, with no loop variable to show which is which."""
    enter(**context)
    found, place = [], 0
    while place < len(trials):
        if place not in skipped:
            STUCK.append(stuck[1] if stuck and stuck[0] == place else None)
            found.append(trial(trials[place]))
        place += 1
    return found


def unedited(context, loads=None, stuck=None, save_at=None, saves_first=False, **settings):
    """Train without handing anything over."""
    enter(**context)
    objects, first = build(**settings), 0
    if loads == "export" and (path := os.environ.get("HANGDOG_RESUME_FROM")):
        state = torch.load(path)
        for name in ("model", "optimizer", "scheduler"):
            objects[name].load_state_dict(state[name])
        first = state["step"]
    if loads == "own" and os.path.exists("own.pt"):
        objects["model"].load_state_dict(torch.load("own.pt"))
    if loads == "pretrained":
        objects["model"].load_state_dict(build()["model"].state_dict())
    if saves_first:
        torch.save(objects["model"].state_dict(), "own.pt")
    return {"first": first, "end": loop(objects, first, stuck, save_at)}
