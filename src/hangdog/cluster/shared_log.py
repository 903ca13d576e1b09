"""Carries messages between a job's supervisors: a log that the leader writes, and a file for each answer.

Nobody leads while the job moves. Every duration is measured on this node's own monotonic clock.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..deadline import Guard
from ..fs import DEADLINE_S, listing, why_no_hard_links, write_atomically
from . import entries, places
from .identity import NodeIdentity
from .messages import Answer, AnyEntry, End, RollCall, Start, frees_lead, starts_after

IDLE_POLL_S, QUICK_POLL_S = 10.0, 0.2
POLLS_PER_S = 2000  # of the whole job, at most
BEAT_S, LEASE_S = 2.0, 10.0
ANSWER_S = IDLE_POLL_S + 10
NODES_PER_S = 100  # a larger job is given longer to answer, and left alone through longer pauses
GATHER_POLL_S = 0.05
SILENT_AGAIN_S = 2.0  # for a node that has not been heard of since it missed a whole deadline
FILES_PER_CALL = 64

_decode_answer = msgspec.json.Decoder(Answer).decode


class LostLead(Exception):
    """Raised when another node wrote the shared log's next entry first, and so now leads the diagnosis."""


@dataclass(frozen=True)
class ReceivedEntry:
    number: int
    entry: AnyEntry
    at: float  # by this node's wall clock


