"""Writes this rank's share of the state when the supervisor asks, on a thread that nobody waits for."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ....probe import page, stacks, wire
from ..components import generators
from ..components.kinds import Entry, Optimizer, Scaler, Stateful
from ..store import agreement, journal, shards, states
from ..store.journal import BEGIN, END, Mark, key_of
from ..tensors import packing, replicas, shard_items
from ..tensors.device import own_streams, raw_bytes, to_host
from ..tracking import update_barrier, weight_checks
from ..tracking.between_updates import Pause
from . import captures
from .discovery import Refusal
from .plain import NotPlain

if TYPE_CHECKING:
    from types import FrameType

    from ..tracked import Session

CATCH_UP_S, NEXT_STEP_S = 10.0, 1.0
TAKE_OVER_S = 10.0  # from a replica that has written nothing for so long
POLL_S = 0.02
NOTHING_NEW = "it has taken no step since it began"

this_thread = _thread.get_ident
_start_thread = _thread.start_new_thread

_answers: dict[str, dict[str, Any]] = {}  # by folder


def answer(session: Session | None, request: dict[str, Any]) -> dict[str, Any]:
    """Without a folder, the update that this rank will have reached. With one, `working` until it has reported."""
    update_barrier.shut()
    if not session:
        return {"refused": "its training has ended"}
    if not (folder := request.get("folder")):
        return {"update": session.update + any(record.updating for record in session.records().values())}
    if folder not in _answers:
        _answers[folder] = {"working": ""}
        _start_thread(_work, (session, request))
    return _answers[folder]


def reason_of(error: BaseException) -> str:
    if isinstance(error, NotPlain):
        return f"its state holds a {error}, and only plain data is saved"
    if isinstance(error, OSError) and error.strerror:
        return f"it could not write: {error.strerror}"
    text = str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"
    return stacks.text(text).partition("\n")[0][:300]


def _work(session: Session, request: dict[str, Any]) -> None:
    folder = Path(request["folder"])
    try:
        _catch_up(session, request["update"], request["moving"])
        with own_streams(session.weights):
            _save(session, folder)
        _answers[request["folder"]] = {}
    except BaseException as error:  # the supervisor then reports for this rank, from its journal
        _answers[request["folder"]] = {"refused": reason_of(error)}


def _catch_up(session: Session, update: int, is_moving: bool) -> None:
    """Let the job finish the update that another rank has begun, and if it can, come to the next step."""

    def wait(until: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds * is_moving
        while not until() and time.monotonic() < deadline and page.notes.get("held") != "failure":
            time.sleep(POLL_S)

    update_barrier.lets_through = lambda: session.update < update
    wait(lambda: session.update >= update and not any(r.updating for r in session.records().values()), CATCH_UP_S)
    update_barrier.lets_through = bool
    wait(lambda: not session.has_loader or key_of(BEGIN, session.update) in session.marks.kept, NEXT_STEP_S)


def _save(session: Session, folder: Path) -> None:
    if session.obstacle:
        raise Refusal(session.obstacle)
    if not session.update or session.resumption:
        raise Refusal(NOTHING_NEW)
    pause = Pause(session.records(), list(session.records().values()))
    update = session.update - pause.ahead
    if key_of(END, update) not in session.marks.kept:
        raise Refusal("it is in the middle of an optimizer step, so the state is torn" if update else NOTHING_NEW)
    session.check_optimizers()
    _check_finite(session, pause.ahead)
    taken = [each for each in list(session.marks.kept.values()) if each.mark.update <= update and each.is_ready]
    taken += filter(None, [None if session.has_loader or pause.ahead else _begin_without_loader(session)])
    doubts, moved = [*session.doubts(), *pause.check_unchanged()], session.marks.have_followers_moved(update)
    if (begun := session.marks.kept.get(key_of(BEGIN, update))) and session.marks.followers_changed_since(begun):
        doubts.append("weights that no optimizer trains are from within the next step")
    share = Share(session, update, pause.ahead)
    for part, name in share.files.items():
        _write_once(folder / name, share.items(part), pause.check_unchanged)
    pause.check_unchanged()
    if session.marks.have_followers_moved(update) != moved:
        raise Refusal("it changed weights that no optimizer trains while they were being copied")
    share.publish(folder, taken, doubts, moved)


def _check_finite(session: Session, ahead: int) -> None:
    for record in session.records().values():
        for sample in (record.unfinished()[0].samples if ahead else record.samples) or ():
            if not torch.isfinite(to_host(raw_bytes(sample)).view(sample.dtype).float()).all():
                raise Refusal("its weights are not finite, so training has diverged")


class Share:
    """This rank's entries, by the part that each belongs to."""

    def __init__(self, session: Session, update: int, ahead: int) -> None:
        self._session, self._update = session, update
        self._values: dict[str, dict[str, Any]] = {}
        everyone = replicas.name_of(list(range(session.training.world)))
        extras = set()
        for part in session.parts:
            for entry in part.entries(ahead):
                if entry.is_extra:
                    extras.add(id(entry.value))
                known = everyone if part.is_alike_everywhere else session.holders.get(id(entry.like))
                self._values.setdefault(known or agreement.OWN + part.name, {}).update(_flattened(entry))
        held = {part: [v for v in values.values() if torch.is_tensor(v)] for part, values in self._values.items()}
        self.size = sum(shard_items.size_of(tensor) for each in held.values() for tensor in each)
        self.digests = {
            part: weight_checks.digest([v for v in each if id(v) not in extras]) for part, each in held.items()
        }
        self.files = {part: self._file_name(part) for part in held}

    def _file_name(self, part: str) -> str:
        """Replicas that have drifted apart give it different names, and so each write their own."""
        name = f"rank-{self._session.training.rank}-own-{list(self._values).index(part)}"
        return f"{name if part.startswith(agreement.OWN) else part}-{self._update}-{self.digests[part]:x}.shard"

    def items(self, part: str) -> Iterator[shards.Item]:
        first_keys: dict[int, str] = {}
        for key, value in self._values[part].items():
            if not torch.is_tensor(value):
                yield shards.Item(key, {}, [value])
            elif first_keys.setdefault(id(value), key) != key:
                yield shards.Item(key, {"tied_to": first_keys[id(value)]}, [])
            else:
                yield shard_items.item_of(key, value)

    def publish(
        self, folder: Path, taken: list[captures.Taken], doubts: list[str], moved: bool, durable: bool = True
    ) -> None:
        session = self._session
        report = {**session.facts, "update": self._update, "files": self.files, "digests": self.digests}
        report.update(step=session.step, doubts=doubts, tail={"moved": moved, "last": session.facts["last"]})
        outline = Mark(journal.OUTLINE, 0, 0, 0, journal.as_json(session.outline))
        copies = [shard_items.item_of(f"{t.mark.key}#{n}", copy) for t in taken for n, copy in enumerate(t.copies)]
        states.publish(folder, report, [outline, *(each.mark for each in taken)], copies, durable)


