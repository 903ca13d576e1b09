"""Examines and writes this process's state when the supervisor asks, on a thread that nobody waits for."""

from __future__ import annotations

import _thread
import os
from typing import Any

import torch

from ...probe import helper, hooks, page, stacks
from . import steps
from .device import own_streams
from .models import Refusal
from .state import State

_start_thread = _thread.start_new_thread  # from the probe's thread, so it too has every signal blocked
_load = torch.load

_answers: dict[bytes, dict[str, Any]] = {}
_resumed_at = 0


def install() -> None:
    steps.install()
    hooks.observe(torch, "load", after=_loaded)
    helper.handlers["rescue"] = _answer


def _loaded(document: Any, *_: object) -> None:
    """The steps of a job that resumes from a rescue count on from there."""
    global _resumed_at
    if type(document) is dict and "hangdog" in document:
        _resumed_at = int(document["step"])


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    if request["ticket"] not in _answers:
        _answers[request["ticket"]] = {"working": ""}
        _start_thread(_work, (request,))
    return _answers[request["ticket"]]


def _work(request: dict[str, Any]) -> None:
    try:
        state = State(_resumed_at)
        with own_streams(state.trained):
            answer = _write(state, request) if request["do"] == "write" else state.summary()
        state.check_unchanged()
        answer["world_size"] = page.notes.get("world_size", 1)
    except Refusal as refusal:
        answer = {"refused": stacks.text(refusal)}
    except BaseException as error:
        answer = {"refused": stacks.text(f"{type(error).__name__}: {error}").partition("\n")[0][:300]}
    _answers[request["ticket"]] = answer


def _write(state: State, request: dict[str, Any]) -> dict[str, Any]:
    state.approximate += request["doubts"]
    document = state.document()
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
