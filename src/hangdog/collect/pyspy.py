"""Reads stacks from outside a process. Only native frames need it paused: for all else, its memory is read."""

import contextlib
import itertools
import os
import re
import shutil
import struct
import subprocess
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path

import msgspec

from ..libraries import launchers, torch_core, torch_data
from ..model.base import Frame, Stack
from ..probe import wire
from .secrets import scrub

DUMP_S, NATIVE_S = 2.0, 3.0
ATTEMPTS = 3  # a running thread can change its frames under the reader
SAMPLES_PER_S = 200
MOST_STACKS = 48
MOST_NATIVE_FRAMES = 24
MOST_DIMENSIONS = 8
_SAMPLED_FRAME = re.compile(r"(.+?) \((.+):(\d+)\)")
_RANK_VARIABLES = (
    *launchers.RANK_NAMES,
    *launchers.WORLD_SIZE_NAMES,
    torch_core.RANK_ARGUMENT,
    torch_core.RANKS_ARGUMENT,
)


class Unreadable(Exception):
    """Raised when py-spy gives no stacks. `denied` is true if it lacked the right to trace the process."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.denied = bool(re.search(r"(?i)permission denied|not permitted", reason))
        self.brief = "permission was denied (ptrace)" if self.denied else reason


class _Variable(msgspec.Struct):
    name: str
    repr: str | None = None
    addr: int = 0
    arg: bool = False


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    module: str | None = None  # the shared object, for a native frame
    locals: list[_Variable] | None = None

    @property
    def place(self) -> Frame:
        return _frame(self.name, self.filename, self.line)


class SpiedThread(msgspec.Struct):
    """One thread of `py-spy dump --json`."""

    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None  # before Python 3.11, not without pausing the process
    owns_gil: bool = False

    @property
    def is_the_probes(self) -> bool:
        return bool(self.frames) and self.frames[-1].filename.endswith(f"{wire.PACKAGE}probe/server.py")

    @property
    def name(self) -> str:
        return scrub(self.thread_name or "")

    @property
    def stack(self) -> Stack:
        return tuple(each.place for each in self.frames if wire.PACKAGE not in each.filename)

    @property
    def sample(self) -> int | None:
        """Return the index that a DataLoader has asked its dataset for, from a dump with variables."""
        inward = itertools.dropwhile(lambda each: each.place not in torch_data.FETCHER, reversed(self.frames))
        own = (each for each in inward if each.place.function == "__getitem__" and "/torch/" not in each.filename)
        arguments = [each.repr or "" for frame in itertools.islice(own, 1) for each in frame.locals or () if each.arg]
        return int(arguments[1]) if arguments[1:] and arguments[1].isdecimal() else None

    def arrays(self, pid: int, where: tuple[str, str], names: list[str]) -> dict[str, str]:
        """Return the type, and the shape if it can be read, of the named tensors and arrays in a file's function."""
        frame = next((each for each in self.frames if (each.filename, each.place.function) == where), None)
        variables = (each for each in (frame and frame.locals) or () if each.name in names)
        return {each.name: shape for each in variables if (shape := _shape(pid, each))}


def _shape(pid: int, variable: _Variable) -> str:
    """Return `Tensor` for a tensor, and an array's shape from the fields that NumPy's ABI fixes, or else ""."""
    kind = (variable.repr or "").partition(" at 0x")[0]
    if kind != "<numpy.ndarray":
        return "Tensor" if kind == "<Tensor" else ""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            count, sizes = struct.unpack("24xiP", os.pread(memory.fileno(), 40, variable.addr))
            if 0 < count <= MOST_DIMENSIONS:
                return f"ndarray {list(struct.unpack(f'{count}q', os.pread(memory.fileno(), 8 * count, sizes)))}"
    except (OSError, OverflowError, struct.error):
        pass
    return "ndarray"


def dump(pid: int, *flags: str) -> list[SpiedThread]:
    """Return every Python thread of a process. Raises Unreadable."""
    for _ in range(ATTEMPTS - 1):
        try:
            return _dump(pid, ("--nonblocking", *flags), DUMP_S)
        except Unreadable as error:
            if error.denied or isinstance(error.__cause__, subprocess.TimeoutExpired):
                raise
    return _dump(pid, ("--nonblocking", *flags), DUMP_S)


