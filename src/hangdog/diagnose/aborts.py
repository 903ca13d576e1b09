"""Explains an abort at a collective's time-out by the hang before it: the rank that timed out is a victim."""

from collections.abc import Callable

from msgspec.structs import replace

from ..model.evidence import Evidence
from ..model.report import Report

TIMED_OUT = "The job stayed like this until the time-out of a process group aborted it."


def explain(evidence: Evidence, diagnose: Callable[[Evidence, bool], Report]) -> Report:
    """`evidence` has the last look before the abort, and then one at what was left."""
    before, *after = evidence.snapshots
    evidence = replace(evidence, timed_out=False)
    crash = diagnose(replace(evidence, snapshots=tuple(after)), True)
    hang = diagnose(replace(evidence, snapshots=(before,), exit_status=None, overdue=True), False)
    if not hang.findings:
        return crash
    hang.findings[0].evidence = [*hang.findings[0].evidence, TIMED_OUT]
    # That ranks which wait fail at the time-out is no further fault. Any other rank's failure is.
    waiting = {rank for position in hang.positions if not position.culprit for rank in position.ranks}
    faults = [each for each in crash.findings if each.cause == "gpu-fault" or not waiting.intersection(each.ranks)]
    return replace(hang, verdict="crashed", findings=[*hang.findings, *faults], likely_hung=False, way_out="")
