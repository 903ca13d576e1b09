"""Finds and reads the evidence of a stored incident."""

import re
from pathlib import Path

import msgspec

from ..model.base import UsageError
from ..model.evidence import FORMAT, Evidence, decode_evidence
from ..model.packing import EvidenceUnpacker
from ..model.units import size

EVIDENCE = "evidence.json"
LARGEST = 2 << 30
HEAD_BYTES = 1 << 20
# Its first key as we write it, or, after a tool has reordered them, one that no log has.
_EVIDENCE = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*\{\s*(?:"format"\s*:\s*\d|(?:".*?)?"(?:snapshots|bare)"\s*:\s*[\[{])', re.S
)


class _Shape(msgspec.Struct):
    format: int
    bare: msgspec.Raw = msgspec.Raw()  # only packed evidence has it


def incidents_in(folder: Path) -> list[Path]:
    """The incidents of a run folder, oldest first."""
    found = (each for each in (folder / "incidents").glob("*") if each.name.isdecimal())
    return sorted(found, key=lambda each: int(each.name))


def find_evidence(path: Path) -> Path | None:
    """The evidence file that a path stands for; None if it stands for none.

    The path is an incident's folder or a file in it, a run folder (for its latest incident), or renamed evidence.
    """
    if path.is_dir():
        if path.resolve().name == "incidents" and incidents_in(run := path.resolve().parent):
            path = run
        if (path / "incidents").is_dir() and not incidents_in(path):
            raise UsageError(f"{path} holds no incident: nothing went wrong in that run")
        folders = [path, *reversed(incidents_in(path))]
    elif path.is_file():
        with path.open("rb") as file:
            if _EVIDENCE.match(file.read(HEAD_BYTES)):
                return path
        folders = [path.parent] if path.name in (EVIDENCE, "report.json", "report.html", "report.md") else []
    else:
        return None
    return next((folder / EVIDENCE for folder in folders if (folder / EVIDENCE).is_file()), None)


def read_evidence(path: Path) -> Evidence:
    """The evidence in a file, plain or packed. Raises UsageError if it is something else."""
    if path.stat().st_size > LARGEST:
        raise UsageError(f"{path} is larger than the limit of {size(LARGEST)} for stored evidence")
    data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    try:
        shape = msgspec.json.decode(data, type=_Shape)
        return (
            EvidenceUnpacker().unpack(data)
            if shape.bare and shape.format == FORMAT
            else decode_evidence(data, str(path))
        )
    except RecursionError as error:
        raise UsageError(f"{path} is not hangdog evidence: its JSON is nested too deep") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not hangdog evidence: {error}") from error
