"""Defines the result of `hangdog doctor`, which is the document that `--json` prints."""

from typing import Literal

import msgspec

SCHEMA = 1

Outcome = Literal["pass", "warn", "fail", "unknown"]  # unknown: the check could not be made


class Check(msgspec.Struct):
    name: str
    status: Outcome
    summary: str
    fix: str = ""
    evidence: list[str] = []


class Checkup(msgspec.Struct):
    schema: int
    node: str
    ok: bool  # no check failed
    checks: list[Check]
    versions: dict[str, str | None] = {}  # for a bug report; None where one was not found
