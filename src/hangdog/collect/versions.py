"""Finds the distribution and version that an installed file belongs to, from the metadata beside it."""

import functools
from collections.abc import Iterable
from pathlib import Path

from ..deadline import within
from ..libraries.paths import installed_path, is_standard, package_of

DEADLINE_S = 2.0


def of_files(files: Iterable[str]) -> dict[str, str]:
    """Map the package of each installed file to its release, such as `sklearn` to `scikit-learn 1.9.1`."""
    paths = ((file, path) for file in files if (path := installed_path(file)) and not is_standard(path))
    places = {(file.removesuffix(path), package_of(path)) for file, path in paths if file.endswith(path)}
    try:
        return within(DEADLINE_S, _releases, sorted(places))
    except TimeoutError:
        return {}


def _releases(places: list[tuple[str, str]]) -> dict[str, str]:
    return {package: release for root, package in places if (release := _release(root, package))}


@functools.lru_cache(maxsize=256)
def _release(root: str, package: str) -> str:
    try:
        folders = sorted(Path(root).glob("*.dist-info"))
        named = (each for each in folders if each.name.lower().startswith(f"{package.lower()}-"))
        listing = (each for each in folders if _has_installed(each, package))
        found = next(named, None) or next(listing, None)
    except OSError:
        return ""
    name, _, version = found.stem.partition("-") if found else ("", "", "")
    return f"{name.replace('_', '-')} {version}".strip()


def _has_installed(metadata: Path, package: str) -> bool:
    record = metadata / "RECORD"
    return record.is_file() and f"\n{package}/".encode() in b"\n" + record.read_bytes()
