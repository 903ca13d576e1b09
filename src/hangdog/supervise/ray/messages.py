"""What a supervisor and its outposts on a Ray cluster write to each other, in Ray's key-value store."""

import msgspec

from ...model.status import RankStatus


class Orders(msgspec.Struct):
    """To all outposts. A count that changes asks for something once."""

    beat: int = 0
    looks: int = 0
    thorough: bool = False
    stalled: bool = False
    work_samples: int = 0
    limit_s: float = 0.0


class Script(msgspec.Struct):
    """The driver's main file. Ray sends its functions to the workers, but not their text."""

    file: str
    text: str


class Tidings(msgspec.Struct):
    """From one outpost, every second."""

    node: str
    beat: int = 0
    progress: int = 0
    life: int = 0
    patience_s: float = 0.0
    ranks: list[RankStatus] = []
    warnings: list[str] = []


class Sighting(msgspec.Struct):
    """An outpost's answer to the order to look."""

    evidence: msgspec.Raw
    collective_s: float | None


def address(key: str, *parts: object) -> bytes:
    """The store's key for a letter of the job with that key."""
    return "/".join(map(str, (key, *parts))).encode()
