"""Defines the summaries of past and present runs that `hangdog status` prints for a folder of runs."""

import msgspec


class Episode(msgspec.Struct):
    """Sums up one hang, stall or crash of a run: its final verdict, its cause and the time that it cost."""

    path: str  # of that incident
    time: float
    verdict: str
    cause: str
    line: str  # `file:line`; empty where the finding has none
    nodes: list[str]  # of the culprits
    lost_s: float
    saved_s: float
    gpus: int


class Run(msgspec.Struct):
    dir: str
    state: str  # its worst node's; or `not reporting`, or `unknown` where no node has reported
    time: float  # of its last sign of life
    ranks: int
    episodes: list[Episode]
    lost_s: float
    saved_s: float


class Tally(msgspec.Struct):
    """Totals the count and lost time of the hangs, stalls and crashes that share a cause, source line or node."""

    name: str
    incidents: int
    runs: int
    lost_s: float
    saved_s: float
    gpu_hours_lost: float


class DamagedFile(msgspec.Struct):
    dir: str
    reason: str


class Overview(msgspec.Struct):
    runs: list[Run]  # the newest first
    damaged: list[DamagedFile]
    total: Tally
    by_cause: list[Tally]  # each of these has the costliest first
    by_line: list[Tally]
    by_node: list[Tally]
