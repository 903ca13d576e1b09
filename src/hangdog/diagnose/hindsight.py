"""The diagnosis of a log. It can show where a job waited and what failed, but never that it could not have gone on."""

from ..model.base import Quote
from ..model.events import Cancelled, Milestone, Step, TaskExit
from ..model.evidence import Evidence
from ..model.report import SCHEMA, Finding, ProcessRef, Report, Verdict
from ..model.units import duration
from . import causes, motion, overview
from .causes import crash, departure, gpu, machine, messages, own_words, startup, transport
from .causes.base import MOST_QUOTES, WHILE_IT_HANGS, blame, quoting
from .job import JobIndex
from .names import error_text, place, process_name
from .proof.graph import Graph
from .proof.waits import build_graph
from .rewind import Past, awaits_gpu, rewind

_SPINNING_FIX = (
    "a thread that waits for its GPU also uses the CPU: collect `nvidia-smi` twice, or run `hangdog attach PID`."
)


def diagnose_log(evidence: Evidence) -> Report:
    past = rewind(evidence)
    job = JobIndex(past.evidence)
    graph = build_graph(job)
    steps = [step for step in job.steps if step.unit == "step"]
    report = Report(SCHEMA, "healthy", quiet_s=evidence.quiet_s, step=steps[-1].count if steps else None)
    report.unseen = overview.unseen(job, graph)
    if found := _findings(job, graph, past) or _last_resort(job, past):
        report.verdict, report.findings = _verdict(job, past, found[0]), found[: causes.MOST_FINDINGS]
        report.positions = [each for each in overview.positions(job, graph, found[0]) if each.doing != "not seen"]
        report.stacks = overview.merged_stacks(job, graph)
    if past.invented_ranks:
        for finding in report.findings:
            finding.ranks, finding.processes = [], [ProcessRef(ref.host, ref.pid, None) for ref in finding.processes]
    return report


def _findings(job: JobIndex, graph: Graph, past: Past) -> list[Finding]:
    """Failures first, then what the waits show, then what might lie behind a wait that shows nothing."""
    of_gpus = gpu.findings(job)
    failure = crash.finding(job)
    waits = _of_waits(job, graph, past)
    found = [each for each in of_gpus if each.cause == "gpu-fault"]
    found += filter(None, (messages.finding(job, past.victims), failure or machine.out_of_memory(job, waits)))
    found += filter(None, (transport.failure(job), own_words.finding(job, graph, waits)))
    if not found:
        found += [each for each in waits if each.cause not in ("unknown", "rendezvous-incomplete")]
        found += filter(None, (transport.different_calls(job), machine.stall(job), startup.finding(job)))
        found += filter(None, [own_words.cannot_exit(job) if past.finished else None])
        if not any(each.ranks for each in waits) or job.now.gpus:
            found += [*of_gpus, *filter(None, [transport.first_collective(job)])]
        found += waits
    best: dict[str, Finding] = {}
    for finding in sorted(found, key=lambda each: each.cause == "unknown"):
        best.setdefault(finding.cause, finding)
    for finding in best.values():
        finding.quotes = list(dict.fromkeys([*finding.quotes[: MOST_QUOTES - 2], *_grounds(job, graph)]))[:MOST_QUOTES]
    named = [finding for finding in best.values() if finding.cause != "unknown"]
    return named or list(best.values())


def _of_waits(job: JobIndex, graph: Graph, past: Past) -> list[Finding]:
    shown = [root for root in job.roots if root.thread.stack or graph.waits[root].operation]
    if not shown or (not past.timed_out and motion.is_moving(job)):
        return []
    found = causes.findings(job, graph, job.roots)
    if not past.timed_out and (left := [pair for pair in past.victims if crash.lost_its_peer(pair[1])]):
        return [departure.unseen(job, left, found[0].ranks if found[0].cause == "unknown" else [])]
    # Ranks that wait for their GPUs spin, all at one line. The one to look at is the one that is elsewhere.
    on_gpu = {root.process.pid for root in shown if awaits_gpu(root.thread)}
    spinning = [
        each
        for each in found
        if each.cause == "busy-loop"
        and (2 * len(each.ranks) > len(shown) > 1 or {ref.pid for ref in each.processes} <= on_gpu)
    ]
    found = [each for each in found if each not in spinning] or found
    found.sort(key=lambda each: len(each.ranks) if each.cause == "unknown" else 0)
    repeated = job.evidence.overdue or any(job.earlier(root) for root in shown)
    for finding in found:
        if any(finding is each for each in spinning):
            finding.cause, finding.fix = "unknown", _SPINNING_FIX
        elif finding.cause == "busy-loop" and not repeated:
            finding.cause = "unknown"
            finding.fix = "one dump cannot tell work from a loop: take another, or run `hangdog attach PID`."
        elif finding.cause == "unknown" and "hangdog attach" not in finding.fix:
            finding.fix = WHILE_IT_HANGS
    return found


def _grounds(job: JobIndex, graph: Graph) -> list[Quote]:
    """A line for each way in which ranks wait, and one for each dump."""
    quotes: dict[object, Quote] = {}
    for root in job.roots:
        wait = graph.waits[root]
        if told := (wait.operation.quotes[:1] if wait.operation else ()) or root.thread.quotes[-1:]:
            quotes.setdefault((wait.what, wait.operation and wait.operation.sizes, root.thread.stack), told[0])
    return list(quotes.values())


def _last_resort(job: JobIndex, past: Past) -> list[Finding]:
    events = job.evidence.events
    last = [event for event in events if isinstance(event, Step | Milestone)][-1:]
    ends = [event for event in events if isinstance(event, Cancelled | TaskExit)]
    quiet = duration(job.evidence.quiet_s or 0)
    if past.victims:
        process, error = past.victims[0]
        summary = f"{process_name(job, process)} gave up waiting, and the log does not show what kept the other side"
        evidence = [f"it raised {error_text(error)}"]
        found = blame(job, "unknown", summary, [], place(job, error.stack), evidence, WHILE_IT_HANGS)
        found.quotes = list(error.quotes)
        return [found]
    if past.finished and job.evidence.overdue and ends:
        summary = f"the job said that it was done, and was still there {quiet} later"
        return [quoting(job, "exit-blocked", summary, [*last, *ends], [summary], WHILE_IT_HANGS)]
    if past.finished and not past.ended:
        return []
    if past.ended and not any(isinstance(event, Cancelled) for event in ends):
        summary = "the job was ended or failed, and the log does not say why"
        found = quoting(job, "unknown", summary, ends, [], "give `hangdog explain` every node's log, and `dmesg -T`.")
        return [found]
    summary = (
        f"the log shows no step for {quiet}, and no reason" if job.evidence.overdue else "the log shows no failure"
    )
    return [quoting(job, "unknown", summary, [*last, *ends], [], WHILE_IT_HANGS)]


def _verdict(job: JobIndex, past: Past, first: Finding) -> Verdict:
    cancelled = any(isinstance(event, Cancelled) for event in job.evidence.events)
    if first.cause == "unknown" and not job.evidence.overdue and not past.victims and not transport.is_stuck(job):
        return "crashed" if past.ended and not cancelled else "inconclusive"
    return "crashed" if (past.ended and not cancelled) or past.timed_out else "stalled"
