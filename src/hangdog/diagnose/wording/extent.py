"""Adds to a report its time, the size of the job, and how much unsaved work is at stake."""

from ...model.report import Report
from ..job import JobIndex


def describe(job: JobIndex, report: Report) -> None:
    """Set the report's job name, time, rank and GPU counts, and training time since a checkpoint, where known."""
    ranks, report.job = job.ranks.values(), job.evidence.job
    told = max((each.world_size or 0 for each in ranks), default=0)
    report.rank_count = max(told, sum(len(each.ranks) for each in ranks)) or None
    used = {(each.node, gpu) for each in job.now.processes for gpu in each.gpus}
    report.gpu_count = len(used) + sum(len(each.gpus) * len(each.twins) for each in ranks) or None
    if job.evidence.has_clock and job.now.time:
        report.time = round(job.now.time, 3)
        report.abort_in_s, report.unsaved_s = _abort_in_s(job), _unsaved_s(job, report)


def _abort_in_s(job: JobIndex) -> float | None:
    left = []
    for membership in (each for process in job.ranks.values() if not process.exit for each in process.memberships):
        group = job.now.groups.get(membership.group)
        for operation in membership.pending:
            if timeout_s := operation.timeout_s or (group and group.timeout_s):
                left.append(timeout_s - (operation.age_s or job.evidence.quiet_s or 0))
    return round(max(0.0, min(left)), 1) if left else None


def _unsaved_s(job: JobIndex, report: Report) -> float | None:
    """Return the seconds of training since the job's own last checkpoint, or since it started."""
    series = next((each for each in job.evidence.history if each.metric == "steps" and each.points), None)
    if not series or not report.step:
        return None
    first = max(series.points, key=lambda point: (-point[1], point[0]))  # the last before it moved
    last = max(series.points, key=lambda point: (point[1], -point[0]))
    if last[1] == first[1]:
        return None
    saved_at = max([report.checkpoint_step or 0, *(p.progress.resumed_at for p in job.now.processes if p.progress)])
    return round(max(0.0, (report.step - saved_at) * (last[0] - first[0]) / (last[1] - first[1])), 1)
