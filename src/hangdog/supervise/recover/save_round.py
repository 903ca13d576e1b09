"""This node's part in saving the state of all ranks. The nodes meet in the state's folder, and none of them leads.

Each stops its ranks before their next update and says how far they are. All ranks go on to the furthest of those
updates, and write. For one that cannot, its supervisor reports from the journal. The first node to see every report
writes the manifest. If the reports make no state, the same is done with the ranks' snapshots.
"""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ...collect.kernel import procfs
from ...collect.probe_client.probes import Message, Probes
from ...collect.secrets import scrub
from ...deadline import stop_if_cancelled
from ...fs import create
from ...model.report import Action
from ...remedy.state.store import agreement, journal, shards, states

ANSWER_S = 5.0
PATIENCE_S = 25.0  # with nothing new in the folder
POLL_S, LOOK_S = 0.02, 1.0
GONE, SILENT = "it is gone", "it does not answer"


class Ranks(NamedTuple):
    """Those of one session on this node, living or not."""

    session: str
    world: int
    pids: dict[int, int]  # by rank


class Outcome(NamedTuple):
    action: Action
    is_ours: bool  # this node wrote the manifest, or found that there could be none


def next_folder(root: Path, session: str) -> Path:
    """That of the saving which is under way, or else of the next."""
    folders = (root / f"{session}.{number}" for number in itertools.count())
    return next(folder for folder in folders if states.OUTCOME not in states.names(folder))