def _flattened(entry: Entry) -> dict[str, Any]:
    if torch.is_tensor(entry.value):
        return {entry.key: entry.value}
    data, held = packing.pack(entry.value, inline=False)
    return {entry.key: data, **{f"{entry.key}#{place}": tensor for place, tensor in enumerate(held)}}


def _write_once(path: Path, items: Iterator[shards.Item], check: Callable[[], object]) -> None:
    """Write the file, unless a replica does. The first to begin is left to it for as long as its draft grows."""
    draft, size, grew_at = path.with_name(f"{path.name}.draft"), -1, time.monotonic()
    while path.name not in states.names(path.parent):
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            if time.monotonic() - grew_at > TAKE_OVER_S:
                draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
            elif draft.exists() and (now := draft.stat().st_size) != size:
                size, grew_at = now, time.monotonic()
            os.close(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            break
        if not path.parent.is_dir():
            raise Refusal(f"{path.parent} is gone")
        time.sleep(POLL_S)
    else:
        return
    try:
        if not path.exists():
            shards.write(draft, items)
            check()
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def lines_of(frame: FrameType | None) -> list[tuple[Any, int]]:
    """Each frame's code and line, the outermost first."""
    return [(each.f_code, line) for each, line in traceback.walk_stack(frame)][::-1] if frame else []


def _begin_without_loader(session: Session) -> captures.Taken | None:
    """A mark for the beginning of the next step, if the job is past all that follows an update.

    It is if the loop stands above the line of its update. Random numbers that have been drawn since the update are put
    down to the new step, unless the job was seen to evaluate.
    """
    thread, site, batches = session.update_site
    raised = getattr(sys, "last_traceback", None)
    lines = [(f.f_code, n) for f, n in traceback.walk_tb(raised)] or lines_of(sys._current_frames().get(thread))
    then, now = next(((one, other) for one, other in zip(site, lines) if one != other), ((None, 0), (None, 0)))
    ended = session.marks.kept[key_of(END, session.update)]
    if then[0] is not now[0] or now[1] >= then[1] or ended.copies:
        return None
    values = packing.unpack(ended.mark.data)
    evaluated = session.has_evaluated or page.counters[wire.BATCHES] != batches
    if evaluated and not generators.are_as(values[captures.GENERATORS]):
        return None
    for part in session.parts:
        if isinstance(part, (Optimizer, Scaler)) or (isinstance(part, Stateful) and part.is_schedule):
            values[part.name] = part.mark()
        elif not part.is_trained and packing.pack(part.mark())[0] != packing.pack(values[part.name])[0]:
            return None  # nothing tells on which side of the step's beginning it changed
    taken = captures.take(BEGIN, session.update, session.step, session.update, values)
    return None if taken.copies else taken


def compare(session: Session) -> None:
    """Note which parts this rank has, and samples of its own ones, by which replicas could stand in for it."""
    share = Share(session, session.update, 0)
    own = {part: digest for part, digest in share.digests.items() if part.startswith(agreement.OWN)}
    session.facts["parts"] = list(share.files)
    session.facts["compared"][str(session.update)] = own
    for part in share.files:
        for _ in share.items(part):  # raises now for what could not be written then
            pass


def outlook(session: Session) -> str:
    """The line that tells the user what a fault would cost."""
    names = ", ".join(part.name for part in session.parts if not part.name.startswith("_"))
    text = f"--resume saves {names} and the random generators"
    parts, world = session.facts["parts"], session.training.world
    lacks = [] if session.has_loader else ["the place in the data, as it was given no loader"]
    if session.snapshots.every:
        text += f"; a killed rank costs at most {session.snapshots.every} steps"
    elif world == 1 or any(part.startswith("rank-") for part in parts):
        lacks.append("a killed rank's share, which has no replica: --snapshot-every keeps a copy")
    elif own := [f"`{part.removeprefix(agreement.OWN)}`" for part in parts if part.startswith(agreement.OWN)]:
        lacks.append(f"a killed rank's {', '.join(own)}, unless other ranks have the same")
    return ". ".join(
        [text, *(f"It cannot save {each}" for each in lacks), *(f"Inexact: {d}" for d in session.doubts())]
    )
