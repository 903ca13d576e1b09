"""Parses the time stamps of logs, which may lack a year or a date."""

import re
from datetime import date
from typing import NamedTuple

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_DAY_S = 86400
_LEAP_YEAR = 2000
_STAMP = re.compile(
    rf"""(?: (?:\d{{4}}[-/]|\b[IWEF]|\[)(?P<month>\d\d?)[-/]?(?P<day>\d\d)[T\ _]
           | (?P<name>{"|".join(_MONTHS)})\ +(?P<named_day>\d\d?)\ )?
        (?<![\d:<])(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?![<\d])""",
    re.VERBOSE,
)


class Stamp(NamedTuple):
    day: int | None  # of the year
    second: int

    def since(self, earlier: "Stamp") -> int:
        """Return the signed seconds from `earlier` to this stamp, taking the shorter way round a day or a year."""
        seconds, period = self.second - earlier.second, _DAY_S
        if self.day is not None and earlier.day is not None:
            seconds, period = seconds + (self.day - earlier.day) * _DAY_S, 366 * _DAY_S
        return (seconds + period // 2) % period - period // 2


def find_stamp(text: str) -> Stamp | None:
    """Return the time stamp near the start of `text`, if there is one."""
    found = _STAMP.search(text, 0, 48)
    if not found:
        return None
    second = int(found["hour"]) * 3600 + int(found["minute"]) * 60 + int(found["second"])
    month = _MONTHS.index(found["name"]) + 1 if found["name"] else int(found["month"] or 0)
    try:
        day = date(_LEAP_YEAR, month, int(found["day"] or found["named_day"] or 0)).timetuple().tm_yday
    except ValueError:
        return Stamp(None, second)
    return Stamp(day, second)
