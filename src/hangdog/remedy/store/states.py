"""The folder of a run's states: the ranks' reports, the manifests, and which states are kept."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import journal, shards

VERSION = 2  # 1 is the single file of `--rescue`
VARIABLE, EVERY_VARIABLE = "HANGDOG_STATE_DIR", "HANGDOG_SNAPSHOT_EVERY"
MANIFEST = "manifest.json"
OUTCOME = "outcome.json"  # the saving is over, well or not
REFUSED = "refused.json"  # a rank has found the state damaged
SNAPSHOTS = ".snapshots"  # after a pid, in the probe's folder: it holds a folder for each generation
CROWDED = "crowded"  # several trainings run side by side, and their states could not be told apart
KEPT = 2

Document = dict[str, Any]


def write_json(path: Path, value: Any) -> None:
    draft = path.with_name(f".{os.urandom(6).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(value, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise shards.Damaged(f"{path} is damaged: it is not JSON") from None


def names(folder: Path) -> list[str]:
    """What is in it. Listing a folder makes an NFS client check its cache, which looking up a name does not."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def report_name(rank: int) -> str:
    return f"rank-{rank}.json"


def publish(
    folder: Path,
    report: Document,
    marks: Iterable[journal.Mark],
    more: Iterable[shards.Item] = (),
    durable: bool = True,
) -> None:
    """Write a rank's marks, and then its report, which lists them."""
    marks, rank = list(marks), report["rank"]
    name = f"rank-{rank}-{os.getpid()}.marks"  # a rank that wakes late must not write over its supervisor's
    shards.write(folder / name, [*(shards.Item(mark.key, {}, [mark.data]) for mark in marks), *more], durable)
    listed = {mark.key: [mark.step, mark.base] for mark in marks}
    write_json(folder / report_name(rank), {**report, "marks": listed, "marks_file": name})


def commit(folder: Path, manifest: Document) -> None:
    """Make the folder a state, and remove all that the state does not need."""
    needed = {name for rank in manifest["ranks"] for name in (*rank["shards"], rank["marks"], rank["replica"])}
    files = {name: shards.seal(folder / name) for name in sorted(needed)}
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)  # the shards' names must reach the disk before the manifest's
        write_json(folder / MANIFEST, {"hangdog": VERSION, "time": time.time(), **manifest, "files": files})
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    remove_tensors(folder, spare=needed)


def remove_tensors(folder: Path, spare: Iterable[str] = ()) -> None:
    for name in set(names(folder)).difference(spare):
        if ".shard" in name or ".marks" in name:
            (folder / name).unlink(missing_ok=True)


def whole(root: Path, training: int | None = None) -> list[tuple[Path, Document]]:
    """The states there with their manifests, the newest first: all, or those of the job's nth training."""
    found = [(root / name, read_json(root / name / MANIFEST)) for name in names(root)]
    for folder, manifest in found:
        if manifest and manifest["hangdog"] > VERSION:
            raise shards.Damaged(f"{folder} has format {manifest['hangdog']}, which needs a newer hangdog")
    found = [(folder, each) for folder, each in found if each and training in (None, each["training"])]
    return sorted(found, key=lambda pair: (pair[1]["step"], pair[1]["time"]), reverse=True)


def prune(root: Path, session: str, training: int) -> None:
    """Keep the newest states of a training. What other sessions left unfinished goes too."""
    sound = [folder for folder, _ in whole(root, training) if REFUSED not in names(folder)]
    others = {folder for folder, manifest in whole(root) if manifest["training"] != training}
    for folder in (root / name for name in names(root)):
        # The session's own folders stay, empty, since their numbers tell the nodes which saving is the next.
        if folder.is_dir() and folder not in others and folder not in sound[:KEPT]:
            (folder / MANIFEST).unlink(missing_ok=True)  # first, so that a kill leaves no state with holes
            if folder.name.startswith(session):
                remove_tensors(folder)
            else:
                shutil.rmtree(folder, ignore_errors=True)
