"""Names threads, processes, lines and failures for a report."""

import re
import signal
from collections.abc import Iterable
from itertools import accumulate

from ...libraries import is_users, library_of, users
from ...libraries.torch_data import is_loader_worker
from ...model.base import Frame, Stack
from ...model.nodes import host_of
from ...model.processes import Exit, Process
from ...model.ranks import name_ranks
from ...model.report import Location, ProcessRef
from ...model.tasks import Runner
from ...model.threads import PastThread
from ..job import Actor, JobIndex
from ..proof.graph import Wait

MOST_LOCATIONS = 6

_STRING = re.compile(r"""(["']).*?\1""")

_NESTING = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)


def process_name(job: JobIndex, process: Process) -> str:
    if process.rank is not None:
        return f"rank {process.rank}"
    if process.runner:
        return _runner_name(job, process, process.runner)
    rank = job.rank_of(process)
    if rank is None and len(job.roots) == 1 and job.roots[0].process is process:
        return "the main process"
    role = "loader worker" if is_loader_worker(process) else "process"
    unnamed = "a child process" if process.multiprocessing and role == "process" else f"a {role}"
    label = f"{role} {process.pid}" if process.pid > 0 else unnamed
    return label if rank is None else f"{label} of rank {rank}"


def _runner_name(job: JobIndex, process: Process, runner: Runner) -> str:
    """Return a Ray process's name, such as `actor Learner`, with its pid or node where that is ambiguous."""
    if runner.driver:
        return "the driver" if len(job.drivers) == 1 else f"driver {process.pid}"
    title = _title(runner)
    namesakes = sum(_title(each.runner) == title for each in job.runners if each.runner)
    elsewhere = any(each.node != process.node for each in job.runners)
    title += f" (pid {process.pid})" if namesakes > 1 else ""
    return f"{title} on {host_of(process.node)}" if elsewhere else title


def _title(runner: Runner) -> str:
    if runner.actor:
        return f'actor {runner.kind} "{runner.name}"' if runner.name else f"actor {runner.kind}"
    return f"task {runner.tasks[0].name}" if runner.tasks else "a worker"


def ranks_name(processes: Iterable[Process]) -> str:
    return name_ranks(rank for process in processes for rank in process.ranks)


def thread_name(job: JobIndex, actor: Actor) -> str:
    owner = process_name(job, actor.process)
    if actor.is_main:
        return owner
    name = f'thread "{actor.thread.name}"' if actor.thread.name else f"thread {actor.thread.tid}"
    return name if owner == "the main process" else f"{name} in {owner}"


def past_name(thread: PastThread | str) -> str:
    name = thread if isinstance(thread, str) else thread.name
    return f'thread "{name}"' if name else "a thread"


def doing(wait: Wait) -> str:
    """Return a phrase for what a waiting thread does, such as `is sleeping` or `waits for a lock`."""
    return f"is {wait.what}" if wait.kind in ("sleep", "unknown", "running", "stopped") else f"waits for {wait.what}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "!", "?")) else ".")


def ending_text(ending: Exit) -> str:
    if ending.code is None:
        return "disappeared without an orderly exit"
    if ending.code >= 0:
        return "finished" if ending.code == 0 else f"exited with status {ending.code}"
    known = -ending.code in set(signal.Signals)
    return f"was killed by {signal.Signals(-ending.code).name if known else f'signal {-ending.code}'}"


def short(frame: Frame) -> str:
    return f"{frame.file.rpartition('/')[2]}:{frame.line}"


def at(stack: Stack) -> str:
    """Return ` at train.py:12` for the user's innermost line on a stack, or "" if there is none."""
    own = users(stack)
    return f" at {short(own[0])}" if own else ""


def location(job: JobIndex, frame: Frame, note: str = "") -> Location:
    source = job.source(frame)
    return Location(frame.file, frame.line, frame.function, source.statement or _as_a_part(source.text), note)


def _as_a_part(line: str) -> str:
    """Return a source line with `...` added before or after it if it is only part of a multi-line statement."""
    depths = list(accumulate(_NESTING.get(char, 0) for char in _STRING.sub("", line))) or [0]
    lowest = min(0, *depths)
    return ("... " if lowest < 0 or line.startswith(".") else "") + line + (" ..." if depths[-1] > lowest else "")


def place(job: JobIndex, stack: Stack, note: str = "", depth: int = 1) -> list[Location]:
    """Return the locations of the user's innermost `depth` lines on a stack. The first gets the note."""
    return [location(job, frame, note if not index else "") for index, frame in enumerate(users(stack)[:depth])]


def distinct(locations: Iterable[Location]) -> list[Location]:
    kept: dict[tuple[str, int], Location] = {}
    for each in locations:
        kept.setdefault((each.file, each.line), each)
    own = [each for each in kept.values() if is_users(each.file)]
    if all(each.note == "started here" for each in own):  # The job's own code may then be an installed package.
        own = [each for each in kept.values() if not (own and library_of(each.file))]
    return own[:MOST_LOCATIONS]


def reference(job: JobIndex, process: Process) -> ProcessRef:
    host, pid = host_of(process.node), process.pid if process.pid > 0 else None
    return ProcessRef(host, pid, job.rank_of(process), "" if host == process.node else process.node)
