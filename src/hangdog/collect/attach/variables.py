"""Reads the variables of the frames that a report points to. They are kept out of the evidence and the report."""

from collections.abc import Iterator

from ...libraries import cpython, users
from ...model.evidence import Evidence
from ...model.processes import Process
from ...model.report import Location, Report
from .. import pyspy

MOST_PROCESSES = 4
MOST_FRAMES = 3  # of one thread, besides the library's function that it has called

Shown = tuple[str, Location | None, dict[str, str]]  # the thread or a message, the line, and the variables as text


def of_stuck_frames(evidence: Evidence, report: Report) -> list[Shown]:
    """Return the variables of the threads that are at the report's lines, those of its culprits if it has any."""
    findings = report.findings[:1]
    places = [at for each in findings for at in each.locations] or [p.location for p in report.positions if p.location]
    lines = {(at.file, at.line) for at in places}
    blamed = {each.pid for finding in findings for each in finding.processes}
    living = [each for each in evidence.snapshots[-1].processes if not each.exit and _idents_at(each, lines)]
    chosen = [each for each in living if each.pid in blamed] or living
    return [shown for process in chosen[:MOST_PROCESSES] for shown in _of_process(process, _idents_at(process, lines))]


def _idents_at(process: Process, lines: set[tuple[str, int]]) -> dict[int, str]:
    """Return the name of each of a process's threads that is on one of these lines, by ident."""
    return {
        thread.ident: f"process {process.pid}" + ("" if thread is process.main else f', thread "{thread.name}"')
        for thread in process.threads
        if thread.ident and any((each.file, each.line) in lines for each in cpython.since_its_start(thread.stack))
    }


def _of_process(process: Process, names: dict[int, str]) -> Iterator[Shown]:
    try:
        threads = pyspy.variables(process.pid)
    except pyspy.Unreadable as error:
        yield f"The variables of process {process.pid} could not be read: {error.brief}.", None, {}
        return
    for ident, name in names.items():
        frames = threads.get(ident, [])
        stack = cpython.since_its_start(tuple(frame for frame, _ in frames))
        own = [depth for depth, frame in enumerate(stack) if frame in users(stack)][:MOST_FRAMES] or [0]
        for depth in (each for each in (own[0] - 1, *own) if 0 <= each < len(frames)):
            frame, variables = frames[depth]
            if variables:
                yield name, Location(frame.file, frame.line, frame.function), variables
