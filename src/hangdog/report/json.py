"""Encodes report.json. Its JSON Schema ships beside this file, as report.schema.json."""

import msgspec

from ..model.report import Report


def encode(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report), indent=1) + b"\n"
