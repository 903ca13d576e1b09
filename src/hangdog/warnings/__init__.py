"""Trouble that can be seen while the job still moves. Each warning is one line, under a key that names its subject."""

from ..model.health import Health
from . import growth, loaders, straggler


def find_warnings(health: Health) -> dict[str, str]:
    """A warning keeps its key while its figures change, so that it is given once."""
    checks = (loaders.uneven, loaders.restarts, loaders.crowding, growth.towards_limits, straggler.find)
    return {key: text for check in checks for key, text in check(health)}
