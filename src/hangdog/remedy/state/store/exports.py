"""Recognises the plain files that `--rescue` exports for `torch.load`, without torch and without unpickling them."""

from __future__ import annotations

import os
import pickletools
import re
import zipfile
from itertools import count, islice
from pathlib import Path

from . import states

VERSION = 1
KEY = "export"  # in a shard, of the state dicts that the file is made from
VARIABLE = "HANGDOG_RESUME_FROM"

_NAME = re.compile(r"rescued(-(slurm|pbs|lsf)-.+|-\d+-nodes)?(-hangdog)*\.pt")


def name_for(launch: str, tries: int = 0) -> str:
    """Return a name for the exported file of this launch of a job. Launches that share a folder each have their own."""
    return f"rescued{'-' if launch else ''}{launch}{'-hangdog' * tries}.pt"


def path_for(run_folder: Path, launch: str) -> Path:
    """Return where this launch of a job exports its state. A name that a file of the user's has is passed over."""
    return next(filter(is_replaceable, (run_folder / name_for(launch, tries) for tries in count())))


def is_replaceable(path: Path) -> bool:
    """Return whether an exported file may be put at this path: nothing is there, or only an earlier one."""
    return not os.path.lexists(path) or step_of(path) is not None


def step_of(path: Path) -> int | None:
    """Return the step that an exported file holds, or None if the file is missing or hangdog did not write it."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as pickled:
            operations = pickletools.genops(pickled.read(256))
            head = list(islice((value for op, value, _ in operations if op.stack_after and value is not None), 4))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):
        return None
    return head[3] if head[:3] == ["hangdog", VERSION, "step"] and isinstance(head[-1], int) else None


def find(own: Path) -> list[Path]:
    """Return the exported files of this launch (`own`) and of others in the same folder, the newest first.

    A file must have both our contents and a name that we give, so that a copy which the user has made is left out.
    """
    named = (own.with_name(name) for name in states.names(own.parent) if name == own.name or _NAME.fullmatch(name))
    return sorted((path for path in named if step_of(path) is not None), key=lambda path: -path.stat().st_mtime)
