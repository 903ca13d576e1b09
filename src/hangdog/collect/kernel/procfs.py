"""Reads what /proc says of a process and its threads. It needs no ptrace, and nothing here wakes the job."""

import os
import re
import signal
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import psutil

from ...model.processes import IO_URING, Descriptor, Exit, Process
from ...model.threads import Reach, Thread
from ...probe import futex, wire
from . import syscalls

_TICKS = os.sysconf("SC_CLK_TCK")
# Python and torch catch these in any job, to end it or to print its stacks. The C library keeps two for itself.
_USUALLY_CAUGHT = {signal.SIGINT, signal.SIGTERM, signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL}
_USUALLY_CAUGHT |= {signal.SIGABRT}
_RESERVED = (32, 33)
FEW_DESCRIPTORS = 4  # a call that failed for want of them gives back those that it had taken
_PAGE = os.sysconf("SC_PAGE_SIZE")


def read(path: str) -> str | None:
    """Return the text of a file in /proc, or None if the process is gone or the file is denied."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace")
    except OSError:
        return None


def exists(pid: int | str) -> bool:
    """Return whether a process with this id exists, even as a zombie."""
    return os.access(f"/proc/{pid}", os.F_OK)


@dataclass(frozen=True)
class Stat:
    name: str
    state: str
    parent: int
    session: int
    cpu_s: float
    started: int
    rss: int
    exit_status: int


def read_stat(folder: str) -> Stat | None:
    head, _, tail = (read(f"{folder}/stat") or "").rpartition(") ")
    fields = tail.split()
    if len(fields) < 22:
        return None
    return Stat(
        name=head.partition("(")[2],
        state=fields[0].replace("t", "T"),
        parent=int(fields[1]),
        session=int(fields[3]),
        cpu_s=(int(fields[11]) + int(fields[12])) / _TICKS,
        started=int(fields[19]),
        rss=int(fields[21]) * _PAGE,
        exit_status=int(fields[49]) if len(fields) > 49 else 0,
    )


def resident_bytes(pid: int) -> int:
    """Return a process's resident memory, or 0 if it has gone. This costs less than `read_stat`."""
    return int((read(f"/proc/{pid}/statm") or "0 0").split()[1]) * _PAGE


def descendants(root: int, spare: Collection[int] = ()) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(root).children(recursive=True) if child.pid not in spare]
    except psutil.Error:
        return []


def read_thread(pid: int, tid: int) -> Thread | None:
    """Return a thread's state, counters and kind of wait from /proc, or None if it is gone."""
    folder = f"/proc/{pid}/task/{tid}"
    found = read_stat(folder)
    if found is None:
        return None
    switches = re.findall(r"ctxt_switches:\s+(\d+)", read(f"{folder}/status") or "")
    moved = re.findall(r"^[rw]char: (\d+)", read(f"{folder}/io") or "", re.M)
    return Thread(
        tid=tid,
        name=found.name,
        state=found.state,
        switches=sum(map(int, switches)) if switches else None,
        cpu_s=found.cpu_s,
        io_bytes=sum(map(int, moved)) if moved else None,
        syscall=syscalls.from_wchan(read(f"{folder}/wchan") or ""),
        has_children=bool(read(f"{folder}/children")),
    )


@dataclass
class KernelView:
    """Holds a process as read from /proc, with its memory map and its threads' stack pointers."""

    process: Process
    memory: syscalls.MemoryMap = field(default_factory=lambda: syscalls.MemoryMap(""))
    stack_pointers: dict[int, int] = field(default_factory=dict)
    syscalls_denied: bool = False

    def add_syscalls(self, text_of: Callable[[int], str | None], time_left: Callable[[int, str], float]) -> None:
        texts = {thread.tid: text_of(thread.tid) for thread in self.process.threads}
        self.syscalls_denied = not any(texts.values())
        for thread in self.process.threads:
            if text := texts[thread.tid]:
                is_timer = thread.syscall is not None and thread.syscall.kind == "sleep"
                call = thread.syscall = syscalls.decode(text, self.memory, thread.syscall)
                if call and is_timer:  # The number in the call may stand for another file by now.
                    call.timed = True
                if call and call.kind == "futex" and call.timed:
                    thread.time_left_s = round(time_left(thread.tid, text))
                if pointer := syscalls.stack_pointer(text):
                    self.stack_pointers[thread.tid] = pointer


def read_process(pid: int, node: str) -> KernelView | None:
    folder = f"/proc/{pid}"
    found = read_stat(folder)
    if found is None:
        return None
    threads = tuple(filter(None, (read_thread(pid, tid) for tid in thread_ids(pid))))
    process = Process(pid=pid, node=node, parent=found.parent, name=_name(folder, found.name), rss=found.rss)
    if all(thread.state in "ZX" for thread in threads):
        process.exit = Exit(code=os.waitstatus_to_exitcode(found.exit_status))
        return KernelView(process)
    process.threads = threads
    maps, timers = read(f"{folder}/maps"), read(f"{folder}/timers")
    view = KernelView(process, syscalls.MemoryMap(maps or ""))
    view.add_syscalls(
        lambda tid: read(f"{folder}/task/{tid}/syscall"), lambda _, text: futex.time_left(pid, text.encode())
    )
    process.semaphores = view.memory.semaphores() if maps else None
    process.alarm = None if timers is None else bool(timers)
    in_use = {fd for thread in threads if thread.syscall for fd in thread.syscall.fds}
    if os.access(f"{folder}/fd", os.R_OK):
        process.descriptors = dict(_descriptors(folder, in_use | {0}))
        limit = re.search(r"^Max open files\s+(\d+)", read(f"{folder}/limits") or "", re.M)
        if limit and sum(int(fd) < int(limit[1]) for fd in _listing(f"{folder}/fd")) >= int(limit[1]) - FEW_DESCRIPTORS:
            process.descriptor_limit = int(limit[1])
    return view