class Saving:
    def __init__(self, probes: Probes, ranks: Ranks, root: Path) -> None:
        self._probes, self._ranks, self._root = probes, ranks, root
        self._folder = next_folder(root, ranks.session)
        self._excuses: dict[int, str] = {}  # of the ranks that write nothing
        self._is_ours = False
        self._has_all = False  # every rank's node takes part

    def run(self, is_moving: bool) -> Outcome:
        try:
            self._root.mkdir(0o700, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            done, text = self._save(is_moving)
        except (OSError, shards.Damaged) as error:
            self._is_ours = True
            done, text = False, f"{self._root}: {getattr(error, 'strerror', None) or error}"
            with contextlib.suppress(OSError):
                if states.MANIFEST not in states.names(self._folder):
                    states.remove_tensors(self._folder)
        return Outcome(Action("rescue", done, text if done else f"Nothing was saved: {text}."), self._is_ours)

    def _save(self, is_moving: bool) -> tuple[bool, str]:
        answers = self._ask({"ask": "save"})
        reached = self._pool("reached", {rank: answers.get(rank, {}).get("update", 0) for rank in self._ranks.pids})
        request = {"ask": "save", "folder": str(self._folder), "update": max(reached.values()), "moving": is_moving}
        self._await(self._folder, lambda: not any("working" in each for each in self._ask(request).values()))
        for rank in self._ranks.pids:
            if states.report_name(rank) not in states.names(self._folder):
                self._report_for(rank)
        done, text = self._settle(self._folder)
        if done or not self._has_all:
            return done, text
        snapshots = {rank: self._snapshots(rank) for rank in self._ranks.pids}
        update = agreement.common_snapshot(self._pool("snapshots", {r: list(each) for r, each in snapshots.items()}))
        if update is None or not self._has_all:
            return done, text
        (folder := self._folder.with_name(f"{self._folder.name}-snapshot")).mkdir(0o700, exist_ok=True)
        for rank, each in snapshots.items():
            _copy_snapshot(each[update], folder, rank)
        done, then = self._settle(folder)
        return done, f"{then} That is the last snapshot, as {text}." if done else text

    def _ask(self, request: Message) -> dict[int, Message]:
        """The answers of the ranks that still take part. One that is silent while it writes may just be busy."""
        pids = {pid: rank for rank, pid in self._ranks.pids.items() if rank not in self._excuses}
        awake = [pid for pid in pids if (main := procfs.read_stat(f"/proc/{pid}")) and main.state not in "tT"]
        answers = self._probes.ask(dict.fromkeys(awake, request), ANSWER_S)
        for pid, rank in pids.items():
            if answers.get(pid, {}) is None and "folder" in request:
                answers[pid] = {"working": ""}
            elif (answer := answers.get(pid)) is None:
                main = procfs.read_stat(f"/proc/{pid}")
                self._excuses[rank] = SILENT if main and main.state != "Z" else GONE
            elif excuse := answer.get("refused") or answer.get("failed"):
                self._excuses[rank] = scrub(excuse)
        return {pids[pid]: answer for pid, answer in answers.items() if answer is not None}

    def _await(self, folder: Path, is_done: Callable[[], bool]) -> None:
        """Wait for as long as the folder keeps changing, and keep the ranks from moving on meanwhile."""
        seen, changed_at = -1, time.monotonic()
        looked_at = changed_at
        while not is_done() and time.monotonic() < changed_at + PATIENCE_S:
            stop_if_cancelled()
            time.sleep(POLL_S * (1 + self._ranks.world / 64))
            if time.monotonic() > looked_at + LOOK_S:
                looked_at = time.monotonic()
                self._probes.ask({pid: {"ask": "hold"} for pid in self._ranks.pids.values()}, 0)
                if (size := _size_of(folder)) != seen:
                    seen, changed_at = size, looked_at

    def _pool(self, topic: str, own: dict[int, Any]) -> dict[int, Any]:
        """What each node says of each of its ranks."""
        pooled, read = dict(own), set[str]()

        def is_whole() -> bool:
            for name in {name for name in states.names(self._folder) if name.startswith(topic)} - read:
                pooled.update({int(rank): value for rank, value in states.read_json(self._folder / name).items()})
                read.add(name)
            return len(pooled) >= self._ranks.world

        if len(own) < self._ranks.world:
            states.write_json(self._folder / f"{topic}-{min(own)}.json", own)
            self._await(self._folder, is_whole)
        self._has_all = len(pooled) >= self._ranks.world
        return pooled

    def _report_for(self, rank: int) -> None:
        marks = journal.read(self._probes.file(self._ranks.pids[rank], journal.SUFFIX))
        facts = marks.pop(journal.key_of(journal.FACTS), None)
        report = {"rank": rank, "parts": [], **json.loads(facts.data if facts else "{}")}
        report["refused"] = self._excuses.get(rank, f"it wrote nothing for {PATIENCE_S:g} s")
        states.publish(self._folder, report, marks.values())

    def _settle(self, folder: Path) -> tuple[bool, str]:
        wanted = {states.report_name(rank) for rank in range(self._ranks.world)}
        if self._has_all:
            self._await(folder, lambda: wanted.issubset(states.names(folder)))
        self._is_ours = create(folder / "settler", b"")
        if self._is_ours:
            states.write_json(folder / states.OUTCOME, self._commit(folder))
        self._await(folder, lambda: states.OUTCOME in states.names(folder))
        done, text = states.read_json(folder / states.OUTCOME) or (False, "the node that was to finish it fell silent")
        return done, text

    def _commit(self, folder: Path) -> tuple[bool, str]:
        found = (states.read_json(folder / states.report_name(rank)) for rank in range(self._ranks.world))
        try:
            manifest = agreement.manifest_of({each["rank"]: each for each in found if each}, self._ranks.world)
        except agreement.NoAgreement as reason:
            states.remove_tensors(folder)
            return False, str(reason)
        states.commit(folder, manifest)
        states.prune(folder, manifest["training"])
        inexact = f" Approximate: {'; '.join(manifest['approximate'])}." if manifest["approximate"] else ""
        return True, f"Saved step {manifest['step']} to {folder}.{inexact}"

    def _snapshots(self, rank: int) -> dict[int, Path]:
        """Its whole ones, by update."""
        kept = Path(self._probes.file(self._ranks.pids[rank], states.SNAPSHOTS))
        reports = {kept / name: states.read_json(kept / name / states.report_name(rank)) for name in states.names(kept)}
        return {report["update"]: folder for folder, report in reports.items() if report}


def _copy_snapshot(source: Path, folder: Path, rank: int) -> None:
    report = states.read_json(source / states.report_name(rank))
    for name in (*report["files"].values(), report["marks_file"]):
        if name not in states.names(folder):
            shards.write(draft := folder / f"{name}.{rank}", shards.Shard(source / name).items())
            os.replace(draft, folder / name)
    states.write_json(folder / states.report_name(rank), report)


def _size_of(folder: Path) -> int:
    size = 0
    for name in states.names(folder):
        with contextlib.suppress(FileNotFoundError):
            size += 1 + (folder / name).stat().st_size
    return size
