"""Does this node's part in saving the state of all ranks. The nodes meet in the state's folder, and none of them leads.

Each stops its ranks before their next update and says how far they are. All ranks go on to the furthest of those
updates, and write. For one that cannot, its supervisor reports from the journal. The first node to see every report
writes the manifest, and exports the state if its objects were discovered. If the reports make no state, the same is
done with the ranks' snapshots.

A rank is *lost* if its node misses the roll call. The node that writes the manifest then reports for it, from the last
copy of its journal.
"""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from ...collect.kernel import procfs
from ...collect.probe_client.probes import Message, Probes
from ...collect.secrets import scrub
from ...deadline import stop_if_cancelled
from ...fs import write_atomically
from ...model.report import Action
from ...probe import wire
from ...remedy.state.store import agreement, exports, files, journal, shards, states
from . import backups
from .backups import Backups, LocalRanks

ANSWER_S = 5.0
PATIENCE_S = 25.0  # with no new file and no heartbeat in the folder
ROLL_CALL_S = 15.0  # for the other nodes to join in
ANY_REPLICA_S = 8.0  # the same, where any one replica is enough
POLL_S, LOOK_S = 0.02, 1.0
MOST_NAMED = 4


class SaveOutcome(NamedTuple):
    """Says what came of one save, and whether this node is the one to tell the user."""

    action: Action
    is_ours: bool  # this node wrote the manifest, or found that there could be none
    lacks_silent_rank: bool = False  # it failed, and a living rank did not answer, which may yet be woken
    finish: Callable[[], str | None] = lambda: None  # adds the frozen weights, and returns a warning if that fails
    nodes_left: frozenset[str] = frozenset()  # those that took part, if any other is lost


def next_folder(root: Path, token: str) -> Path:
    """Return the folder for the checkpoint that is being saved, or else the next, of the training named `token`."""
    folders = (root / f"{token}.{number}" for number in itertools.count())
    return next(folder for folder in folders if states.OUTCOME not in states.names(folder))


