"""Measures signs that a thread does useful work while the job takes no steps.

Work gets further: a bar or a number in the output counts up, a file grows, or more of one is read. A retry only
repeats itself, so each is measured against the furthest that it has come in this quiet. CPU time is no sign,
since an endless loop uses it too. Whose work matters is for `diagnose.work` to say.
"""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ...deadline import within
from ...model.evidence import Snapshot
from ...model.threads import Work, WorkSign
from ..kernel import procfs
from ..probe_client.probes import Probes
from .output_novelty import OutputNovelty, complains

ANSWER_S = 0.3
READ_S = 1.0
TAIL_BYTES = 4000
PLENTY_BYTES = 1 << 20
MOST_FILES = 20_000

_LOG = re.compile(r"(?i)(?:^|[/_.-])(?:logs?|out|err|stdout|stderr)(?:\.\d+|\.txt|\.jsonl?)?$")
_NO_DATA = re.compile(r"^/(?:dev|proc|sys)/|/hangdog-probe-|tfevents|\.wandb$")
_RANDOM_NAME = re.compile(r"(?<=/tmp)\w{8}\b|(?<=/#)\d+")
_DRAWN_BAR = re.compile(r"[^\r\n]*\[\d+:\d\d[^\r\n]*(?:/s|s/\w+)[^\r\n]*")  # the probe judges tqdm by its count

Moved = dict[int, tuple[int, int]]  # by thread: the bytes that it has read, and written


@dataclass
class _Open:
    """Holds the furthest offset in a file that the job has open, and the bytes that each of its threads moved."""

    offset: int = 0
    link: str = ""
    is_output: bool = False
    movers: dict[int, int] = field(default_factory=dict)  # the bytes that their threads have moved that way


@dataclass
class _QuietPeriod:
    """Holds the file offsets, printed output and other activity seen since the job last made progress."""

    life: int
    moved: dict[int, Moved] = field(default_factory=dict)  # by pid
    furthest: dict[tuple[str, bool], int] = field(default_factory=dict)  # by path, and whether it is written
    novelty: dict[int, OutputNovelty] = field(default_factory=lambda: defaultdict(OutputNovelty))
    signs: dict[int, dict[WorkSign, float]] = field(default_factory=lambda: defaultdict(dict))


