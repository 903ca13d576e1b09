from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

OnHang = Literal["report", "kill", "restart"]

GRACE_S = 35.0  # torchrun gives its workers 30 s
MAX_RESTARTS = 3
REPLACE_WITHIN_S = 600.0  # as long as torchrun waits at its rendezvous


@dataclass(frozen=True)
class Options:
    """The settings of `hangdog run`, from its flags and environment variables."""

    dir: Path | None = None
    dir_is_shared: bool = False  # it came from the environment, which other jobs may have too
    stall_after_s: float | None = None
    give_up_after_s: float | None = None
    on_hang: OnHang = "report"
    max_restarts: int = MAX_RESTARTS
    heal: bool = False
    rescue: bool = False
    notify: str | None = field(default=None, repr=False)  # a secret
    metrics: Path | None = None
    grace_s: float = GRACE_S
    nodes: int | None = None
    replace_within_s: float | None = None
    requeue: bool = False
    resume: bool = False
    snapshot_every: int | None = None
    time_to_save_s: float | None = None
    allow_inexact: bool = False
    drill: int | None = None  # a step

    def __post_init__(self) -> None:
        object.__setattr__(self, "resume", self.resume or bool(self.snapshot_every or self.drill))
        object.__setattr__(self, "rescue", self.rescue or self.resume)

    @property
    def acts(self) -> bool:
        return self.on_hang != "report" or self.heal or self.rescue

    @property
    def remedies(self) -> list[str]:
        wanted = {"heal": self.heal, "rescue": self.rescue, "resume": self.resume}
        wanted["restart"] = self.on_hang == "restart"
        return [name for name in wanted if wanted[name]]
