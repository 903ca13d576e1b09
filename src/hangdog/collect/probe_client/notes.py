"""Turns what a probe wrote on its page into evidence."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ...libraries import cpython
from ...model.base import Frame, Stack
from ...model.processes import Error, Exit, Fork, Loader, Process, Progress, Remedy
from ...model.tasks import Runner
from ...model.threads import PastThread
from ...probe import wire
from ..secrets import scrub
from .probes import Message, Page

LONGEST_MESSAGE = 900  # The sizes in a GPU's out-of-memory message come after a list of its processes.
MOST_FAILURES = 5

_TRACEBACK_LINE = re.compile(r'^ *File "(.+)", line (\d+),? in (.+)$', re.M)
_STATES: dict[int, Any] = {wire.ACTIVE: "active", wire.EXHAUSTED: "exhausted", wire.LEFT: "left"}


def apply_notes(process: Process, notes: wire.Notes, counters: Sequence[int]) -> None:
    """Copy into `process` the rank, errors, remedies and step counters that it has written to its status file."""
    process.parent = (
        notes.get("parent", process.parent) if notes.get("multiprocessing") or process.exit else process.parent
    )
    process.name = process.name or f"python {notes.get('script', '')}".strip()
    process.multiprocessing = notes.get("multiprocessing", False)
    if "rank" in notes:
        process.rank, process.world_size, process.joined = notes["rank"], notes["world_size"], True
        process.left_groups = notes.get("left_groups", False)
    if "runner" in notes:
        process.runner = msgspec.convert(notes["runner"], Runner)
        process.runner.name = scrub(process.runner.name)
    if "fork" in notes:
        process.fork = msgspec.convert(notes["fork"], Fork)
        scrub_names(process.fork.threads)
    process.errors = tuple(map(read_error, notes.get("errors", ())))
    process.remedies = msgspec.convert(notes.get("remedies", ()), tuple[Remedy, ...])
    for remedy in process.remedies:
        remedy.text = scrub(remedy.text)
    process.progress = read_progress(notes, counters)


def scrub_names(threads: Sequence[PastThread]) -> None:
    for thread in threads:
        thread.name = scrub(thread.name)


def failures(pages: Iterable[Page]) -> list[str]:
    """Return a message for each piece of hangdog's in-process code that failed, from these processes' status files."""
    counts: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for page in pages:
        for name, (count, reason) in page.notes.get("failures", {}).items():
            counts[name, reason][page.pid] = count
    sentences = [_failure(name, reason, by_pid) for (name, reason), by_pid in sorted(counts.items())]
    if len(sentences) > MOST_FAILURES:
        sentences[MOST_FAILURES:] = [f"{len(sentences) - MOST_FAILURES} more parts of the probe failed."]
    return sentences


def _failure(name: str, reason: str, by_pid: dict[int, int]) -> str:
    total = sum(by_pid.values())
    where = f"pid {min(by_pid)}" if len(by_pid) == 1 else f"{len(by_pid)} processes"
    often = "once" if total == 1 else f"{total} times or more"
    return f"The probe failed at {name} ({reason}) {often} in {where}, so what it learns there may be missing."


def departed_process(page: Page, node: str) -> Process:
    """Return a record of an exited process, built from the status file (`page`) that it left behind."""
    ended = page.notes.get("ended")
    failed = any(error["kind"] == "uncaught" for error in page.notes.get("errors", ()))
    code = page.notes.get("code", None if ended is None else 1 if failed else 0)
    process = Process(page.pid, node, exit=Exit(code=code, time=ended or page.gone_at or 0.0))
    apply_notes(process, page.notes, page.counters)
    return process


def add_last_position(process: Process, page: Page) -> None:
    """Add to a process that has ended where it had noted that it exits, or that it waits to join."""
    ending, noted = process.exit, page.notes
    if not ending or any(each.kind == "uncaught" for each in process.errors):
        return
    steps, stack = noted.get("exit_call", (None, ()))
    if "ended" in noted and steps == page.counters[wire.STEPS]:  # Otherwise the job caught it, and went on.
        ending.called_at = msgspec.convert(stack, Stack)
    if ending.is_termination:
        ending.stack = msgspec.convert(noted.get("joining") or (), Stack)


def add_last_words(ending: Exit, dump: str) -> None:
    """Add to `ending` the stack in faulthandler's crash `dump`: the crashing thread's, or else the main thread's."""
    _, fatal, threads = dump.partition("Fatal Python error")
    if fatal:
        blocks = re.split(r"(?m)^(?=(?:Current thread|Thread) 0x)", threads)
        guilty = next((block for block in blocks if block.startswith("Current")), None)
        ending.stack, ending.native = printed_frames(guilty or blocks[-1]), guilty is None
        if ending.code is None:  # its parent has not told us
            ending.code = next(
                (-each for name, each in cpython.FATAL_SIGNALS.items() if threads.startswith(f": {name}")), None
            )


def printed_frames(text: str) -> Stack:
    """Parse the frames of a printed traceback or faulthandler dump, in printed order and without hangdog's own."""
    found = (Frame(file, int(line), function) for file, line, function in _TRACEBACK_LINE.findall(text))
    return tuple(frame for frame in found if wire.PACKAGE not in frame.file)


def read_error(note: Message) -> Error:
    """Convert an exception that a process reported into an `Error`, with a one-line message and secrets masked."""
    return _cleaned(msgspec.convert(note, Error))


def _cleaned(error: Error) -> Error:
    error.root = error.root and _cleaned(error.root)
    lines = [line for line in error.message.splitlines() if line.strip()] or [""]
    relayed = printed_frames(error.message)  # an exception from another process, with that one's traceback as text
    error.stack = relayed[::-1][:12] + error.stack
    error.thread = scrub(error.thread)
    error.message = scrub(lines[-1] if relayed else lines[0])[:LONGEST_MESSAGE]
    if relayed:
        error.message = error.message.removeprefix(f"{error.type}: ")
    return error


def read_progress(notes: wire.Notes, counters: Sequence[int]) -> Progress:
    """Return a process's step and batch counts, current phase and DataLoader states, from its status file's data."""
    in_order = sorted(notes.get("loaders", ()), key=lambda facts: counters[facts["slot"] + wire.BEGUN])
    steps_at_save, queued = notes.get("queued_at_save", (None, None))
    return Progress(
        steps=counters[wire.STEPS],
        batches=counters[wire.BATCHES],
        marks=counters[wire.MARKS],
        loaders=tuple(
            _loader(facts, counters[facts["slot"] : facts["slot"] + wire.LOADER_SLOTS]) for facts in in_order
        ),
        phase=scrub(phase) if (phase := notes.get("phase")) else None,
        patience_s=notes.get("patience_s"),
        resumed_at=notes.get("resumed_at", 0),
        checkpoint_step=notes.get("checkpoint_step"),
        trainers=tuple(notes.get("trainers", ())),
        queued=queued if steps_at_save == counters[wire.STEPS] else None,
    )


def _loader(facts: Message, slots: Sequence[int]) -> Loader:
    loader = msgspec.convert(facts, Loader)
    loader.passes, loader.served = slots[wire.PASSES], slots[wire.SERVED]
    loader.served_before = slots[wire.SERVED_BEFORE] if loader.passes > 1 else None
    loader.total = slots[wire.TOTAL_BEFORE] + loader.served
    loader.training = bool(slots[wire.TRAINED]) or wire.trains(
        slots[wire.LAST_STEP] - slots[wire.FIRST_STEP], loader.served
    )
    loader.state = _STATES[slots[wire.STATE]]
    loader.startup_s = slots[wire.STARTUP_US] / 1e6
    return loader
