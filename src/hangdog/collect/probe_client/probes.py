"""The supervisor's side of the probe: the folder that injects it, the pages it writes, and requests to it."""

import compileall
import contextlib
import fcntl
import marshal
import os
import shutil
import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from ...probe import wire
from ..kernel import procfs

BOOT = "boot"
PROBE_VARIABLE = "HANGDOG_PROBE"  # the same folder as on PYTHONPATH, for `hangdog.pth`
LONGEST_NOTES = 1 << 20
FAILED_KEPT, FINISHED_KEPT = 48, 8
MOST_PIDS = 1 << 22
ABANDONED_AFTER_S = 3600
DEATH_NOTICED_S = 0.2  # a process may end of the request itself, as when it is let take a TERM

Message = dict[str, Any]


class Page:
    """What one process has written of itself. It stays readable after the process has gone."""

    def __init__(self, pid: int, path: str) -> None:
        self.pid = pid
        self.counters: Sequence[int] = [0] * (wire.COUNTER_BYTES // 8)
        self.notes: Message = {}
        self.gone_at: float | None = None
        self.dump = ""  # faulthandler's last words
        self._fd = os.open(path, os.O_RDONLY)
        self.inode = os.fstat(self._fd).st_ino
        self._revision = 0

    @cached_property
    def _dump_path(self) -> str:
        return os.readlink(f"/proc/self/fd/{self._fd}").rpartition(wire.PAGE)[0] + wire.DUMP

    @property
    def progress(self) -> int:
        """A number that grows with every step, batch and mark."""
        return self.counters[wire.STEPS] + self.counters[wire.BATCHES] + self.counters[wire.MARKS]

    @property
    def is_attended(self) -> bool:
        """Whether the probe's thread runs. An exec of another program ends it, and leaves the page."""
        return os.path.exists(f"/proc/{self.pid}/task/{self.counters[wire.HELPER_TID]}")

    def has_dump_file(self) -> bool | None:
        """Whether the number that faulthandler writes to still leads to our file. None if we may not look."""
        try:
            return os.readlink(f"/proc/{self.pid}/fd/{self.counters[wire.DUMP_FD]}") == self._dump_path
        except FileNotFoundError:
            return False
        except OSError:
            return None

    def refresh(self, alive: bool = True) -> None:
        """Read the counters again, and the notes if they have changed."""
        data = os.pread(self._fd, wire.COUNTER_BYTES, 0)
        if len(data) == wire.COUNTER_BYTES:
            self.counters = memoryview(data).cast("q")
        revision = self.counters[wire.NOTES_REVISION]
        # A note is counted before it is written, and a read can meet a write halfway: agree twice, or try again later.
        if revision != self._revision and (notes := self._read_notes()) and (not alive or notes == self._read_notes()):
            with contextlib.suppress(ValueError, EOFError, TypeError):
                self.notes = marshal.loads(notes)
                self._revision = self.notes["revision"]

    def _read_notes(self) -> bytes:
        length = int.from_bytes(os.pread(self._fd, 4, wire.COUNTER_BYTES), "little")
        return os.pread(self._fd, min(length, LONGEST_NOTES), wire.COUNTER_BYTES + 4)

    def close(self) -> None:
        os.close(self._fd)


class Probes:
    """The probes that report to one folder. Only the folder's owner clears away the files of the dead."""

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
        """The pages of processes that have gone: every rank's, and the latest of the others."""
        return [*self._finished, *self._failed, *self._ranks.values()]

    def refresh(self) -> None:
        """Bring every page up to date, and notice the processes that have come or gone."""
        for pid, page in list(self.pages.items()):
            has_dump_file = page.has_dump_file()
            alive = has_dump_file or procfs.exists(pid)
            page.refresh(alive)
            self.saved |= page.counters[wire.SAVES] > 0
            if not alive:
                self._retire(self.pages.pop(pid))
            elif has_dump_file is False and page.counters[wire.DUMP_FD] and page.is_attended:
                self._ask_to_mend(pid)
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            for entry in entries:
                if entry.name.endswith(wire.PAGE):
                    self._adopt(entry)

    def _ask_to_mend(self, pid: int) -> None:
        """Wake a probe whose descriptors the job has closed, without waiting for it."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            request = marshal.dumps({"ask": "mend"}, wire.MARSHAL_VERSION)
            channel.sendto(request, socket.MSG_DONTWAIT, self.file(pid, wire.SOCKET))

    def _adopt(self, entry: os.DirEntry[str]) -> None:
        """Start to follow a page, unless we do already."""
        pid = int(entry.name.removesuffix(wire.PAGE))
        known = self.pages.get(pid)
        if known and known.inode == entry.inode():
            return
        with contextlib.suppress(FileNotFoundError):
            page = Page(pid, entry.path)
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
        """Keep what is worth keeping of a process that has gone."""
        page.close()
        page.gone_at = time.time()
        self.past_progress += page.progress
        page.dump = self.read_dump(page.pid)
        if "rank" in page.notes:
            self._ranks[page.notes["rank"]] = page
        elif page.notes.get("errors") or page.notes.get("code") or "ended" not in page.notes:
            self._failed.append(page)
        else:
            self._finished.append(page)
        if self._owner:
            for suffix in (wire.PAGE, wire.SOCKET, wire.DUMP):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.file(page.pid, suffix))

    def has_seen(self, pid: int) -> bool:
        """Whether a process with this pid has ever had a page."""
        return pid < MOST_PIDS and bool(self._seen[pid // 8] >> pid % 8 & 1)

    def close(self) -> None:
        while self.pages:
            self.pages.popitem()[1].close()

    def file(self, pid: int, suffix: str) -> str:
        """The path of a process's file. Not a Path: building those was a third of the supervisor's work."""
        return f"{self._prefix}{pid}{suffix}"

    def read_dump(self, pid: int) -> str:
        """What faulthandler has printed in that process; empty if nothing."""
        try:
            with open(self.file(pid, wire.DUMP), "rb", buffering=0) as dump:
                return dump.read(1 << 16).decode(errors="replace")
        except OSError:
            return ""

    def ask(self, requests: Mapping[int, Message], deadline_s: float) -> dict[int, Message | None]:
        """Each process's answer to its request, all asked at once.

        None for one that died or did not answer in time, and no entry for one without a probe that listens.
        """
        answers: dict[int, Message | None] = {}
        with self._reply_socket() as channel:
            channel.setblocking(False)
            for pid, request in requests.items():
                try:
                    channel.sendto(marshal.dumps(request, wire.MARSHAL_VERSION), self.file(pid, wire.SOCKET))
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
    def _reply_socket(self) -> Iterator[socket.socket]:
        """A socket at a new address, so that a late answer is never taken for a fresh one."""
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


@contextlib.contextmanager
def probe_folder(remedies: Sequence[str] = ()) -> Iterator[Probes]:
    """A private folder with a copy of the probe, which an upgrade during a long job cannot change."""
    # In memory if possible: a counter on a busy disk stalls its writer at each write-back.
    roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 8 << 20
    folder = Path(tempfile.mkdtemp(prefix="hangdog-probe-", dir="/dev/shm" if roomy else "/tmp"))
    _clear_abandoned(folder.parent)
    probes = Probes(folder, owner=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(probes.close)
        guard = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, guard)
        fcntl.flock(guard, fcntl.LOCK_SH)  # systemd-tmpfiles leaves a locked folder alone
        _copy_probe(folder / BOOT, remedies)
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(str(folder / wire.SUPERVISOR))
        yield probes


def _clear_abandoned(parent: Path) -> None:
    """Remove the folders of supervisors that were killed."""
    for folder in parent.glob("hangdog-probe-*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            guard = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, guard)
            fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(guard)
            in_use = any(procfs.exists(page.stem) for page in folder.glob(f"*{wire.PAGE}"))
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > ABANDONED_AFTER_S and not in_use:
                shutil.rmtree(folder)


def _copy_probe(boot: Path, remedies: Sequence[str]) -> None:
    ours, package = Path(wire.__file__).parent.parent, boot / "_hangdog"
    for name in ("probe", "remedy") if remedies else ("probe",):
        shutil.copytree(ours / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "probe" / "sitecustomize.py").rename(boot / "sitecustomize.py")
    (package / "__init__.py").touch()
    compileall.compile_dir(boot, quiet=2)  # a job on another Python version compiles its own, once
    if remedies:
        (package / "remedies").write_text(" ".join(remedies))
        (package / "began").write_text(str(psutil.Process().create_time()))  # tells this run's checkpoints from others


def injecting(probes: Probes, environment: Mapping[str, str]) -> dict[str, str]:
    """The environment in which every Python process starts the probe."""
    boot = str(probes.folder / BOOT)
    path = os.pathsep.join(filter(None, (boot, environment.get("PYTHONPATH"))))
    return {**environment, "PYTHONPATH": path, PROBE_VARIABLE: boot}