def native_stacks(pid: int) -> dict[int, Stack]:
    """Pause a process, and return the native frames inside each thread's innermost line, by tid. Raises Unreadable."""
    found = {}
    for thread in _dump(pid, ("--native",), NATIVE_S):
        native = itertools.takewhile(lambda each: each.module, thread.frames[:MOST_NATIVE_FRAMES])
        named = ((each.module or "", "" if each.name.startswith("0x") else each.name) for each in native)
        found[thread.os_thread_id or 0] = tuple(Frame(file, 0, name[:120]) for file, name in named)
    return found


def variables(pid: int) -> dict[int, list[tuple[Frame, dict[str, str]]]]:
    """Return each thread's frames with their variables as text, by ident. Those are never to be stored."""
    return {
        thread.thread_id: [
            (frame.place, {each.name: scrub(each.repr or "") for each in frame.locals or ()}) for frame in thread.frames
        ]
        for thread in dump(pid, "--locals")
    }


def rank_variables(pid: int) -> list[tuple[Frame, dict[str, int]]]:
    """Return the main thread's frames, each with only those variables that may be a rank or a world size."""
    threads = dump(pid, "--locals")
    main = next((each for each in threads if each.os_thread_id == pid or each.thread_name == "MainThread"), None)
    frames = main.frames if main else []
    return [(each.place, _rank_values(each)) for each in frames]


def _rank_values(frame: _Frame) -> dict[str, int]:
    shown = {variable.name: variable.repr or "" for variable in frame.locals or ()}
    return {name: int(text) for name, text in shown.items() if name in _RANK_VARIABLES and text.isdecimal()}


def sample(pid: int, seconds: int) -> tuple[Stack, ...]:
    """Return the stacks in which the main thread was seen during that time, the most frequent first."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "samples"
        flags = ["--idle", "--threads", "--format=raw", f"--rate={SAMPLES_PER_S}", f"--duration={seconds}"]
        with contextlib.suppress(Unreadable):
            _run("record", pid, ("--nonblocking", *flags, f"--output={output}"), seconds + DUMP_S)
        lines = output.read_text(errors="replace").splitlines() if output.exists() else []
    counts: Counter[Stack] = Counter()
    for line in lines:
        path, _, count = line.rpartition(" ")
        thread, *frames = path.split(";")
        found = [_SAMPLED_FRAME.fullmatch(frame) for frame in reversed(frames)]
        if count.isdecimal() and found and all(found) and (f"({pid})" in thread or thread.endswith("MainThread")):
            counts[tuple(_frame(each[1], each[2], int(each[3])) for each in found if each)] += int(count)
    return tuple(stack for stack, _ in counts.most_common(MOST_STACKS))


def _frame(function: str, file: str, line: int) -> Frame:
    return Frame(file, line, function.rpartition(".")[2])  # py-spy puts the class in front


def _dump(pid: int, flags: tuple[str, ...], seconds: float) -> list[SpiedThread]:
    try:
        threads = msgspec.json.decode(_run("dump", pid, ("--json", *flags), seconds), type=list[SpiedThread])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Unreadable("py-spy's output was not understood") from error
    return [thread for thread in threads if not thread.is_the_probes]


def _run(command: str, pid: int, flags: tuple[str, ...], seconds: float) -> bytes:
    """Run py-spy on a process and return its output. Raise Unreadable with its complaint if it fails."""
    # Beside our Python first: under sudo or pipx, that folder is not on PATH.
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    try:
        done = subprocess.run(
            [program, command, "--full-filenames", f"--pid={pid}", *flags],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        raise Unreadable(f"py-spy did not answer within {seconds:g} s") from error
    except OSError as error:
        raise Unreadable(f"py-spy could not be started: {error.strerror}") from error
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("Stack backtrace")[0]
        raise Unreadable(scrub(" ".join(said.removeprefix("Error:").split()))[:200])
    return done.stdout
