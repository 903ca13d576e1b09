"""Builds the phrases that the notices of a slow rank and of a slowdown share."""

from ..model.pace import DeviceUse, Spot
from .words import at

CLOCK_FIX = (
    "Check that GPU's cooling, power and clock settings with `nvidia-smi -q -d PERFORMANCE`, or leave its node out."
)
MOST = 0.5

_DOING = {"data": "loading data", "waiting": "waiting for other ranks", "saving": "saving", "validation": "validating"}
_INSIDE = {"worker": ", in a loader's worker", "backward": ", in the backward pass", "": ""}


def seconds(value: float) -> str:
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.{0 if value >= 0.01 else 1}f} ms"


def where(spot: Spot, share: float) -> str:
    """Return a sentence on the spot that has this share of the extra time."""
    doing = f" {_DOING[spot.part]}" if spot.part in _DOING else ""
    line = at(spot.frames) or ("" if doing else " outside the job's own code")
    subject = "Most of the extra time is" if share >= MOST else "The extra time is spread out, and its largest part is"
    return f"{subject} spent{doing}{line}{_INSIDE[spot.inside]}."


def clock(gpu: DeviceUse) -> str:
    state = f"is throttled by {gpu.throttled}" if gpu.throttled else "is slow"
    return f"GPU {gpu.index} {state}: it runs at {gpu.clock_mhz:.0f} MHz"