class SharedLog:
    """The message log that all nodes share in a folder. One thread uses it at a time; OSError if the folder fails."""

    def __init__(self, run_folder: Path, identity: NodeIdentity) -> None:
        self.identity = identity
        self.ahead_s: dict[str, float] = {}  # how far each node's clock is ahead of ours
        self._folder = run_folder / "cluster" / identity.launch
        self._log, self._members, self._answers, self._left = (
            self._folder / name for name in ("log", "members", "answers", "left")
        )
        self.answer_s = ANSWER_S + identity.size / NODES_PER_S
        self.stands_by = identity.stands_by
        self.is_barred = False  # The others have given this node up, so its attempt must leave no state.
        self._place = identity.index if identity.place is None and not identity.stands_by else identity.place
        self._claims = places.folder_of(run_folder, identity) if identity.places else None
        self._offered, self.starts = Answer(is_busy=True), 0
        self._guard = Guard(DEADLINE_S)
        self._lock = threading.RLock()
        self._joined = self._closed = self._leading = False
        self._number = 0
        self._last: ReceivedEntry | None = None
        self._unread: deque[ReceivedEntry] = deque(maxlen=entries.KEPT)
        self._outbox: deque[tuple[int, Answer]] = deque(maxlen=1)
        self._answered: Path | None = None
        self._left_before: set[str] = set()
        self._missed: dict[str, int] = {}  # the entry that each silent node did not answer
        self._beat, self._beat_read, self._leader_lived = b"", 0.0, 0.0
        self._quick_s = max(QUICK_POLL_S, identity.size / POLLS_PER_S)
        self._poll_s = IDLE_POLL_S
        self._wake = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def obstacle(self) -> str | None:
        """Return why the nodes cannot coordinate through the shared folder (it has no hard links), or None."""
        with contextlib.suppress(OSError):
            if reason := self._guard(why_no_hard_links, self._folder.parent.parent):
                return f"the run folder has no hard links ({reason}), so each node will report alone and none restart"
        return None

    def listen(self, every_s: float) -> None:
        """Set how often the log is polled for new entries."""
        before, self._poll_s = self._poll_s, min(max(every_s, self._quick_s), IDLE_POLL_S)
        if self._poll_s < before / 2:
            self._wake.set()

    def news(self) -> Iterator[ReceivedEntry]:
        while self._unread:
            yield self._unread.popleft()

    def answer(self, asked: ReceivedEntry, answer: Answer) -> None:
        answer.asked_at = asked.at
        self._outbox.append((asked.number, answer))
        self._wake.set()

    @property
    def standing(self) -> Answer:
        """What this node says to each `End` and `RollCall`, whatever its supervisor is doing."""
        return replace(self._offered, stands_by=self.stands_by, place=self._place)

    def offer(self, answer: Answer) -> None:
        """Say from now on whether this node is ready, until the next attempt starts."""
        self._offered = answer
        self._answer_by_itself()
        self.listen(0)

    def _answer_by_itself(self) -> None:
        if (last := self._last) and isinstance(last.entry, End | RollCall) and self.in_session and not self._leading:
            self.answer(last, self.standing)

    def catch_up(self) -> None:
        with self._lock:
            self._join()
            self._catch_up()

    def may_lead(self) -> bool:
        return (self._leading and not self._unread) or self.lead_is_free()

    @property
    def in_session(self) -> bool:
        return self._last is not None and not frees_lead(self._last.entry)

    def lead_is_free(self) -> bool:
        """Return whether this node may lead a diagnosis: it has read every message, and no live node leads one."""
        if self._unread or self._leading or not self.in_session:
            return not self._unread
        now = time.monotonic()
        if now - self._beat_read > LEASE_S / 2:
            with contextlib.suppress(FileNotFoundError):
                self._guard(listing, self._folder)
                beat = self._guard((self._folder / "beat").read_bytes)
                if beat != self._beat:
                    self._beat, self._leader_lived = beat, time.monotonic()
            self._beat_read = now
        return self._beat_read - self._leader_lived > LEASE_S

    def post(self, entry: AnyEntry) -> None:
        """Append a message to the nodes' shared log, as their leader. Raise LostLead if another node wrote first."""
        with self._lock:
            self._leading = False
            self._join()
            began, entry.by, entry.starts = time.time(), self.identity.node, self.starts
            if self._unread or not self._guard(entries.append, self._log, self._number + 1, entry):
                self._catch_up()
                raise LostLead
            self._number += 1
            self._last, self._leading = ReceivedEntry(self._number, entry, began), not frees_lead(entry)
            self._take_in(entry)
            if isinstance(entry, Start | End) and frees_lead(entry):
                with contextlib.suppress(OSError):
                    self._guard(self._clear_away, entry)
        self._wake.set()

    def _clear_away(self, entry: Start | End) -> None:
        """Remove the traces of the nodes that have no place any more, since a lost one cannot."""
        roster = entry.places if isinstance(entry, Start) else {}
        gone = [self._members / node for node in listing(self._members) if node not in roster]
        gone += [self._left / name for name in (listing(self._left) if roster else ())]
        if self._claims:
            gone += [self._claims / each for each in listing(self._claims) if int(each) not in roster.values()]
        for path in gone:
            path.unlink(missing_ok=True)

    def _take_in(self, entry: AnyEntry) -> None:
        """Follow what an entry means for this node's place."""
        node, has_missed, self.starts = self.identity.node, entry.starts > self.starts, starts_after(entry)
        if isinstance(entry, Start) and entry.go:
            self.stands_by = self.is_barred = node not in entry.places
            self._place, self._offered = entry.places.get(node), Answer(is_busy=True)
            if not self.stands_by:
                with contextlib.suppress(OSError):
                    self._guard(self._take_place)
        elif has_missed:
            self.stands_by, self.is_barred, self._place = True, True, None
        elif isinstance(entry, End) and node in entry.lost:
            self.is_barred = True

    def others(self) -> set[str]:
        """Return the other nodes that have joined and not left. One that was killed is still among them."""
        return set(self._guard(listing, self._members)) - {self.identity.node}

    def gather(self, nodes: Collection[str], seconds: float, take: Callable[[str, Answer], object]) -> Iterator[float]:
        """Pass each node's answer to this node's last message to `take`, and yield the seconds between polls."""
        assert self._last
        asked, waiting, began = self._last, set(nodes), time.monotonic()
        next_check = began + SILENT_AGAIN_S
        while waiting:
            if not self._leading:
                raise LostLead
            now = time.monotonic()
            files = [name.rpartition("~") for name in self._guard(listing, self._answers)]
            seen_at = time.time()
            latest = {node: int(number) for node, _, number in sorted(files, key=lambda parts: int(parts[2]))}
            self._missed = {node: number for node, number in self._missed.items() if latest.get(node, 0) < number}
            ready = [node for node in waiting if latest.get(node) == asked.number]
            for node, answer in self._read({node: self._answers / f"{node}~{asked.number}" for node in ready}):
                self.ahead_s[node] = _ahead_s(asked.at, answer, seen_at)
                take(node, answer)
            waiting.difference_update(ready)
            if now > began + seconds:
                self._missed |= dict.fromkeys(waiting, asked.number)
                return
            if waiting and now > next_check:
                waiting, next_check = (waiting & self.others()) - self._missed.keys(), now + SILENT_AGAIN_S
            if waiting:
                yield max(GATHER_POLL_S, len(files) / 10_000)

    def answers(self, but: Collection[str]) -> dict[str, Answer]:
        """Return what any nodes but these have answered to this node's last message so far."""
        if not (self._leading and self._last):
            raise LostLead
        files = (name.rpartition("~") for name in self._guard(listing, self._answers))
        new = [node for node, _, number in files if int(number) == self._last.number and node not in but]
        return dict(self._read({node: self._answers / f"{node}~{self._last.number}" for node in new}))

    def note_silent(self, nodes: Collection[str]) -> None:
        """Wait only briefly for these nodes, until they are heard of again."""
        self._missed |= dict.fromkeys(nodes, self._number + 1)

    def has_farewells(self) -> bool:
        return bool(set(self._guard(listing, self._left)) - self._left_before)

    def farewells(self) -> dict[str, Answer]:
        """Return the final message, with its evidence, of each node whose supervisor has exited, keyed by node."""
        names = set(self._guard(listing, self._left)) - self._left_before
        found = dict(self._read({name.rpartition("~")[0]: self._left / name for name in names}))
        for node, answer in found.items():
            self.ahead_s.setdefault(node, max(0.0, answer.sent_at - time.time()))
        return found

    def leave(self, farewell: Answer) -> None:
        """Leave the job, with a last answer for the other nodes. Only the first call counts, and it does not raise."""
        if self._closed:
            return
        self._closed, farewell.sent_at = True, time.time()
        self._wake.set()
        with self._lock, contextlib.suppress(OSError):
            self._join()
            own = [self._answered]
            if not self.stands_by:
                path = self._left / f"{self.identity.node}~{os.urandom(4).hex()}"
                self._guard(write_atomically, path, msgspec.json.encode(farewell))
                own += [self._members / self.identity.node, self._claims and self._claims / str(self._place)]
            for each in filter(None, own):
                self._guard(each.unlink, True)

    def _read(self, paths: dict[str, Path]) -> Iterator[tuple[str, Answer]]:
        nodes = list(paths)
        for first in range(0, len(nodes), FILES_PER_CALL):
            yield from self._guard(_read_answers, {node: paths[node] for node in nodes[first : first + FILES_PER_CALL]})

    def poll(self) -> None:
        """Read new entries, and send what is due. The log's own thread calls this."""
        with contextlib.suppress(OSError, ValueError), self._lock:
            if not self._closed:
                self._join()
                self._send()
                self._catch_up()
                self._show_life()

    def _follow(self) -> None:
        while not self._closed:
            self._wake.clear()
            self.poll()
            # A leader that has died leaves its session open, and must not keep everyone polling.
            busy = self.in_session and self._last is not None and time.time() - self._last.at < 6 * LEASE_S
            self._wake.wait(BEAT_S if self._leading else self._quick_s if busy else self._poll_s)

    def _join(self) -> None:
        if not self._joined:
            self._guard(self._register)
            self._joined = True

    def _register(self) -> None:
        for folder in (self._folder.parent, self._folder, self._log, self._members, self._answers, self._left):
            folder.mkdir(0o700, exist_ok=True)
        if not self.identity.launch_is_new:  # whatever is here already may be an earlier launch's
            self._number, self._left_before = entries.last_number(self._log), set(listing(self._left))
            for number, entry in entries.read_after(self._log, self._number - 1)[:1]:  # or that of one under way
                self._last, self.starts = ReceivedEntry(number, entry, time.time()), starts_after(entry)
                self._leader_lived = time.monotonic()
            for name in self._left_before:
                if name.rpartition("~")[0] == self.identity.node:
                    (self._left / name).unlink(missing_ok=True)
        if not self.stands_by:
            self._take_place()

    def _take_place(self) -> None:
        (self._members / self.identity.node).touch(0o600)
        if self._claims and self._place is not None:
            (self._claims / str(self._place)).touch(0o600)

    def _catch_up(self) -> None:
        for number, entry in self._guard(entries.read_after, self._log, self._number):
            self._number, self._last, self._leading = number, ReceivedEntry(number, entry, time.time()), False
            self._leader_lived = time.monotonic()
            self._take_in(entry)
            self._unread.append(self._last)
            self._answer_by_itself()

    def _send(self) -> None:
        if self._outbox:
            number, answer = self._outbox.pop()
            before, self._answered = self._answered, self._answers / f"{self.identity.node}~{number}"
            answer.sent_at = time.time()
            self._guard(write_atomically, self._answered, msgspec.json.encode(answer))
            if before and before != self._answered:
                self._guard(before.unlink, True)

    def _show_life(self) -> None:
        if self._leading and self._last and abs(time.time() - self._last.at) > BEAT_S / 2:
            self._guard(write_atomically, self._folder / "beat", os.urandom(8))


def _read_answers(paths: dict[str, Path]) -> list[tuple[str, Answer]]:
    found = []
    for node, path in paths.items():
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):  # either way, that node has not answered
            found.append((node, _decode_answer(path.read_bytes())))
    return found


def _ahead_s(asked_at: float, answer: Answer, seen_at: float) -> float:
    """Estimate how far another node's clock is ahead of ours, from the times of a request and its answer.

    Clocks that may agree are taken to: a time service does better than this. Otherwise the bound from the answer is
    the tighter one, since we poll for answers faster than others poll for questions.
    """
    least, most = answer.sent_at - seen_at, answer.asked_at - asked_at
    return 0.0 if least <= 0 <= most else least
