"""Copies to the run's folder, in the background, what would otherwise be lost with this node.

That is each snapshot that the ranks put in their outboxes, and now and then their journals, with which the other nodes
can stand in for them. A copied snapshot is a state like any other, once the last node has added its part.
"""

import contextlib
import itertools
import json
import logging
import os
import shutil
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ...collect.probe_client.probes import Probes
from ...deadline import BackgroundCall, stop_if_cancelled
from ...remedy.state.store import agreement, files, journal, records, shards, sharing, states

FIRST_JOURNALS_S, JOURNALS_S = 1.0, 60.0  # The pause doubles, as the first steps tell most of what the ranks hold.
INCOMPLETE_KEPT = 2

log = logging.getLogger(__name__)


class LocalRanks(NamedTuple):
    """The ranks and pids, living or not, that one training loop has on this node."""

    token: str
    world: int
    pids: dict[int, int]  # by rank
    is_discovered: bool  # the job has handed over no objects

    @property
    def has_others(self) -> bool:
        return len(self.pids) < self.world


class Backups:
    """Makes one copy at a time, on a thread of its own. No method blocks but `await_copy`."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._call: BackgroundCall[None] | None = None
        self._token = ""
        self._journals_at, self._pause_s = 0.0, FIRST_JOURNALS_S
        self.failures: list[str] = []  # for the user

    def tick(self, ranks: LocalRanks, root: Path) -> None:
        """Begin a copy into the folder of states, if one is due and none is under way."""
        if ranks.is_discovered or (self._call and not self._call.done):
            return
        if self._token != ranks.token:
            self._token, self._journals_at, self._pause_s = ranks.token, 0.0, FIRST_JOURNALS_S
        if ranks.has_others and time.monotonic() >= self._journals_at:
            self._journals_at, self._pause_s = time.monotonic() + self._pause_s, min(2 * self._pause_s, JOURNALS_S)
            self._call = BackgroundCall(self._copy_journals, ranks, root)
        elif all(os.path.exists(self._outbox(pid) / states.report_name(rank)) for rank, pid in ranks.pids.items()):
            self._call = BackgroundCall(self._copy_snapshot, ranks, root)

    def await_copy(self, seconds: float) -> None:
        if self._call:
            self._call.join(seconds)

    def stop(self) -> None:
        """Call off the copy that is under way, so that no state appears after the attempt is over."""
        if self._call:
            self._call.cancelled = True

    def _outbox(self, pid: int) -> Path:
        return Path(self._probes.file(pid, states.OUTBOX))

    def _copy_journals(self, ranks: LocalRanks, root: Path) -> None:
        with contextlib.suppress(OSError):
            items = []
            for rank, pid in ranks.pids.items():
                for key, entry in journal.read(self._probes.file(pid, journal.SUFFIX)).items():
                    items.append(shards.ShardItem(f"{rank}/{key}", {"entry": entry[:4]}, [entry.data]))
                    items += [each._replace(key=f"{rank}/{each.key}") for each in entry.tensors]
            make_folder(folder := _journals_folder(root, ranks.token))
            name = f"ranks-{min(ranks.pids)}-{max(ranks.pids)}.shard"
            shards.write(draft := folder / f"{name}.draft", items)
            draft.replace(folder / name)

    def _copy_snapshot(self, ranks: LocalRanks, root: Path) -> None:
        began, outboxes = time.monotonic(), {rank: self._outbox(pid) for rank, pid in ranks.pids.items()}
        try:
            updates = {
                rank: states.read_json(box / states.report_name(rank))["update"] for rank, box in outboxes.items()
            }
            if len(set(updates.values())) > 1:  # Some were still full when the others got theirs.
                outboxes = {rank: box for rank, box in outboxes.items() if updates[rank] < max(updates.values())}
                return
            make_folder(folder := root / f"{ranks.token}.{max(updates.values())}-copy")
            _remove_incomplete(root, ranks.token)
            for rank, box in outboxes.items():
                copy_snapshot(box, folder, rank)
            states.write_json(self._probes.folder / states.COPY_TIME, time.monotonic() - began)
            _complete_if_last(folder, ranks)
        except FileNotFoundError:  # The other nodes have given this one up.
            pass
        except (OSError, shards.DamagedState, agreement.NoAgreement) as error:
            log.warning("a snapshot was not copied", exc_info=True)
            self.failures = [f"warning: a snapshot could not be copied to {root}: {_reason_of(error)}"]
        finally:
            for box in outboxes.values():
                shutil.rmtree(box, ignore_errors=True)


def _reason_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _journals_folder(root: Path, token: str) -> Path:
    return root / f"{token}.0-journals"


def journals_of(root: Path, token: str, ranks: Collection[int]) -> dict[int, dict[str, journal.JournalEntry]]:
    """Return the journals of these ranks as their nodes last copied them, by rank and key."""
    folder, found = _journals_folder(root, token), dict[int, dict[str, journal.JournalEntry]]()
    for name in (each for each in states.names(folder) if each.endswith(".shard")):
        first, last = map(int, name.removesuffix(".shard").split("-")[1:])
        if not any(first <= rank <= last for rank in ranks):
            continue
        items = shards.Shard(folder / name, shards.seal(folder / name)).items()
        for item in (each for each in items if "entry" in each.facts):
            rank, _, key = item.key.partition("/")
            held = (each for each in items if each.key.startswith(f"{item.key}#"))
            tensors = [each._replace(key=each.key.partition("/")[2]) for each in held]
            entry = journal.JournalEntry._make([*item.facts["entry"], b"".join(item.chunks), tensors])
            found.setdefault(int(rank), {})[key] = entry
    return {rank: entries for rank, entries in found.items() if rank in ranks}


def facts_in(entries: dict[str, journal.JournalEntry]) -> states.Document:
    """Remove from a rank's journal what its supervisor needs to report for it, and return that."""
    facts = entries.pop(journal.key_of(journal.FACTS), None)
    return {"parts": [], **json.loads(facts.data if facts else "{}")}


