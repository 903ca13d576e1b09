"""Tells when tqdm's monitor thread is idle. Nearly every job has one, and it wakes every ten seconds."""

from __future__ import annotations

from .. import plugins
from ..objects import attribute
from ..search import ownership

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..subjects import Frames


def install(_: Any) -> None:
    plugins.subjects.append(_idle_monitor)


def _idle_monitor(frames: Frames) -> list[dict[str, Any]]:
    """Return an "idle" marker if the thread is tqdm's monitor, asleep with no bar to redraw; else an empty list."""
    places = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in frames[:3]]
    if places != [("threading", "wait"), ("threading", "wait"), ("tqdm._monitor", "run")]:
        return []
    monitor = frames[2][1]["self"]
    bars = attribute(monitor, "tqdm_cls")
    if any(ownership.of_class(type(each)) == ownership.OWN for each in (monitor, attribute(bars, "_lock"))):
        return []  # Each of its rounds runs the job's code.
    references = attribute(attribute(bars, "_instances"), "data")
    skips = [attribute(reference(), "miniters") for reference in list(references)]
    return (
        [{"type": "idle"}] if all(each is None or (type(each) in (int, float) and each <= 1) for each in skips) else []
    )
