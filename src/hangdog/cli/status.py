"""Implements `hangdog status`, which shows one run or sums up a folder of runs."""

import argparse
import contextlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live

from ..cluster.stacks import ask_for_stacks
from ..cluster.statuses import LaunchStatus, file_system_time, group_by_launch
from ..deadline import within
from ..diagnose import every_stack
from ..model.base import UsageError
from ..model.nodes import name_nodes
from ..model.notices import merge_notices
from ..model.report import SCHEMA, Report
from ..model.runs import DamagedFile
from ..model.status import Resume, Status, merge_resumes, time_spent
from ..report import runs as runs_view
from ..report import status as view
from ..report import terminal
from ..report.console import styled
from ..report.text import printable
from ..runfolder.folder import RUNS
from ..runfolder.runs import holds_other_runs, load, status_files, survey
from ..runfolder.stored import incidents_in

T = TypeVar("T")

READ_S, SURVEY_S = 60.0, 600.0
WATCH_S = 2.0
NODES_PER_S = 200  # a large job is read less often


@dataclass(frozen=True)
class _Run:
    folder: Path
    launches: list[LaunchStatus]
    incidents: list[tuple[Path, Report]]
    damaged: list[DamagedFile]
    resumes: list[Resume]  # of all launches
    earlier: list[Status]  # of the launches that are not shown

    @property
    def is_alive(self) -> bool:
        return any(launch.alive for launch in self.launches)

    @property
    def statuses(self) -> list[Status]:
        return [status for launch in self.launches for status in launch.statuses]


def configure(parser: argparse.ArgumentParser) -> None:
    what = f"a run folder, or a folder of runs to sum up (default: $HANGDOG_DIR, or the newest run in ./{RUNS})"
    parser.add_argument("dir", nargs="?", type=Path, metavar="DIR", help=what)
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one document a line")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--watch", action="store_true", help="keep it up to date until the job ends")
    form.add_argument("--stacks", action="store_true", help="ask the running job for every stack")
    form.add_argument("--html", type=Path, metavar="FILE", help="write a page of the run's pace, time and events")


def execute(args: argparse.Namespace) -> int:
    try:
        folder = args.dir or within(READ_S, _default_folder)
        if not within(READ_S, (folder / "status").is_dir):
            return _print_runs(folder, args)
        run = within(READ_S, _read, folder)
        if args.stacks:
            return _print_stacks(run, args.json)
        if args.html:
            return _write_page(run, args.html)
        if not args.watch and within(READ_S, holds_other_runs, folder):
            return _print_runs(folder, args, run)
        return _follow(run, args)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or args.dir or RUNS}: {error.strerror or error}") from error


def _follow(run: _Run, args: argparse.Namespace) -> int:
    console = Console()
    redraws = args.watch and not args.json and console.is_terminal
    with Live(console=console, auto_refresh=False) if redraws else contextlib.nullcontext() as live:
        while True:
            if live:
                live.update(_screen(run), refresh=True)
            elif args.json:
                print(msgspec.json.encode(_document(run)).decode(), flush=True)
            else:
                console.print(_screen(run))
            if not (args.watch and run.is_alive):
                return 0
            time.sleep(WATCH_S + sum(len(launch.statuses) for launch in run.launches) / NODES_PER_S)
            run = within(READ_S, _read, run.folder)


def _print_runs(folder: Path, args: argparse.Namespace, own: _Run | None = None) -> int:
    """Print the summary of a folder of runs, after the status of `own`, the run that the folder itself may hold."""
    within(READ_S, os.listdir, folder)
    overview = within(SURVEY_S, survey, folder)
    if not overview.runs and not overview.damaged:
        raise UsageError(f"{folder} is not a run folder, and has none in it")
    if args.watch or args.stacks or args.html:
        raise UsageError(f"{folder} is a folder of runs: name one of them for --watch, --stacks or --html")
    if args.json:
        head = _document(own) if own else {"schema": SCHEMA, "dir": printable(str(folder))}
        print(msgspec.json.encode(head | msgspec.structs.asdict(overview)).decode())
    else:
        Console().print(*([_screen(own), ""] if own else []), runs_view.render(overview, str(folder)))
    return 0


def _default_folder() -> Path:
    if shared := os.environ.get("HANGDOG_DIR"):
        return Path(shared)
    runs = list(RUNS.glob("*/status"))
    if not runs:
        raise UsageError(f"there is no run in ./{RUNS}: name the folder that `hangdog run` was given with --dir")
    return max(runs, key=lambda status: (status.stat().st_mtime, status)).parent