def last_copy(root: Path, token: str) -> tuple[Path, states.Document] | None:
    """Return the folder and manifest of the newest snapshot of this attempt that all nodes have copied."""
    own = (each for each in states.complete(root) if records.token_of(each[0]) == token)
    return next((each for each in own if each[0].name.endswith("-copy")), None)


def copy_snapshot(source: Path, folder: Path, rank: int) -> None:
    report = states.read_json(source / states.report_name(rank))
    names = [*itertools.chain(*report["files"].values()), report["marks_file"]]
    sharing.write_each_once(folder, {name: shards.Shard(source / name).items for name in names}, stop_if_cancelled)
    states.write_json(folder / states.report_name(rank), report)


def commit(folder: Path, reports: dict[int, states.Document], ranks: LocalRanks) -> states.Document:
    """Make a state of the ranks' files in this folder, and return its manifest. Raise NoAgreement if they are none."""
    try:
        manifest = agreement.manifest_of(reports, ranks.world)
        if ranks.has_others and records.is_replaced(folder.parent, ranks.token):
            raise agreement.NoAgreement("the job has gone on without this node")
    except agreement.NoAgreement:
        states.remove_tensors(folder)
        raise
    states.commit(folder, manifest)
    return manifest


def reports_in(folder: Path, world: int) -> dict[int, states.Document]:
    found = (states.read_json(folder / states.report_name(rank)) for rank in range(world))
    return {each["rank"]: each for each in found if each}


def _complete_if_last(folder: Path, ranks: LocalRanks) -> None:
    stop_if_cancelled()
    is_whole = {states.report_name(rank) for rank in range(ranks.world)} <= set(states.names(folder))
    if is_whole and files.claim(folder / states.SETTLER):
        manifest = commit(folder, reports_in(folder, ranks.world), ranks)
        log.debug("the snapshot of step %d is in %s", manifest["step"], folder)
        states.prune(folder, manifest["training"])


def _remove_incomplete(root: Path, token: str) -> None:
    """Remove this attempt's older copies to which some node has not added its part."""
    copies = [each for each in states.folders(root) if each.name.startswith(token) and each.name.endswith("-copy")]
    copies.sort(key=lambda each: int(each.suffix[1:].removesuffix("-copy")))
    for folder in copies[:-INCOMPLETE_KEPT]:
        with contextlib.suppress(OSError):
            if files.claim(folder / states.SETTLER):
                states.remove(folder)


def make_folder(folder: Path) -> None:
    with contextlib.suppress(FileExistsError):  # `exist_ok` would look it up, and NFS may say that it is absent.
        folder.mkdir(0o700)
