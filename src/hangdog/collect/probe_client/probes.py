"""The supervisor's side of the probe: the pages that it writes, and requests to it."""

import contextlib
import marshal
import os
import resource
import socket
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...probe import wire
from ..kernel import procfs

FAILED_KEPT, FINISHED_KEPT = 48, 8
MOST_PIDS = 1 << 22
USUAL_NOTES_BYTES, LONGEST_DUMP = 4096, 1 << 16
TIGHT_ADDRESS_SPACE = 4 << 30
DEATH_NOTICED_S = 0.2  # a process may end of the request itself, as when it is let take a TERM

Message = dict[str, Any]  # a probe's answer, or a part of one

_NO_COUNTS = (0,) * (wire.COUNTER_BYTES // 8)


class Page:
    """Reads the status file in which a job's process publishes its counters and errors, even after it has exited."""

    def __init__(self, pid: int, path: str, inode: int = 0) -> None:
        self.pid = pid
        self.counters: Sequence[int] = _NO_COUNTS
        self.notes: wire.Notes = {}
        self.gone_at: float | None = None
        self.last_answer: Message = {}  # of a rank that has gone
        self._path = path
        self._fd: int | None = os.open(path, os.O_RDONLY)
        self.inode = inode
        self._revision = 0
        self._last_dump = ""

    @property
    def progress(self) -> int:
        """A number that grows with every step, batch and mark."""
        return self.counters[wire.STEPS] + self.counters[wire.BATCHES] + self.counters[wire.MARKS]

    @property
    def is_attended(self) -> bool:
        """Return whether hangdog's thread still runs in the process. An exec ends it, and leaves the status file."""
        return os.path.exists(f"/proc/{self.pid}/task/{self.counters[wire.HELPER_TID]}")

    @property
    def must_not_be_asked(self) -> bool:
        """Return whether the process's RLIMIT_AS is too tight to risk the 64 MiB malloc arena that a query takes.

        A training process is always queried: torch's own threads take many such arenas.
        """
        try:
            return not self.progress and 0 <= resource.prlimit(self.pid, resource.RLIMIT_AS)[0] < TIGHT_ADDRESS_SPACE
        except OSError:
            return False

    def has_dump_file(self) -> bool | None:
        """Return whether the process's faulthandler still writes to this status file. None if /proc denies access."""
        try:
            return os.readlink(f"/proc/{self.pid}/fd/{self.counters[wire.DUMP_FD]}").startswith(self._path)
        except FileNotFoundError:
            return False
        except OSError:
            return None

    def refresh(self, alive: bool = True) -> None:
        """Re-read the status file's counters, and its other data, such as rank and errors, if that has changed."""
        data = self._read(0, wire.COUNTER_BYTES)
        if len(data) == wire.COUNTER_BYTES:
            self.counters = memoryview(data).cast("q")
        revision = self.counters[wire.NOTES_REVISION]
        # A note is counted before it is written, and a read can meet a write halfway: agree twice, or try again later.
        if revision != self._revision and (notes := self._read_notes()) and (not alive or notes == self._read_notes()):
            try:
                self.notes = marshal.loads(notes)
                self._revision = self.notes["revision"]
            except (ValueError, EOFError, TypeError):
                return

    def _read_notes(self) -> bytes:
        data = self._read(wire.COUNTER_BYTES, USUAL_NOTES_BYTES)
        end = min(4 + int.from_bytes(data[:4], "little"), wire.DUMP_OFFSET)
        return (data if end <= len(data) else self._read(wire.COUNTER_BYTES, end))[4:end]

    def read_dump(self) -> str:
        """Return what faulthandler printed in this process at a fatal signal, even after the file is closed."""
        self._last_dump = self._read(wire.DUMP_OFFSET, LONGEST_DUMP).decode(errors="replace") or self._last_dump
        return self._last_dump

    def _read(self, offset: int, size: int) -> bytes:
        return b"" if self._fd is None else os.pread(self._fd, size, offset)

    def close(self) -> None:
        closing, self._fd = self._fd, None
        if closing is not None:
            os.close(closing)


class Probes:
    """Tracks and queries the job's processes that run hangdog's probe, through their files and sockets in one folder.

    Only the folder's owner deletes the files of exited processes.
    """

    def __init__(self, folder: Path, owner: bool = False) -> None:
        self.folder = folder
        self.pages: dict[int, Page] = {}
        self.saved = False  # some process has called torch.save
        self.past_progress = 0  # of the processes that have gone
        self._owner = owner
        self._prefix = f"{folder}/"
        self._seen = bytearray(MOST_PIDS // 8)  # a bit each, so that a month of short-lived workers costs no more
        self._ranks: dict[int, Page] = {}
        self._failed: deque[Page] = deque(maxlen=FAILED_KEPT)
        self._finished: deque[Page] = deque(maxlen=FINISHED_KEPT)

    @property
    def departed(self) -> list[Page]:
        """Return the last status of exited processes: every rank, and the most recent of the others."""
        return [*self._finished, *self._failed, *self._ranks.values()]

    def refresh(self) -> None:
        """Re-read every process's status file, and notice the processes that have started or exited."""
        for pid, page in list(self.pages.items()):
            has_dump_file = page.has_dump_file()
            alive = has_dump_file or procfs.exists(pid)
            page.refresh(alive)
            self.saved |= page.counters[wire.SAVES] > 0
            if not alive:
                self._retire(self.pages.pop(pid))
            elif has_dump_file is False and page.counters[wire.DUMP_FD] and page.is_attended:
                self._ask_to_mend(page)
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            for entry in entries:
                if entry.name.endswith(wire.PAGE):
                    self._adopt(entry)

    def _ask_to_mend(self, page: Page) -> None:
        """Ask hangdog's thread in a process to reopen file descriptors that the job closed, without waiting."""
        if page.must_not_be_asked:
            return
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            request = wire.encode({"ask": "mend"})
            channel.sendto(request, socket.MSG_DONTWAIT, self.file(page.pid, wire.SOCKET))

    def _adopt(self, entry: os.DirEntry[str]) -> None:
        """Start tracking the process whose status file is `entry`, unless it is tracked already."""
        pid = int(entry.name.removesuffix(wire.PAGE))
        known = self.pages.get(pid)
        if known and known.inode == entry.inode():
            return
        try:
            page = Page(pid, entry.path, entry.inode())
        except FileNotFoundError:
            return
        self._seen[pid // 8] |= 1 << pid % 8
        if known:  # the process has exec'd another Python
            self.pages.pop(pid).close()
        alive = procfs.exists(pid)
        page.refresh(alive)
        if alive:
            self.pages[pid] = page
        else:
            self._retire(page)

    def _retire(self, page: Page) -> None:
        """Close an exited process's status file, and keep its last counters, errors and crash dump in memory."""
        if "code" not in page.notes:  # a worker that has noted its exit status did not crash
            page.read_dump()
        page.close()
        page.gone_at = time.time()
        self.past_progress += page.progress
        if "rank" in page.notes:
            self._ranks[page.notes["rank"]] = page
            page.last_answer = self.groups_at_exit(page.pid)
        elif page.notes.get("errors") or page.notes.get("code") or "ended" not in page.notes:
            self._failed.append(page)
        else:
            self._finished.append(page)
        if self._owner:
            for suffix in (wire.PAGE, wire.SOCKET, wire.RECORDER):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.file(page.pid, suffix))

    def groups_at_exit(self, pid: int) -> Message:
        """Return what a rank wrote of its process groups as it ended them or its Python, or nothing."""
        try:
            told: Message = marshal.loads(Path(self.file(pid, wire.RECORDER)).read_bytes())
        except (OSError, ValueError, EOFError):
            return {}
        return told

    def has_seen(self, pid: int) -> bool:
        """Return whether a process with this pid has ever written a status file in this folder."""
        return pid < MOST_PIDS and bool(self._seen[pid // 8] >> pid % 8 & 1)

    def close(self) -> None:
        while self.pages:
            self.pages.popitem()[1].close()

    def file(self, pid: int, suffix: str) -> str:
        """Return the path of a process's status file or socket as a str, since a Path took a third of our CPU time."""
        return f"{self._prefix}{pid}{suffix}"

    def ask(self, requests: Mapping[int, wire.Request], deadline_s: float) -> dict[int, Message | None]:
        """Send each process its request, all at once, and return the answers by pid.

        The answer is None for one that died or was too slow. One without a probe that listens has no entry.
        """
        answers: dict[int, Message | None] = {}
        with self.reply_socket() as channel:
            channel.setblocking(False)
            for pid, request in requests.items():
                if pid in self.pages and self.pages[pid].must_not_be_asked:
                    continue
                try:
                    channel.sendto(wire.encode(request), self.file(pid, wire.SOCKET))
                except BlockingIOError:  # earlier requests are still unread
                    pass
                except OSError:
                    continue
                answers[pid] = None
            parts = {pid: bytearray() for pid in answers}
            deadline = time.monotonic() + deadline_s
            while parts and (left := deadline - time.monotonic()) > 0:
                channel.settimeout(min(left, DEATH_NOTICED_S))
                try:
                    chunk, sender = channel.recvfrom(wire.CHUNK)
                except TimeoutError:
                    if any(map(_lives, parts)):
                        continue
                    break
                pid = int(Path(sender).stem)
                parts[pid] += chunk
                if len(chunk) < wire.CHUNK:
                    answers[pid] = marshal.loads(parts.pop(pid))
        return answers

    @contextlib.contextmanager
    def reply_socket(self) -> Iterator[socket.socket]:
        """Bind a socket at a new address, so that a late answer is never taken for a fresh one."""
        address = self.folder / f"reply-{os.urandom(6).hex()}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            with contextlib.suppress(FileNotFoundError):  # the folder was cleared away, and the probes' sockets with it
                channel.bind(str(address))
            try:
                yield channel
            finally:
                address.unlink(missing_ok=True)


def _lives(pid: int) -> bool:
    main = procfs.read_stat(f"/proc/{pid}")
    return main is not None and main.state != "Z"
