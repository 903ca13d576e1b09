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
    """Return the name of a job launch's `rescued*.pt` checkpoint. Each of `tries` adds a suffix, to avoid a clash."""
    return f"rescued{'-' if launch else ''}{launch}{'-hangdog' * tries}.pt"


def path_for(run_folder: Path, launch: str) -> Path:
    """Return the path for this job launch's `rescued*.pt` checkpoint, avoiding any name that a user's file has."""
    return next(filter(is_replaceable, (run_folder / name_for(launch, tries) for tries in count())))


def is_replaceable(path: Path) -> bool:
    """Return whether hangdog may write a checkpoint file at `path`: nothing is there, or only one that it wrote."""
    return not os.path.lexists(path) or step_of(path) is not None


def step_of(path: Path) -> int | None:
    """Return the step of a `rescued*.pt` checkpoint, or None if the file is missing or hangdog did not write it."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as pickled:
            operations = pickletools.genops(pickled.read(256))
            head = list(islice((value for op, value, _ in operations if op.stack_after and value is not None), 4))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):
        return None
    return head[3] if head[:3] == ["hangdog", VERSION, "step"] and isinstance(head[-1], int) else None


def find(own: Path) -> list[Path]:
    """Return hangdog's `rescued*.pt` checkpoints in the folder of `own`, that one included, the newest first.

    A file must have both our contents and a name that we give, so that a copy which the user has made is left out.
    """
    named = (own.with_name(name) for name in states.names(own.parent) if name == own.name or _NAME.fullmatch(name))
    return sorted((path for path in named if step_of(path) is not None), key=lambda path: -path.stat().st_mtime)