class SaveRound:
    """Does this node's part in saving one checkpoint of all ranks, from pausing its ranks to writing the manifest."""

    def __init__(
        self, node: str, probes: Probes, copies: Backups, ranks: LocalRanks, root: Path, export_file: Path
    ) -> None:
        self._node, self._copies = node, copies
        self._probes, self._ranks, self._root, self._export_file = probes, ranks, root, export_file
        self._folder = next_folder(root, ranks.token)
        self._writers_file = probes.folder / wire.WRITERS
        self._refusals: dict[int, str] = {}  # of the ranks that write nothing
        self._silent: set[int] = set()
        self._writers: list[int] = []  # the ranks on this node that have written their files
        sizes = {pid: page.notes.get("state_bytes", (0, 0)) for pid, page in probes.pages.items()}
        self._with_frozen = {rank for rank, pid in ranks.pids.items() if pid in sizes and sizes[pid][1]}
        self._is_ours = self._lacks_silent_rank = False
        self._lost: set[int] = set()
        self._nodes = {node}  # that take part

    def run(self, is_moving: bool, lost: Collection[int] = ()) -> SaveOutcome:
        """Save a checkpoint and return the outcome. If the job `is_moving`, slower ranks get time to catch up.

        No node waits for the ranks that are known to be `lost`.
        """
        try:
            with contextlib.suppress(OSError):  # A launcher that is not held can only cut a long save short.
                write_atomically(self._writers_file, " ".join(map(str, self._ranks.pids.values())).encode())
            backups.make_folder(self._root)
            backups.make_folder(self._folder)
            done, text = self._save(is_moving, set(lost))
        except (OSError, shards.DamagedState) as error:
            self._is_ours = True
            done, text = False, f"{self._root}: {getattr(error, 'strerror', None) or error}"
            with contextlib.suppress(OSError):
                if states.MANIFEST not in states.names(self._folder):
                    states.remove_tensors(self._folder)
        action = Action("rescue", done, text if done else f"Nothing was saved: {text}.")
        left = frozenset(self._nodes if self._lost and not self._ranks.is_discovered else ())
        if done:
            return SaveOutcome(action, self._is_ours, finish=self._save_frozen, nodes_left=left)
        return SaveOutcome(action, self._is_ours, self._lacks_silent_rank, nodes_left=left)

    def _save_frozen(self) -> str | None:
        """Have the ranks add the frozen weights, of which the state has only checksums so far."""
        writers = {rank: self._ranks.pids[rank] for rank in self._writers if rank in self._with_frozen}
        with contextlib.suppress(OSError):
            self._await_answers({"ask": "save_frozen", "folder": str(self._folder)}, writers)
        reasons = (self._refusals[rank] for rank in writers if rank in self._refusals)
        needs = "the next attempt must start with the same ones"
        return next((f"some frozen weights may not be saved ({reason}), so {needs}" for reason in reasons), None)

    def _save(self, is_moving: bool, lost: set[int]) -> tuple[bool, str]:
        answers = self._ask({"ask": "save"}, self._ranks.pids)
        own = {rank: answers.get(rank, {}).get("update", 0) for rank in self._ranks.pids}
        reached = self._gather("reached", own, lost, ANY_REPLICA_S if self._ranks.is_discovered else ROLL_CALL_S)
        self._lost = set(range(self._ranks.world)) - reached.keys()
        request: wire.Request = {
            "ask": "save",
            "folder": str(self._folder),
            "update": max(reached.values()),
            "moving": is_moving,
        }
        self._await_answers(request, self._ranks.pids)
        for rank in self._ranks.pids:
            if states.report_name(rank) in states.names(self._folder):
                self._writers.append(rank)
            else:
                self._report_for(rank)
        done, text = self._settle(self._folder)
        if done or self._ranks.is_discovered:
            return done, text
        then = self._last_snapshot()
        return (True, f"{then} That is the last snapshot, as {text}.") if then else (False, text)

    def _last_snapshot(self) -> str | None:
        """Make a state of the newest snapshot that all ranks have, or find its copy. Return the line for the user."""
        if self._lost:
            self._copies.await_copy(PATIENCE_S)
        snapshots = {rank: self._snapshots(rank) for rank in self._ranks.pids}
        held = self._gather("snapshots", {rank: list(each) for rank, each in snapshots.items()}, self._lost, PATIENCE_S)
        if len(held) == self._ranks.world and (update := agreement.common_snapshot(held)) is not None:
            backups.make_folder(folder := self._folder.with_name(f"{self._folder.name}-snapshot"))
            for rank, each in snapshots.items():
                backups.copy_snapshot(each[update], folder, rank)
            if (settled := self._settle(folder))[0]:
                return settled[1]
        copy = backups.last_copy(self._root, self._ranks.token)
        return copy and f"Saved step {copy[1]['step']} to {copy[0]}."

    def _await_answers(self, request: wire.Request, ranks: dict[int, int]) -> None:
        """Repeat a request until these ranks have done the work, and note a refusal for any that takes too long."""
        working: dict[int, str] = {}

        def is_done() -> bool:
            working.clear()
            working.update({r: each["working"] for r, each in self._ask(request, ranks).items() if "working" in each})
            return not working

        self._await(self._folder, is_done)
        self._refusals.update({r: f"it wrote nothing for {PATIENCE_S:g} s{hint}" for r, hint in working.items()})

    def _ask(self, request: wire.Request, ranks: dict[int, int]) -> dict[int, Message]:
        """Send a request to these ranks and return their answers by rank, dropping from the save any that fail. One
        that is silent while it writes is kept, since it may just be busy."""
        pids = {pid: rank for rank, pid in ranks.items() if rank not in self._refusals}
        awake = [pid for pid in pids if (main := procfs.read_stat(f"/proc/{pid}")) and main.state not in "tT"]
        answers = self._probes.ask({pid: {**request, "rank": pids[pid]} for pid in awake}, ANSWER_S)
        for pid, rank in pids.items():
            if answers.get(pid, {}) is None and "folder" in request:
                answers[pid] = {"working": ""}
            elif (answer := answers.get(pid)) is None:
                main = procfs.read_stat(f"/proc/{pid}")
                if main and main.state != "Z":
                    self._silent.add(rank)
                self._refusals[rank] = "it does not answer" if rank in self._silent else "it is gone"
            elif refusal := answer.get("refused") or answer.get("failed"):
                self._refusals[rank] = scrub(refusal)
        return {pids[pid]: answer for pid, answer in answers.items() if answer is not None}

    def _await(self, folder: Path, is_done: Callable[[], bool], patience_s: float | None = None) -> None:
        """Wait until `is_done`, for as long as the folder keeps changing. Hold the ranks and their launcher."""
        seen: list[str] = []
        changed_at = time.monotonic()
        looked_at = changed_at
        while not is_done() and time.monotonic() < changed_at + (patience_s or PATIENCE_S):
            stop_if_cancelled()
            time.sleep(POLL_S * (1 + self._ranks.world / 64))
            if time.monotonic() > looked_at + LOOK_S:
                looked_at = time.monotonic()
                self._probes.ask({pid: {"ask": "hold"} for pid in self._ranks.pids.values()}, 0)
                with contextlib.suppress(FileNotFoundError):
                    os.utime(self._writers_file)
                if (names := states.names(folder)) != seen:
                    seen, changed_at = names, looked_at

    def _gather(self, topic: str, own: dict[int, Any], lost: set[int], patience_s: float) -> dict[int, Any]:
        """Publish a value for each of this node's ranks, and return those of all nodes that answer, by rank."""
        gathered, read, lost = dict(own), set[str](), set(lost)

        def is_whole() -> bool:
            for name in {name for name in states.names(self._folder) if name.startswith(topic)} - read:
                heard = states.read_json(self._folder / name)
                gathered.update({int(rank): value for rank, value in heard["ranks"].items()})
                lost.update(heard["lost"])
                self._nodes.add(heard["node"])
                read.add(name)
            return len(lost.union(gathered)) >= self._ranks.world

        if self._ranks.has_others:
            said = {"node": self._node, "ranks": own, "lost": sorted(lost)}
            states.write_json(self._folder / f"{topic}-{min(own)}.json", said)
            self._await(self._folder, is_whole, patience_s)
        return gathered

    def _report_for(self, rank: int) -> None:
        """Write the checkpoint entry of a rank that could not save, from the small state that it logs at each step."""
        path = self._probes.file(self._ranks.pids[rank], journal.SUFFIX)
        entries = {} if self._ranks.is_discovered else journal.read(path)
        report = {"rank": rank, **backups.facts_in(entries), "has_snapshot": bool(self._snapshots(rank))}
        report.update(refused=self._refusals.get(rank, "it wrote nothing"), is_silent=rank in self._silent)
        states.publish(self._folder, report, entries.values())

    def _report_for_lost(self, folder: Path) -> None:
        present = set(states.names(folder))
        if not (unreported := {rank for rank in range(self._ranks.world) if states.report_name(rank) not in present}):
            return
        has_copy = bool(backups.last_copy(self._root, self._ranks.token))
        for rank, entries in backups.journals_of(self._root, self._ranks.token, unreported).items():
            report = {**backups.facts_in(entries), "rank": rank, "has_snapshot": has_copy}
            states.publish(folder, {**report, "refused": "its node is lost", "is_lost": True}, entries.values())

    def _settle(self, folder: Path) -> tuple[bool, str]:
        """Wait for all ranks' files, have one node write the checkpoint's manifest, and return (success, message)."""
        wanted = {states.report_name(rank) for rank in range(self._ranks.world) if rank not in self._lost}
        self._await(folder, lambda: wanted.issubset(states.names(folder)))
        if self._ranks.is_discovered and not self._writers and any(".shard" in name for name in states.names(folder)):
            self._await(folder, lambda: states.OUTCOME in states.names(folder))  # Only a living rank can export.
        self._is_ours = not self._ranks.has_others or files.claim(folder / states.SETTLER)
        if self._is_ours:
            if self._ranks.has_others and folder == self._folder:
                self._report_for_lost(folder)
            reports = backups.reports_in(folder, self._ranks.world)
            has_silent = any(each.get("is_silent") for each in reports.values())
            states.write_json(folder / states.OUTCOME, [*self._commit(folder, reports), has_silent])
        self._await(folder, lambda: states.OUTCOME in states.names(folder))
        no_outcome = (False, "the node that was to finish it fell silent", False)
        done, text, has_silent = states.read_json(folder / states.OUTCOME) or no_outcome
        self._lacks_silent_rank |= has_silent
        return done, text

    def _commit(self, folder: Path, reports: dict[int, states.Document]) -> tuple[bool, str]:
        try:
            manifest = backups.commit(folder, reports, self._ranks)
        except agreement.NoAgreement as reason:
            return False, str(reason)
        where = f"to {folder}"
        if manifest["training"] == states.DISCOVERED:
            if failure := self._export(folder):
                return False, f"step {manifest['step']} is in {folder}, but could not be exported: {failure}"
            where = f"({', '.join(manifest['keys'])}) from rank {manifest['ranks'][0]['rank']} to {self._export_file}"
        with contextlib.suppress(OSError, shards.DamagedState):  # An older state's trouble is not this one's.
            states.prune(folder, manifest["training"])
        notes = {
            "Approximate": "; ".join(manifest["approximate"]),
            "Not saved, since no other rank has the same": _some(manifest.get("missing", [])),
            "With NaN": _some([f"`{key}`" for key in manifest["nan"]]),
        }
        told = "".join(f" {title}: {text}." for title, text in notes.items() if text)
        return True, f"Saved step {manifest['step']} {where}.{told}"

    def _export(self, folder: Path) -> str | None:
        """Have a rank on this node write the state in this folder as one plain file. Return the reason if that fails.

        We move the file into place ourselves, so that a rank which we have given up on cannot do it later.
        """
        rank = next((rank for rank in self._writers if rank not in self._refusals), None)
        if rank is None:
            return "no rank is left to do it"
        try:
            self._await_answers({"ask": "export", "folder": str(folder)}, {rank: self._ranks.pids[rank]})
            if rank in self._refusals:
                return self._refusals[rank]
            if not exports.is_replaceable(self._export_file):
                return f"{self._export_file} is not hangdog's to replace"
            shutil.move(folder / states.EXPORT_DRAFT, self._export_file)
            return None
        finally:
            (folder / states.EXPORT_DRAFT).unlink(missing_ok=True)

    def _snapshots(self, rank: int) -> dict[int, Path]:
        """Return the folders of this rank's complete periodic checkpoints, keyed by the count of optimizer updates."""
        kept = Path(self._probes.file(self._ranks.pids[rank], states.SNAPSHOTS))
        reports = {kept / name: states.read_json(kept / name / states.report_name(rank)) for name in states.names(kept)}
        return {report["update"]: folder for folder, report in reports.items() if report}


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + (f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else "")