class WorkMeter:
    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self._seen = _QuietPeriod(life=-1)
        self._limit_s = 0.0

    def sample(self, pids: Collection[int], life: int, limit_s: float) -> None:
        """Record these processes' file I/O, printed output and progress bars.

        A change in the progress count `life` clears the record. Activity older than `limit_s` is not reported.
        """
        first, self._limit_s = life != self._seen.life, limit_s
        if first:
            self._seen = _QuietPeriod(life)
        seen, now = self._seen, time.monotonic()
        heard = self._listen(pids, now)
        for (path, writes), file in self._files(pids, heard).items():
            before = seen.furthest.get((path, writes), 0)
            seen.furthest[path, writes] = max(before, file.offset)
            if not first and (tid := _mover(file.movers, file.offset - before)):
                self._note_file(tid, file, before, writes, now)
        living = {tid for threads in seen.moved.values() for tid in threads}
        for table in (seen.novelty, seen.signs):
            for tid in table.keys() - living:
                del table[tid]
        for key in list(seen.furthest)[:-MOST_FILES]:
            del seen.furthest[key]

    def add_to(self, snapshot: Snapshot, life: int) -> None:
        """Record in each thread of a snapshot how long ago it last read, wrote, printed or moved a progress bar.

        Nothing is recorded if the progress count `life` has changed since the last sample.
        """
        if life != self._seen.life:
            return
        self.sample([process.pid for process in snapshot.processes if not process.exit], life, self._limit_s)
        seen, now = self._seen, time.monotonic()
        for thread in (thread for process in snapshot.processes for thread in process.threads):
            signs = dict(seen.signs.get(thread.tid, {}))
            if thread.tid in seen.novelty and (printed := seen.novelty[thread.tid].last):
                signs["output"] = printed
            thread.work = tuple(Work(sign, now - when) for sign, when in signs.items() if now - when < self._limit_s)

    def _listen(self, pids: Collection[int], now: float) -> set[int]:
        """Fetch each process's recent output and progress-bar updates, and return the pids that could be asked."""
        answers = self._probes.ask({pid: {"ask": "listen"} for pid in pids if pid in self._probes.pages}, ANSWER_S)
        for answer in filter(None, answers.values()):
            for tid, text in answer.get("printed", {}).items():
                self._seen.novelty[tid].read(_DRAWN_BAR.sub("", _whole_lines(text)), now)
            for tid, age_s in answer.get("bars", {}).items():
                self._seen.signs[tid]["bar"] = now - age_s
        return set(answers)

    def _files(self, pids: Collection[int], heard: set[int]) -> dict[tuple[str, bool], _Open]:
        """Return the open files, by (path, is written), of the processes that did any I/O since the last sample."""
        before, self._seen.moved = self._seen.moved, {pid: _moved(pid) for pid in pids}
        files: dict[tuple[str, bool], _Open] = defaultdict(_Open)
        for pid, threads in self._seen.moved.items():
            earlier = before.get(pid, {})
            for fd, path, writes, offset in _offsets(pid) if threads != earlier else ():
                if fd in (1, 2) and pid in heard:
                    continue
                file = files[_RANDOM_NAME.sub("", path), writes]
                if offset >= file.offset:
                    file.offset, file.link = offset, f"/proc/{pid}/fd/{fd}"
                file.is_output |= fd in (1, 2) or _LOG.search(path) is not None
                file.movers |= {tid: each[writes] - earlier.get(tid, (0, 0))[writes] for tid, each in threads.items()}
        return files

    def _note_file(self, tid: int, file: _Open, before: int, writes: bool, now: float) -> None:
        if not writes:
            if not file.is_output:  # to follow a log is to wait
                self._seen.signs[tid]["reading"] = now
            return
        added = b""
        with contextlib.suppress(OSError):
            added = within(READ_S, _tail, file.link, before, file.offset)
        text = added.decode(errors="replace")
        if file.is_output and b"\0" not in added:
            self._seen.novelty[tid].read(_whole_lines(text), now)
        elif not text.strip() or b"\0" in added or not all(map(complains, _whole_lines(text).splitlines() or [""])):
            self._seen.signs[tid]["writing"] = now


def _whole_lines(text: str) -> str:
    """Return the tail of some output without its first line, if it is so long that its start was cut off."""
    return text if len(text) < TAIL_BYTES * 0.9 else "\n".join(text.splitlines()[1:])


def _mover(movers: dict[int, int], gained: int) -> int | None:
    """Return the tid in `movers` (tid: bytes of I/O) that best matches a file's advance of `gained` bytes, or None."""
    able = [tid for tid, moved in movers.items() if gained > 0 and moved >= min(gained / 2, PLENTY_BYTES)]
    return min(able, key=lambda tid: abs(movers[tid] - gained), default=None)


def _moved(pid: int) -> Moved:
    counts = {tid: procfs.read(f"/proc/{pid}/task/{tid}/io") or "" for tid in procfs.thread_ids(pid)}
    found = {tid: re.match(r"rchar: (\d+)\nwchar: (\d+)", text) for tid, text in counts.items()}
    return {tid: (int(match[1]), int(match[2])) if match else (0, 0) for tid, match in found.items()}


def _offsets(pid: int) -> Iterator[tuple[int, str, bool, int]]:
    """Yield, for each file that a process has open, its descriptor, path, whether it is written, and offset."""
    for fd, path in procfs.links(f"/proc/{pid}"):
        if path.startswith("/") and not _NO_DATA.search(path):
            state = re.match(r"pos:\s+(\d+)\nflags:\s+(\d+)", procfs.read(f"/proc/{pid}/fdinfo/{fd}") or "")
            if state and int(state[1]):
                yield fd, path, int(state[2], 8) & os.O_ACCMODE != os.O_RDONLY, int(state[1])


def _tail(link: str, start: int, end: int) -> bytes:
    with open(link, "rb", buffering=0) as file:
        length = min(end - start, TAIL_BYTES)
        return os.pread(file.fileno(), length, end - length)
