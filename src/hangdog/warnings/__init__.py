"""Warns of trouble that shows while the job still moves. Each warning is one line."""

from ..model.health import Health
from . import growth, loaders, straggler


def find_warnings(health: Health) -> dict[str, str]:
    """Return warnings, such as of a memory leak, under keys that ignore their figures, so each is printed once."""
    checks = (loaders.uneven, loaders.restarts, loaders.crowding, growth.towards_limits, straggler.find)
    return {key: text for check in checks for key, text in check(health)}
