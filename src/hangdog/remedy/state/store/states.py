"""Manages the folder of a run's saved states: it writes reports and manifests, and removes states that are old."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import files, journal, shards, sharing
from .files import names as names

VERSION = 3  # 1 is the exported file of `--rescue`, and 2 had no checksums in place of tensors, and no missing parts
VARIABLE, EVERY_VARIABLE = "HANGDOG_STATE_DIR", "HANGDOG_SNAPSHOT_EVERY"
MANIFEST = "manifest.json"
OUTCOME = "outcome.json"  # the saving is over, well or not
REFUSED = "refused.json"  # a rank has found the state damaged
SNAPSHOTS = ".snapshots"  # after a pid, in the probe's folder: it holds a folder for each generation
OUTBOX = ".outbox"  # likewise: it holds a snapshot that the supervisor is to copy to the run's folder
COPY_TIME = "copy-time.json"  # in the probe's folder: the seconds that the last such copy took
SETTLER = "settler"  # is created by the one node that completes a state, or removes an incomplete one
CROWDED = "hangdog-crowded"  # several trainings run side by side, and their states could not be told apart
EXPORT_DRAFT = "export.draft"
KEPT = 2
DISCOVERED = -1  # the number of a training whose objects hangdog found by itself
ABANDONED_AFTER_S = 3600.0

# A state's folder is named with a random token, which is how we know that we made it.
_OUR_FOLDER = re.compile(r"[0-9a-f]{12}\.\d+(-snapshot|-copy|-journals)?")
_OUR_TENSORS = re.compile(
    r"(export\.draft|ranks?-.+\.(shard|marks))(\.(draft\d*|[0-9a-f]+|check))?(\.beat-[0-9a-f]+-\d+)?"
)
_OUR_RECORDS = re.compile(r"((rank|reached|snapshots)-\d+|manifest|outcome|refused)\.json|settler|\.[0-9a-f]{12}")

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
    """Return the contents of a JSON file, or None if there is no such file."""
    try:
        return json.loads(files.read(path, Path.read_bytes))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        raise shards.DamagedState(f"{path} is damaged: it is not JSON") from None


def report_name(rank: int) -> str:
    return f"rank-{rank}.json"


def publish(folder: Path, report: Document, entries: Iterable[journal.JournalEntry], durable: bool = True) -> None:
    """Write a rank's logged small state to a checkpoint folder, and then the JSON report that lists its files."""
    entries, rank = list(entries), report["rank"]
    name = f"rank-{rank}-{os.getpid()}.marks"  # a rank that wakes late must not write over its supervisor's
    items = [item for entry in entries for item in (shards.ShardItem(entry.key, {}, [entry.data]), *entry.tensors)]
    if durable:
        sharing.write_each_once(folder, {name: lambda: items})
    else:
        shards.write(folder / name, items, durable=False)
    listed = {entry.key: [entry.step, entry.base] for entry in entries}
    write_json(folder / report_name(rank), {**report, "marks": listed, "marks_file": name})


def commit(folder: Path, manifest: Document) -> None:
    """Complete a checkpoint by writing its manifest into `folder`, and delete the files that it does not need."""
    needed = {name for rank in manifest["ranks"] for name in (*rank["shards"], rank["marks"], rank["replica"])}
    sealed = {name: shards.seal(folder / name) for name in sorted(needed)}
    _flush(folder)  # The shards' names must reach the disk before the manifest's.
    write_json(folder / MANIFEST, {"hangdog": VERSION, "time": time.time(), **manifest, "files": sealed})
    _flush(folder)
    with contextlib.suppress(OSError):  # The state is complete all the same.
        remove_tensors(folder, spare=needed)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def refusal_of(folder: Path, manifest: Document) -> str | None:
    """Return why a rank has refused this state, unless that was only for a file which is there now."""
    reason: str | None = read_json(folder / REFUSED)
    is_whole = manifest["files"].keys() <= set(names(folder))
    return None if reason and "cannot be read: " in reason and is_whole else reason


def folders(root: Path) -> list[Path]:
    """Return the checkpoint folders that hangdog has made in `root`, complete or not."""
    return [root / name for name in names(root) if _OUR_FOLDER.fullmatch(name) and not (root / name).is_symlink()]


