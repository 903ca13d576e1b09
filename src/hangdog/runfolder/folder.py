"""Chooses a job's run folder, and stores incidents in it."""

import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ..cluster.stacks import REQUESTS
from ..deadline import within
from ..fs import write_atomically
from ..model.base import UsageError
from ..model.evidence import Evidence
from ..model.packing import pack
from ..model.report import Report
from ..report import json
from ..report.text import printable
from .sharing import folder_within
from .stored import EVIDENCE, incidents_in

RUNS = Path("hangdog-runs")
STATES = "state"
WRITE_S, SLOWEST_BYTES_PER_S = 10.0, 20e6
MOST_UNPACKED = 256  # processes: evidence of more is stored with each stack written once
FIRST_KEPT, MOST_INCIDENTS, MOST_BYTES = 5, 100, 200 << 20


def open_run_folder(
    given: Path | None, job: str, command: Sequence[str], *, is_shared: bool, saves_state: bool
) -> tuple["RunFolder", str]:
    """Create the folder for a run's reports. Return it, and a notice for the user if it is not in the usual place.

    The default is named after the scheduler's job, so that all its nodes meet in it. Where the working directory cannot
    be written, the home folder comes first, since nodes often share it.
    """
    name = job or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    try:
        if saves_state:
            within(WRITE_S, _refuse_if_planted, given or RUNS / name)
        if given and is_shared:
            own = within(WRITE_S, folder_within, given, name, command, saves_state)
            return RunFolder(own, job), ""
        return RunFolder(given or RUNS / name, job), ""
    except OSError as error:
        problem = f"cannot write to {given or RUNS / name}: {error.strerror or error}"
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    # The job is told where its state is, and on another machine anybody could create a temporary folder of that name.
    temporary = () if saves_state else (None, "/dev/shm")
    for place in () if given else (state / RUNS / name, *temporary):
        with contextlib.suppress(OSError):
            path = place if isinstance(place, Path) else Path(tempfile.mkdtemp(prefix=f"hangdog-{name}-", dir=place))
            return RunFolder(path, job), f"{problem}; the run folder is {path}"
    raise UsageError(f"{problem}; name another with --dir")


def _is_only_ours(incident: Path) -> bool:
    """Return whether an incident folder holds hangdog's evidence file, and no file that the user has added."""
    names = {name for name in os.listdir(incident) if not name.startswith(".")} if incident.is_dir() else set()
    return EVIDENCE in names and names <= {EVIDENCE, "report.json", "report.md", "report.html"}


def _refuse_if_planted(path: Path) -> None:
    """Raise if another user owns part of `path` in a place such as /tmp, since the job loads saved state from it."""
    for part in (each for each in (path.absolute(), *path.absolute().parents) if os.path.lexists(each)):
        if part.parent.stat().st_mode & stat.S_ISVTX and part.lstat().st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{part} belongs to another user, who could replace the saved state")


class RunFolder:
    def __init__(self, path: Path, job: str = "") -> None:
        self.path, self._job = path, job or printable(path.resolve().name)
        within(WRITE_S, self._create)

    def _create(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        for name in ("incidents", "status", REQUESTS):
            (self.path / name).mkdir(0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path / "incidents").close()

    def _add_faulty_nodes(self, hosts: list[str]) -> None:
        """Add the hosts to the run's `exclude` file, in the form that Slurm's --exclude takes."""
        path = self.path / "exclude"
        known = path.read_text().replace(",", " ").split() if path.exists() else []
        write_atomically(path, ",".join(sorted({*known, *hosts})).encode() + b"\n")

    def note_suspects(self, hosts: list[str], attempt: str) -> list[str]:
        """Put on record that these hosts are suspected in this attempt, and return those that were in another too."""

        def note() -> list[str]:
            path = self.path / "suspects"
            known = [line.partition(" ") for line in (path.read_text().splitlines() if path.exists() else ())]
            lines = {*map("".join, known), *(f"{host} {attempt}" for host in hosts)}
            write_atomically(path, "".join(f"{line}\n" for line in sorted(lines)).encode())
            return sorted({host for host, _, then in known if host in hosts and then != attempt})

        return within(WRITE_S, note)

    def open_incident(self, evidence: Evidence) -> Path:
        evidence.job = self._job
        large = any(len(snapshot.processes) > MOST_UNPACKED for snapshot in evidence.snapshots)
        data = pack(evidence) if large else msgspec.json.encode(evidence)
        return within(WRITE_S + len(data) / SLOWEST_BYTES_PER_S, self._open_incident, data)

    def _open_incident(self, evidence: bytes) -> Path:
        self._create()  # somebody may have tidied it away
        earlier = incidents_in(self.path)
        number = int(earlier[-1].name) if earlier else 0
        self._make_room(earlier)
        while True:
            number += 1
            with contextlib.suppress(FileExistsError):
                (incident := self.path / "incidents" / str(number)).mkdir(0o700)
                write_atomically(incident / EVIDENCE, evidence)
                return incident

    def _make_room(self, incidents: list[Path]) -> None:
        """Delete incident folders over the count and size limits, keeping the latest, and the first few for context."""
        incidents = [each for each in incidents if _is_only_ours(each)]
        sizes = {each: sum(file.stat().st_size for file in each.iterdir()) for each in incidents}
        for incident in incidents[FIRST_KEPT:-1]:
            if len(sizes) < MOST_INCIDENTS and sum(sizes.values()) < MOST_BYTES:
                return
            shutil.rmtree(incident)
            del sizes[incident]

    def close_incident(self, incident: Path, report: Report, evidence: Evidence) -> None:
        """Write an incident's Markdown, HTML and JSON reports. The JSON is written last, even if the others fail."""
        from ..report import html, markdown

        report.job = self._job
        try:
            if report.faulty_nodes:
                within(WRITE_S, self._add_faulty_nodes, report.faulty_nodes)
            within(WRITE_S, write_atomically, incident / "report.md", markdown.render(report).encode())
            within(WRITE_S, write_atomically, incident / "report.html", html.render(report, evidence).encode())
        finally:
            within(WRITE_S, write_atomically, incident / "report.json", json.encode(report))
