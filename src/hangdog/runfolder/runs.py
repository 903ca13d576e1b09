"""Reads a folder of runs, and sums what their incidents cost. Only status files and `report.json` are opened."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from ..cluster.statuses import file_system_time, group_by_launch
from ..fs import listing
from ..model.base import UsageError
from ..model.nodes import host_of
from ..model.report import SCHEMA, Action, Location, ProcessRef
from ..model.runs import DamagedFile, Episode, Overview, Run, Tally
from ..model.status import Status
from ..report.status import worst_state
from ..report.text import printable

T = TypeVar("T")

DEEPEST = 3  # a site's folder, a user's, and that user's folder of runs
LARGEST_FILE = 64 << 20
SLACK_S = 2.0  # between a look and the status that tells of it
_OF_A_RUN = frozenset({"status", "incidents"})
_ENDS_A_WAIT = ("kill", "restart", "heal", "requeue")


class _Finding(msgspec.Struct):
    cause: str
    processes: list[ProcessRef] = []
    locations: list[Location] = []


class _Report(msgspec.Struct):
    """Holds the fields of report.json that are totalled over runs. A later release may add verdicts and causes."""

    schema: int
    verdict: str
    findings: list[_Finding] = []
    actions: list[Action] = []
    faulty_nodes: list[str] = []
    time: Annotated[float, msgspec.Meta(ge=0, le=2**36)] | None = None
    quiet_s: float | None = None
    abort_in_s: float | None = None
    unsaved_s: float | None = None
    gpu_count: int | None = None


def survey(folder: Path) -> Overview:
    """Read every run at or below the folder, and total their hangs and crashes by cause, source line and node."""
    runs, damaged, now = [], [], file_system_time(folder)
    for path, problem in _find(str(folder), DEEPEST):
        try:
            if problem:
                raise problem
            runs.append(_read(path, now))
        except OSError as error:
            damaged.append(DamagedFile(printable(path), printable(f"cannot read {error.filename}: {error.strerror}")))
        except UsageError as error:
            damaged.append(DamagedFile(printable(path), printable(str(error))))
    runs.sort(key=lambda run: (-run.time, run.dir))
    return Overview(
        runs,
        damaged,
        _tally("", [(run, episode) for run in runs for episode in run.episodes]),
        _tallies(runs, lambda episode: [episode.cause]),
        _tallies(runs, lambda episode: [episode.line] if episode.line else []),
        _tallies(runs, lambda episode: episode.nodes),
    )


def holds_other_runs(folder: Path) -> bool:
    return any(path != str(folder) and not problem for path, problem in _find(str(folder), 1))


def _find(folder: str, depth: int) -> Iterator[tuple[str, OSError | None]]:
    """Yield (path, None) for each run folder up to `depth` levels down, and (path, error) for an unlistable folder."""
    try:
        with os.scandir(folder) as entries:
            names = {entry.name for entry in entries if entry.is_dir() and not entry.name.startswith(".")}
    except OSError as error:
        yield folder, error
        return
    if names & _OF_A_RUN:
        yield folder, None
        names, depth = names - _OF_A_RUN, min(depth, 1)  # of the jobs that shared its HANGDOG_DIR
    for name in sorted(names) if depth else ():
        yield from _find(os.path.join(folder, name), depth - 1)


def status_files(folder: str) -> list[str]:
    """Return the paths of the status files in a run folder."""
    return [f"{folder}/status/{name}" for name in _names(f"{folder}/status") if name.endswith(".json")]


def _names(folder: str) -> list[str]:
    return listing(Path(folder)) if os.path.lexists(folder) else []


def load(path: str, kind: type[T]) -> tuple[float, T]:
    """Return a JSON file's modification time and its contents as `kind`. Raises UsageError if damaged or too large."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:  # a FIFO must not hold up the others
        status = os.fstat(file.fileno())
        if status.st_size > LARGEST_FILE:
            raise UsageError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB")
        data = file.read(status.st_size) or b""
    try:
        return status.st_mtime, msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def _read(folder: str, now: float) -> Run:
    statuses = [load(file, Status) for file in status_files(folder)]
    launches = group_by_launch((now - written, status) for written, status in statuses)
    episodes = list(_episodes(_reports(folder), [status for _, status in statuses]))
    return Run(
        printable(folder),
        worst_state(launches[0].statuses, launches[0].silent) if launches else "unknown",
        max([*(written for written, _ in statuses), *(each.time for each in episodes)], default=0.0),
        sum(len(status.ranks) for launch in launches for status in launch.statuses),
        episodes,
        sum(each.lost_s for each in episodes),
        sum(each.saved_s for each in episodes),
    )


