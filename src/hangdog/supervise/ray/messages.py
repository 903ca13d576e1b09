"""What a supervisor and its agents on a Ray cluster write to each other, in Ray's key-value store."""

import msgspec

from ...model.notices import Notice
from ...model.samples import RankSample
from ...model.status import RankStatus


class Orders(msgspec.Struct):
    """The supervisor's requests to its agents on Ray nodes. Raising a count asks once, as `looks` for a snapshot."""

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


class AgentHeartbeat(msgspec.Struct):
    """The progress of one Ray node's workers, which hangdog's agent there sends to the supervisor every second."""

    node: str
    beat: int = 0
    progress: int = 0
    life: int = 0
    patience_s: float = 0.0
    ranks: list[RankStatus] = []
    notices: list[Notice] = []
    samples: list[RankSample] = []


class LookResult(msgspec.Struct):
    """A snapshot of one Ray node's workers, with the age of their last collective, sent to the supervisor."""

    evidence: msgspec.Raw
    collective_s: float | None


def store_key(key: str, *parts: object) -> bytes:
    """Return the key in Ray's store for a message of the job that `key` identifies."""
    return "/".join(map(str, (key, *parts))).encode()
