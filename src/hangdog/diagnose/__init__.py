"""`Evidence` to waits to graph to findings. A pure function: no I/O and no clock, so any incident can be replayed."""

from ..model.events import NcclTrouble
from ..model.evidence import Evidence
from ..model.nodes import host_of
from ..model.report import SCHEMA, Action, Finding, MergedStack, Report, Verdict
from . import motion
from .job import Actor, JobIndex
from .logs.state import Ending, rewind
from .proof import wording
from .proof.graph import Graph
from .proof.verdict import likely_stuck, prove
from .proof.waits import build_graph
from .rank import rank
from .rules import candidates
from .rules.context import RuleContext
from .rules.endings import how_it_ended
from .wording import extent, overview
from .wording.details import with_details
from .wording.names import sentence


def diagnose(evidence: Evidence, two_looks: bool = True) -> Report:
    """Return a report that says whether the job in `evidence` is hung, stalled, crashed or healthy, and why.

    A hang is proved by two snapshots of all threads that agree. With `two_looks` off, the second is assumed to agree.
    """
    evidence, ending = rewind(evidence)
    job, two_looks = JobIndex(evidence), two_looks and ending.remains is None
    graph = build_graph(job, two_looks)
    context = RuleContext(job, graph, ending, _stopped(job, graph, ending))
    report = _blank_report(job, graph)
    if _is_over(job, ending):
        _judge_the_end(context, report)
    elif not evidence.has_kernel_state or ending.remains is not None:
        _judge_the_past(context, report)
    elif job.roots:
        _judge_a_look(context, report, two_looks)
    _blame_nodes(job, report)
    extent.describe(job, report)
    return report


def _findings(context: RuleContext) -> list[Finding]:
    return [with_details(context, each) for each in rank(candidates(context))]


def _is_over(job: JobIndex, ending: Ending) -> bool:
    """Whether the job has exited or has just replaced a failed loader worker, so its waits need no explanation."""
    return job.evidence.exit_status is not None or ending.healed is not None


def _stopped(job: JobIndex, graph: Graph, ending: Ending) -> list[Actor]:
    """Return the job's training threads that have stopped and need a diagnosis, or none if the job has ended."""
    if _is_over(job, ending):
        return []
    if job.evidence.has_kernel_state:
        return [root for root in job.roots if root in graph.stuck] or job.roots
    shown = any(root.thread.stack or graph.waits[root].operation for root in job.roots)
    return job.roots if shown and (ending.timed_out or not motion.is_moving(job)) else []


def _blank_report(job: JobIndex, graph: Graph) -> Report:
    counts = [process.progress for process in job.now.processes if process.progress]
    counted = _steps_finished(job, graph) or None
    printed = [step.count for step in job.steps if step.unit == "step"]
    report = Report(SCHEMA, "inconclusive", quiet_s=job.evidence.quiet_s, step=printed[-1] if printed else counted)
    report.checkpoint_step = max((each.checkpoint_step or 0 for each in counts), default=0) or None
    return report


def _steps_finished(job: JobIndex, graph: Graph) -> int:
    """Return the most steps that a process has finished, without those that are only queued on its GPU."""
    known = [each.progress for each in job.now.processes if each.progress and each.progress.queued is not None]
    if known:  # These also speak for a killed rank, of which only Python's count is left.
        return max(each.resumed_at + each.steps - (each.queued or 0) for each in known)
    awaited = ((root.process, graph.waits[root].operation) for root in job.roots)
    queued = {id(process): each.steps_since for process, each in awaited if each and not each.is_transfer}
    counts = ((each.progress, queued.get(id(each), 0)) for each in job.now.processes if each.progress)
    return max((progress.resumed_at + progress.steps - ahead for progress, ahead in counts), default=0)


def _judge_the_end(context: RuleContext, report: Report) -> None:
    ending = context.ending
    if (ending.failed or ending.healed) and (findings := _findings(context)):
        report.verdict, report.findings = "crashed", findings
    if ending.healed:
        _, remedy = ending.healed
        report.actions = [Action(remedy.kind, remedy.done, remedy.text)]
    elif report.findings and report.findings[0].cause in ("worker-died", "resource-exhausted"):
        refusals = [each for process in context.job.now.processes for each in process.remedies if not each.done]
        report.actions = [Action(each.kind, False, each.text) for each in refusals[-1:]]


def _judge_a_look(context: RuleContext, report: Report, two_looks: bool) -> None:
    job, graph, evidence = context.job, context.graph, context.job.evidence
    proof = prove(job, graph, two_looks)
    seems_stopped = evidence.sampled_only and (context.proved or not motion.is_moving(job))
    report.verdict, report.unseen = "healthy", overview.unseen(job, graph)
    if proof.grade or proof.watchdog_is_known or evidence.overdue or seems_stopped:
        report.verdict, report.findings = "stalled", _findings(context)
    wording.state(job, proof, report)
    # Either sign alone could pass: a file server may stall, and a link come back.
    if job.now.silent_nodes and not proof.grade and (findings := report.findings or _findings(context)):
        blamed = {each.host for each in findings[0].processes}
        if findings[0].rule in ("dead-link", "lost-node") and blamed <= set(map(host_of, job.now.silent_nodes)):
            report.verdict, report.findings = "crashed", findings
    report.worked_s = min((each.age_s for each in context.working.values()), default=None)
    if seems_stopped and not context.proved and motion.is_brief(job):
        report.verdict = "inconclusive" if report.findings[0].cause == "unknown" else report.verdict
        report.unseen.append(motion.BRIEFLY.format(job.now.time - evidence.snapshots[0].time))
    if blind := overview.blind_spot(job, report):
        report.blind, report.unseen = blind, [blind, *report.unseen]
    report.positions = overview.positions(job, graph, report.findings[0] if report.findings else None)
    report.stacks = overview.merged_stacks(job, graph) if two_looks else []


def _judge_the_past(context: RuleContext, report: Report) -> None:
    """Fill in the report from a log or a snapshot taken before an abort. These show waits, but prove no hang."""
    job, graph = context.job, context.graph
    report.verdict, report.findings, report.unseen = "healthy", _findings(context), overview.unseen(job, graph)
    if ended := how_it_ended(context):
        report.ended_by, report.ending = context.ending.ended_by, sentence(ended)
    for first in report.findings[:1]:
        report.verdict = _verdict_on_the_past(context, first)
        if context.ending.cancellation and report.ending != first.summary:
            first.evidence.append(report.ending)
        report.positions = [each for each in overview.positions(job, graph, first) if each.doing != "not seen"]
        report.stacks = overview.merged_stacks(job, graph)


def _verdict_on_the_past(context: RuleContext, first: Finding) -> Verdict:
    ending = context.ending
    if ending.remains is not None and not ending.failed:  # some of its ranks still run
        return "stalled"
    if ending.timed_out or ending.failed:
        return "crashed"
    watchdog_stuck = any(each.kind == "watchdog-stuck" for each in context.events(NcclTrouble))
    stopped = context.job.evidence.overdue or ending.victims or watchdog_stuck
    return "stalled" if stopped or first.cause != "unknown" else "inconclusive"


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


def _blame_nodes(job: JobIndex, report: Report) -> None:
    for first in report.findings[:1]:
        hosts = {each.host for each in first.processes} - {""}
        is_faulty = first.cause in ("network-unreachable", "gpu-fault") and not first.is_nodes_fault
        report.faulty_nodes = sorted({*(hosts if is_faulty else ()), *map(host_of, job.now.silent_nodes)})
        report.suspect_nodes = sorted(hosts) if first.is_nodes_fault == "if-it-recurs" else []