def _read(folder: Path) -> _Run:
    """Read a run folder's statuses and incident reports. Damaged files are listed; raises if no status is readable."""
    damaged: list[DamagedFile] = []

    def loaded(file: str, kind: type[T]) -> list[tuple[float, T]]:
        try:
            return [load(file, kind)]
        except FileNotFoundError:  # an incident's report is written last
            return []
        except UsageError as error:
            damaged.append(DamagedFile(printable(str(folder)), printable(str(error))))
            return []

    now = file_system_time(folder)
    aged = [(now - written, status) for file in status_files(str(folder)) for written, status in loaded(file, Status)]
    if damaged and not aged:
        raise UsageError(damaged[0].reason)
    incidents = [(each, report) for each in incidents_in(folder) for _, report in loaded(f"{each}/report.json", Report)]
    resumes = merge_resumes(resume for _, status in aged for resume in status.resumes)
    launches = group_by_launch(aged)
    shown = {id(status) for launch in launches for status in launch.statuses}
    return _Run(folder, launches, incidents, damaged, resumes, [each for _, each in aged if id(each) not in shown])


def _screen(run: _Run) -> RenderableType:
    launches = run.launches or [LaunchStatus([], set(), [])]
    parts: list[RenderableType] = []
    for launch in launches:
        if len(launches) > 1:
            parts.append(styled(f"{run.folder}, launch {launch.statuses[0].launch}", "dim"))
        parts.append(view.render(launch.statuses, launch.silent, run.incidents if launch is launches[-1] else ()))
        if absent := _absent(launch):
            parts.append(styled(f"{absent:,} of {launch.statuses[0].nodes:,} nodes have not reported", "bold yellow"))
        if launch.spares:
            parts.append(styled(f"standing by: {name_nodes(launch.spares)}", "dim"))
    parts += view.resumes(run.resumes)
    return Group(*parts, *(styled("skipped: ", "bold yellow") + styled(each.reason) for each in run.damaged))


def _absent(launch: LaunchStatus) -> int:
    needed = (each.least_nodes or each.nodes for each in launch.statuses)
    return max(0, next(needed, 0) - len(launch.statuses))


def _document(run: _Run) -> dict[str, object]:
    nodes = [
        msgspec.to_builtins(status) | {"reporting": status.node not in launch.silent}
        for launch in run.launches
        for status in launch.statuses
    ]
    incidents = [
        {
            "path": printable(str(path)),
            "verdict": report.verdict,
            "likely_hung": report.likely_hung,
            "way_out": report.way_out,
            "causes": [finding.cause for finding in report.findings],
        }
        for path, report in run.incidents
    ]
    head = {"schema": SCHEMA, "dir": printable(str(run.folder)), "alive": run.is_alive}
    notices = merge_notices(each for node in run.statuses for each in node.all_notices)
    split, costliest = time_spent(run.statuses)
    return head | {
        "nodes": nodes,
        "spares": [node for launch in run.launches for node in launch.spares],
        "incidents": incidents,
        "notices": notices,
        "time": split,
        "costliest": costliest,
        "resumes": run.resumes,
        "damaged": run.damaged,
    }


def _write_page(run: _Run, path: Path) -> int:
    from ..report import run_page

    state = view.worst_state(run.statuses, {node for launch in run.launches for node in launch.silent})
    page = run_page.render(run.folder.resolve().name, state, run.statuses, run.earlier, run.incidents)
    try:
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from error
    return 0


def _print_stacks(run: _Run, as_json: bool) -> int:
    if not run.is_alive:
        raise UsageError(f"no supervisor is running in {run.folder}, so there is nobody to ask for stacks")
    for launch in run.launches:
        evidence = ask_for_stacks(run.folder, launch.alive, launch.statuses[0].launch)
        report = Report(SCHEMA, "inconclusive", stacks=every_stack(evidence))
        silent = sorted({*launch.silent, *evidence.snapshots[-1].silent_nodes})
        if as_json:
            print(msgspec.json.encode({"schema": SCHEMA, "stacks": report.stacks, "silent": silent}).decode())
            continue
        terminal.print_stacks(report, sys.stdout)
        if silent:
            terminal.print_line(f"no answer from {name_nodes(silent)}", sys.stdout)
    return 0
