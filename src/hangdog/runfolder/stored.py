"""Finds the incidents of a run folder, and their evidence."""

from pathlib import Path

from ..model.base import UsageError

EVIDENCE = "evidence.json"


def incidents_in(folder: Path) -> list[Path]:
    """Return the folders of a run's incidents, oldest first."""
    found = (each for each in (folder / "incidents").glob("*") if each.name.isdecimal())
    return sorted(found, key=lambda each: int(each.name))


def find_evidence(path: Path) -> Path | None:
    """Return the evidence.json of the recorded hang or crash that `path` refers to, or None if there is none.

    The path may be an incident's folder, a file in it, or a run folder, which stands for its latest incident.
    """
    if path.is_dir():
        if path.resolve().name == "incidents" and incidents_in(run := path.resolve().parent):
            path = run
        if (path / "incidents").is_dir() and not incidents_in(path):
            raise UsageError(f"{path} holds no incident: nothing went wrong in that run")
        folders = [path, *reversed(incidents_in(path))]
    elif path.is_file():
        folders = [path.parent] if path.name in (EVIDENCE, "report.json", "report.html", "report.md") else []
    else:
        return None
    return next((folder / EVIDENCE for folder in folders if (folder / EVIDENCE).is_file()), None)
