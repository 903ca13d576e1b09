"""Ranks how sure a report of a job without progress is. Until the job moves, the reported grade never falls."""

from enum import IntEnum

from .report import Report


class Grade(IntEnum):
    NONE = 0
    STALLED = 1  # quiet for too long
    WAY_OUT = 2  # a part is stuck, and the job may end or replace it by itself
    LIKELY = 3  # hung, unless a search or a measurement has erred
    LIKELY_OVERDUE = 4  # and still so at the stall limit, which makes it as good as hung
    HUNG = 5


def grade_of(report: Report, overdue: bool = False) -> Grade:
    if report.verdict != "stalled":
        return Grade.HUNG if report.verdict == "hung" else Grade.NONE
    if report.way_out:
        return Grade.WAY_OUT
    if report.likely_hung:
        return Grade.LIKELY_OVERDUE if overdue else Grade.LIKELY
    return Grade.STALLED
