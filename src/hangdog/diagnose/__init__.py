"""`Evidence` to waits to graph to findings. A pure function: no I/O and no clock, so any incident can be replayed."""

from ..model.evidence import Evidence
from ..model.nodes import host_of
from ..model.report import SCHEMA, MergedStack, Report
from . import aborts, causes, motion, overview
from .causes import crash, gpu_faults
from .devices import devices
from .hindsight import diagnose_log
from .job import JobIndex
from .proof import wording
from .proof.verdict import likely_stuck, prove
from .proof.waits import build_graph


def diagnose(evidence: Evidence, two_looks: bool = True) -> Report:
    """With `two_looks` off, it is only a forecast: what the last look would prove if another agreed with it."""
    if evidence.origin == "logs":
        return diagnose_log(evidence)
    if evidence.timed_out and len(evidence.snapshots) > 1:
        return aborts.explain(evidence, diagnose)
    job = JobIndex(evidence)
    counts = [process.progress for process in job.now.processes if process.progress]
    steps = [each.resumed_at + each.steps for each in counts]
    report = Report(SCHEMA, "inconclusive", quiet_s=evidence.quiet_s, step=max(steps, default=0) or None)
    report.checkpoint_step = max((each.checkpoint_step or 0 for each in counts), default=0) or None
    if evidence.healed and (mended := crash.healed(job)):
        report.verdict, report.findings, report.actions = "crashed", [mended[0]], [mended[1]]
        return report
    if evidence.exit_status is not None:
        if evidence.exit_status and (first := crash.finding(job)):
            report.verdict, report.findings = "crashed", [first]
        if evidence.exit_status and (fault := gpu_faults.fault(job, devices(job))):
            report.verdict, report.findings = "crashed", [fault, *report.findings]
        report.faulty_nodes = _faulty_nodes(job, report)
        return report
    if not job.roots:
        return report

    graph = build_graph(job, two_looks)
    stuck = [root for root in job.roots if root in graph.stuck]
    proof = prove(job, graph, two_looks)
    attached = evidence.origin == "attach"
    glance = attached and not stuck and not motion.is_moving(job)
    early = proof.grade or proof.way_out_is_known or (attached and stuck)
    report.verdict = "stalled" if early or evidence.overdue or glance else "healthy"
    if report.verdict != "healthy":
        report.findings = causes.findings(job, graph, stuck or job.roots)
    wording.state(job, proof, report)
    report.positions = overview.positions(job, graph, report.findings[0] if report.findings else None)
    report.stacks = overview.merged_stacks(job, graph) if two_looks else []
    report.unseen = overview.unseen(job, graph)
    report.faulty_nodes = _faulty_nodes(job, report)
    if glance:
        motion.temper(job, report)
    return report


def stuck_threads(evidence: Evidence) -> set[tuple[str, int]]:
    """The node and tid of each thread that is hung or likely hung, whether or not the job depends on it."""
    job = JobIndex(evidence)
    threads = [actor for process in job.now.processes if not process.exit for actor in job.actors(process)]
    two_looks = len(evidence.snapshots) > 1
    stuck = likely_stuck(build_graph(job, two_looks, also=threads), two_looks)
    return {(actor.process.node, actor.thread.tid) for actor in threads if actor in stuck}


def every_stack(evidence: Evidence) -> list[MergedStack]:
    job = JobIndex(evidence)
    return overview.merged_stacks(job, build_graph(job), most=None)


def _faulty_nodes(job: JobIndex, report: Report) -> list[str]:
    if not report.findings:
        return []
    first = report.findings[0]
    blamed = [each.host for each in first.processes] if first.cause in ("network-unreachable", "gpu-fault") else []
    return sorted({*blamed, *map(host_of, job.now.silent_nodes)} - {""})
