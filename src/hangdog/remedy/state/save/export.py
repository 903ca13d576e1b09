"""Examines and writes this process's state when the supervisor asks, on a thread that nobody waits for."""

from __future__ import annotations

import _thread
import os
from typing import Any

import torch

from ....probe import page, server, stacks
from ..tensors import samples
from ..tensors.device import LAZY_LOADING, loads_kernels_lazily, own_streams
from ..tracking import steps
from .discovered import State
from .discovery import Refusal, refuse_shards

_start_thread = _thread.start_new_thread  # from the probe's thread, so it too has every signal blocked
_load = torch.load

_answers: dict[bytes, dict[str, Any]] = {}


def install() -> None:
    server.handlers["rescue"] = _answer
    steps.listeners.append(_note_outlook)


def _note_outlook(optimizer: Any) -> None:
    """After the first step, say what a fault would cost. A session says so itself."""
    if "outlook" in page.notes or page.notes.get("session"):
        return
    try:
        refuse_shards([*steps.records, *samples.parameters(optimizer)])
        text = "the weights, optimizer and scheduler can be rescued, but not the generators or the place in the data"
    except Refusal as refusal:
        text = f"this job cannot be rescued: {refusal}"
    page.note(outlook=f"{text}. For an exact resume, use --resume and call hangdog.resume() before the loop")


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    """The request's result, or `working` with what to say if it never ends."""
    if request["ticket"] not in _answers:
        _answers[request["ticket"]] = {"working": LAZY_LOADING if loads_kernels_lazily() else ""}
        _start_thread(_work, (request,))
    return _answers[request["ticket"]]


def _work(request: dict[str, Any]) -> None:
    try:
        state = State()
        with own_streams(state.trained):
            answer = _write(state, request) if request["do"] == "write" else state.summary()
            state.pause.check_unchanged()
        answer["world_size"] = page.notes.get("world_size", 1)
    except Refusal as refusal:
        answer = {"refused": stacks.text(refusal)}
    except BaseException as error:
        answer = {"refused": stacks.text(f"{type(error).__name__}: {error}").partition("\n")[0][:300]}
    _answers[request["ticket"]] = answer


def _write(state: State, request: dict[str, Any]) -> dict[str, Any]:
    document = state.document(request["doubts"])
    with open(os.open(request["path"], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        torch.save(document, file)
        file.flush()
        os.fsync(file.fileno())
    try:
        _load(request["path"], map_location="meta", weights_only=True)
    except Exception:
        raise Refusal("`weights_only=True` cannot load its state") from None
    parts = [key for key in document if key not in ("hangdog", "step", "approximate")]
    return {"step": document["step"], "parts": parts, "approximate": document["approximate"]}
