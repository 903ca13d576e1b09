"""Warns of trouble that shows while the job still moves. Each warning is one line."""

from ..model.health import Health
from . import growth, loaders, straggler


def find_warnings(health: Health) -> dict[str, str]:
    """Return the current warnings by key. A warning keeps its key as its figures change, so it is given once."""
    checks = (loaders.uneven, loaders.restarts, loaders.crowding, growth.towards_limits, straggler.find)
    return {key: text for check in checks for key, text in check(health)}