def is_snapshot(folder: Path) -> bool:
    return "-" in folder.name


def manifest_in(folder: Path) -> Document | None:
    """Return the manifest of the state in this folder, or None if it holds no complete state."""
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or "hangdog" not in manifest:
        return None
    if manifest["hangdog"] > VERSION:
        raise shards.DamagedState(f"{folder} has format {manifest['hangdog']}, which needs a newer hangdog")
    return manifest


def complete(root: Path, training: int | None = None) -> list[tuple[Path, Document]]:
    """Return (folder, manifest) of each complete checkpoint, newest first: all, or of the job's nth training loop."""
    manifests = ((folder, manifest_in(folder)) for folder in folders(root))
    found = [(folder, each) for folder, each in manifests if each and training in (None, each["training"])]
    return sorted(found, key=lambda pair: (pair[1]["step"], pair[1]["time"]), reverse=True)


def checkpoint_notes(root: Path, training: int) -> list[Path]:
    """Return the JSON files that point to Lightning's or the Trainer's checkpoint of the nth training, newest first."""
    found = [checkpoint_note(root, training)]
    with contextlib.suppress(OSError, shards.DamagedState, TypeError):
        if set(read_json(older := root / f"checkpoint-{training}.json")) == {"path", "step"}:  # as releases named it
            found.append(older)
    return [path for path in found if path.exists()]


def checkpoint_note(root: Path, training: int) -> Path:
    """Return the path of the JSON file that points to a framework's latest checkpoint of the job's nth training."""
    return root / f"hangdog-checkpoint-{training}.json"


def framework_file(root: Path, training: int, kind: str) -> Path:
    """Return the path of one of the small files that go with a training under Lightning or the Trainer."""
    return root / f"hangdog-framework-{training}.{kind}"


def remove_tensors(folder: Path, spare: Iterable[str] = ()) -> None:
    """Remove the large files that hangdog wrote in a state's folder, except those named in `spare`."""
    for name in filter(_OUR_TENSORS.fullmatch, set(names(folder)).difference(spare)):
        (folder / name).unlink(missing_ok=True)


def remove(folder: Path, keep_records: bool = False) -> None:
    (folder / MANIFEST).unlink(missing_ok=True)  # This goes first, so that a kill leaves no state with holes.
    remove_tensors(folder)
    if not keep_records:
        for name in filter(_OUR_RECORDS.fullmatch, names(folder)):
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It stays if the user has put a file there.
            folder.rmdir()


def _is_over(folder: Path) -> bool:
    """Return whether nobody is saving into this folder any more. Another job may share the run folder."""
    return OUTCOME in names(folder) or time.time() - folder.stat().st_mtime > ABANDONED_AFTER_S


def prune(latest: Path, training: int) -> None:
    """Delete a training's older checkpoints and failed saves, now that the checkpoint `latest` is complete."""
    root, token = latest.parent, latest.name.partition(".")[0]
    found = dict(complete(root))
    usable = [each for each in found if found[each]["training"] == training and not refusal_of(each, found[each])]
    kept = [latest] if training == DISCOVERED else usable[:KEPT]
    for folder in set(folders(root)).difference(kept):
        if found[folder]["training"] == training if folder in found else _is_over(folder):
            # This attempt's own folders stay, empty, since their numbers tell the nodes which save is the next.
            remove(folder, keep_records=folder.name.startswith(token) and not is_snapshot(folder))


def remove_trainings(root: Path, trainings: set[int], tokens: Iterable[str] = ()) -> None:
    """Delete the states of the trainings with these numbers or tokens, and `root` too if it is then empty."""
    found, own = dict(complete(root)), tuple(tokens)
    for folder in folders(root):
        if (
            found[folder]["training"] in trainings
            if folder in found
            else folder.name.startswith(own) or _is_over(folder)
        ):
            remove(folder)
    (root / CROWDED).unlink(missing_ok=True)
    for training in trainings:
        for path in (*checkpoint_notes(root, training), *root.glob(framework_file(root, training, "*").name)):
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        root.rmdir()