def _reports(folder: str) -> list[tuple[str, float, _Report]]:
    """Return the folder, time and report of each finished incident of a run, oldest first."""
    found = []
    for name in sorted(filter(str.isdecimal, _names(f"{folder}/incidents")), key=int):
        if os.path.lexists(file := f"{folder}/incidents/{name}/report.json"):
            written, report = load(file, _Report)
            if report.schema > SCHEMA:
                raise UsageError(f"{file} has schema {report.schema}, and this hangdog reads up to {SCHEMA}")
            found.append((os.path.dirname(file), report.time or written, report))
    return found


def _episodes(reports: list[tuple[str, float, _Report]], statuses: list[Status]) -> Iterator[Episode]:
    """Yield one `Episode` for each period in which a run made no progress, merging the reports of the same period."""
    outages = {(start, end or status.time) for status in statuses for start, end in status.outages}
    actions: list[Action] = []
    counted_to = float("-inf")
    for index, (path, time, report) in enumerate(reports):
        actions += report.actions
        if any(later - (its.quiet_s or 0) < time - SLACK_S for _, later, its in reports[index + 1 : index + 2]):
            continue
        ends = [end for start, end in outages if start - SLACK_S <= time <= end]
        start, end = max(time - (report.quiet_s or 0), min(counted_to, time)), max([time, *ends])
        end = min([end, *(max(time, later) for _, later, _ in reports[index + 1 : index + 2])])
        yield _episode(path, time, report, end - start, _saved_s(report, actions))
        actions, counted_to = [], end


def _episode(path: str, time: float, report: _Report, lost_s: float, saved_s: float) -> Episode:
    first = report.findings[0] if report.findings else _Finding("unknown")
    hosts = {host_of(each.host) for each in first.processes}.union(report.faulty_nodes) - {""}
    line = next((f"{each.file}:{each.line}" for each in first.locations), "")
    where, verdict, cause, line = map(printable, (path, report.verdict, first.cause, line))
    nodes = sorted(map(printable, hosts))
    return Episode(where, time, verdict, cause, line, nodes, round(lost_s, 3), saved_s, report.gpu_count or 0)


def _saved_s(report: _Report, actions: list[Action]) -> float:
    """Return the seconds that recovery actions saved: torch's time-out not waited for, plus training not redone."""
    done = {action.kind for action in actions if action.done}
    waited = report.abort_in_s if done.intersection(_ENDS_A_WAIT) and report.verdict != "crashed" else None
    kept = report.unsaved_s if done & {"heal", "rescue"} else None
    return round((waited or 0) + (kept or 0), 3)


def _tallies(runs: list[Run], names_of: Callable[[Episode], Iterable[str]]) -> list[Tally]:
    alike = defaultdict(list)
    for run in runs:
        for episode in run.episodes:
            for name in names_of(episode):
                alike[name].append((run, episode))
    tallies = (_tally(name, members) for name, members in alike.items())
    return sorted(tallies, key=lambda each: (-each.lost_s, -each.incidents, each.name))


def _tally(name: str, members: list[tuple[Run, Episode]]) -> Tally:
    return Tally(
        name,
        incidents=len(members),
        runs=len({run.dir for run, _ in members}),
        lost_s=round(sum(each.lost_s for _, each in members), 3),
        saved_s=round(sum(each.saved_s for _, each in members), 3),
        gpu_hours_lost=round(sum(each.lost_s * each.gpus for _, each in members) / 3600, 3),
    )