def thread_ids(pid: int) -> list[int]:
    return [int(tid) for tid in _listing(f"/proc/{pid}/task")]


def is_pending(pid: int, number: int) -> bool:
    return number in (_signals(pid, "ShdPnd") or ())


def _signals(pid: int, name: str) -> set[int] | None:
    mask = re.search(rf"^{name}:\s+(\w+)", read(f"/proc/{pid}/status") or "", re.M)
    return {bit + 1 for bit in range(64) if int(mask[1], 16) >> bit & 1} if mask else None


def add_handlers(process: Process) -> None:
    """Record in a process which signal handlers it certainly lacks, from the caught-signals mask in /proc."""
    caught = _signals(process.pid, "SigCgt")
    if caught is None or signal.SIGALRM in caught:  # a handler is the only sign of an alarm
        process.alarm = process.alarm or None
    if caught is not None and signal.SIGCHLD not in caught:
        process.handles_children = False
    if caught is not None and not caught.difference(_USUALLY_CAUGHT, _RESERVED, [signal.SIGCHLD]):
        process.handlers = Reach(complete=True)


def environment(pid: int) -> dict[str, str]:
    """Return the environment that a process started with. It holds secrets, so it is never stored."""
    pairs = (entry.partition("=") for entry in (read(f"/proc/{pid}/environ") or "").split("\0"))
    return {name: value for name, _, value in pairs}


def launch_variables(pid: int) -> dict[str, int]:
    pairs = environment(pid).items()
    return {name: int(value) for name, value in pairs if name in wire.LAUNCH_VARIABLES and value.isdecimal()}


def asleep_s(pid: int) -> float | None:
    """Return the seconds since the process's main thread last ran, or None if the kernel does not say."""
    texts = (read(f"/proc/{folder}/sched") or "" for folder in (pid, "thread-self"))
    theirs, ours = (re.search(r"se\.exec_start\s+:\s+([\d.]+)", text) for text in texts)
    return max(0.0, float(ours[1]) - float(theirs[1])) / 1000 if theirs and ours else None


def channels(pid: int) -> set[str]:
    """Return the target of every descriptor that a process has open, such as `pipe:[123]` or a path."""
    return {target for _, target in links(f"/proc/{pid}")}


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def command_line(pid: int) -> str:
    """Return a process's command line. It can hold secrets, so it is never stored."""
    return (read(f"/proc/{pid}/cmdline") or "").replace("\0", " ")


def name_of(pid: int) -> str:
    """Return the names of a process's program and script, such as `python train.py`."""
    return _name(f"/proc/{pid}", "")


def _name(folder: str, comm: str) -> str:
    """Return the program and script of the process in a /proc folder, without arguments, which can hold secrets."""
    words = [os.path.basename(word) for word in (read(f"{folder}/cmdline") or "").split("\0")[:4]]
    script = next((word for word in words[1:] if re.fullmatch(r"[\w.-]+\.(py|sh)|torchrun", word)), None)
    program = words[0].partition(" ")[0] or comm
    return f"{program} {script}" if script else program


def links(folder: str) -> Iterator[tuple[int, str]]:
    for name in _listing(f"{folder}/fd"):
        try:
            yield int(name), os.readlink(f"{folder}/fd/{name}".encode()).decode(errors="replace")
        except OSError:
            continue


def _may_fire(descriptor: Descriptor, folder: str, fd: int) -> bool:
    """Return whether a descriptor is a timerfd, or an io_uring with unfinished requests. libuv keeps an idle one."""
    if descriptor.channel != IO_URING:
        return descriptor.is_timer
    counts = re.findall(r"^(?:SqHead|CqTail):\s*(\d+)", read(f"{folder}/fdinfo/{fd}") or "", re.MULTILINE)
    return len(set(counts)) > 1


def _descriptors(folder: str, in_use: set[int]) -> Iterator[tuple[int, Descriptor]]:
    """Yield (fd, details) for each pipe, socket, terminal, timer, locked file or fd `in_use` in /proc/PID."""
    for fd, target in links(folder):
        link = f"{folder}/fd/{fd}"
        found = Descriptor("other", target)
        try:
            if target.startswith("pipe:"):
                found.kind = "pipe"
            elif target.startswith(("/dev/pts/", "/dev/tty", "/dev/ptmx")):
                found.kind, found.hangs_up = "terminal", target.endswith("/ptmx")
            elif target.startswith("/"):
                found.kind, found.path = "file", target
                locks = "" if target.startswith("/dev/") else read(f"{folder}/fdinfo/{fd}") or ""
                found.locked, found.record_lock = "\nlock:" in locks, " POSIX " in locks
                if fd not in in_use and not found.locked:
                    continue
            elif not target.startswith("socket:") and fd not in in_use and not _may_fire(found, folder, fd):
                continue
            access = os.lstat(link).st_mode
        except OSError:
            continue
        found.reads, found.writes = bool(access & stat.S_IRUSR), bool(access & stat.S_IWUSR)
        yield fd, found
