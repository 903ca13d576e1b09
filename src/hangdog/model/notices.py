"""Defines a notice: one short paragraph on trouble in a job that still moves."""

from collections.abc import Iterable

import msgspec

from .report import Location


class Notice(msgspec.Struct):
    """One kind of trouble, with its fix. `ranks` and `locations` are as in a finding."""

    kind: str
    summary: str
    fix: str = ""
    step: int | None = None  # at which it first showed
    ranks: list[int] = []
    locations: list[Location] = []
    key: str = ""  # tells apart notices of one kind, and holds none of their figures
    time: float = 0.0
    node: str = ""  # that found it

    @property
    def identity(self) -> tuple[str, str]:
        return self.kind, self.key

    @property
    def paragraph(self) -> str:
        return f"{self.summary} {self.fix}".strip()


def merge_notices(notices: Iterable[Notice]) -> list[Notice]:
    """Return the first of each notice that several nodes may have found, oldest first."""
    merged: dict[tuple[str, str], Notice] = {}
    for notice in sorted(notices, key=lambda notice: notice.time):
        merged.setdefault(notice.identity, notice)
    return list(merged.values())
