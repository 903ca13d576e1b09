"""Findings that only quote an event: a message of the scheduler, the kernel, NCCL or torch, or an unanswered prompt."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from ...libraries import cpython, nccl, torch_core
from ...model.causes import Cause
from ...model.events import Absent, Cancelled, Event, KernelStall, NcclTrouble, ProcessEvent, Prompt
from ...model.ranks import name_ranks
from ...model.report import ProcessRef
from ..logs.state import NODE_FAILURE
from ..wording.names import at, place
from .base import Candidate, Tier, from_events
from .context import RuleContext

_NODE_FIX = "submit it again, and tell whoever runs the cluster: `sacct -j JOB` and slurmctld's log name the node."
_DRIVER_FIX = "no signal ends such a process: reboot the node, and look for `Xid` in `dmesg -T`."
_SERVER_FIX = "the job goes on once the server is back: tell whoever runs it. A local copy of the data avoids it."
_TASK_FIX = "`sudo cat /proc/{pid}/stack` shows where; check the storage that the job reads and writes."
_LINK_FIX = "check its cable and its port on the switch (`ibstat`, `ip link`), and restart without that node."
_HANG_UP_FIX = "start it under `tmux` or `setsid`. `nohup` is not enough for torchrun, which handles SIGHUP itself."
_WATCHDOG = "torch's NCCL watchdog itself stopped, as it does behind a CUDA call that never returns"

# The tier, cause, summary and fix of each kind of event. The texts may name its fields, and the words added below.
_ROWS: dict[str, tuple[Tier, Cause, str, str]] = {
    "node": (Tier.STATED, "rank-exited", "{the_node} failed, and the job was ended", _NODE_FIX),
    **{f"nccl {kind}": (Tier.FAILURE, *row) for kind, row in nccl.TROUBLES.items()},
    "debugger": (Tier.FAILURE, "awaiting-input", "{who} waits for an answer in a debugger{at}", cpython.BREAKPOINT_FIX),
    "prompt": (Tier.FAILURE, "awaiting-input", "{who} waits for an answer to a prompt{at}", cpython.PROMPT_FIX),
    "task gpu": (Tier.CIRCUMSTANCE, "gpu-stuck", "{name} (pid {pid}) is stuck in the GPU driver", _DRIVER_FIX),
    "file-server": (Tier.CIRCUMSTANCE, "blocked-io", "the file server {name} does not answer", _SERVER_FIX),
    "task file-system": (Tier.CIRCUMSTANCE, "blocked-io", "{name} (pid {pid}) is stuck in a file system", _TASK_FIX),
    "link": (Tier.CIRCUMSTANCE, "network-unreachable", "the link {name} went down{on_node}", _LINK_FIX),
    "hang-up": (Tier.CIRCUMSTANCE, "rank-exited", "SIGHUP ended the job, as when its terminal closes", _HANG_UP_FIX),
    "absent": (Tier.POSITION, "unknown", "{who} did not come to a call that the others made", "{next_step}"),
    "task": (Tier.POSITION, "unknown", "{name} (pid {pid}) is stuck in the kernel", _TASK_FIX),
    "nccl watchdog-stuck": (Tier.POSITION, "unknown", _WATCHDOG, "{next_step}"),
}
_EVIDENCE = {
    Cancelled: "the log says so",
    NcclTrouble: "NCCL reported it{on_node}",
    Prompt: "no step follows its prompt",
    KernelStall: "the kernel reported it, and does not say that it is over",
    Absent: "torch itself names {who}",
}


def _row_of(context: RuleContext, event: Event) -> str | None:
    """Return the name of the message template for a logged event, such as `link`, or None if it is not a cause."""
    match event:
        case Cancelled() if event.reason == NODE_FAILURE:
            return "node"
        case Cancelled() if context.ending.hung_up and event is context.ending.cancellation:
            return "hang-up"
        case NcclTrouble() if event.order < context.ending.first_timeout:  # Ranks that abort break connections too.
            return None if event.kind == "watchdog-stuck" and context.waiting else f"nccl {event.kind}"
        case Prompt() if event is context.events(Prompt)[-1]:
            return "debugger" if event.debugger else "prompt"
        case KernelStall(kind="task", subsystem=""):
            return "task" if torch_core.may_be_in_a_job(event.name) else None
        case KernelStall(kind="task"):
            back = any(
                each.ended and each.subsystem and each.order >= event.order for each in context.events(KernelStall)
            )
            return None if back and event.subsystem == "file-system" else f"task {event.subsystem}"
        case KernelStall(ended=False):
            return event.kind
    return "absent" if isinstance(event, Absent) else None


def reported_event(context: RuleContext) -> Iterator[Candidate]:
    """Yield a finding for each kind of logged event that can stop a job, such as a failed node or a link down."""
    by_row: dict[str | None, list[Event]] = defaultdict(list)
    for event in context.job.evidence.events:
        by_row[_row_of(context, event)].append(event)
    for key, (tier, cause, summary, fix) in _ROWS.items():
        if not (events := by_row.get(key)):
            continue
        first, ranks = events[0], {rank for each in events for rank in _culprits(each, cause)}
        stack, on_node = first.stack if isinstance(first, Prompt) else (), f" on {first.node}" if first.node else ""
        words = asdict(first) | {"who": name_ranks(ranks) if ranks else "the job", "at": at(stack), "on_node": on_node}
        words["the_node"] = f"the node {first.node}" if first.node else "a node"
        words["next_step"] = context.next_step()
        evidence = [_EVIDENCE[type(first)].format_map(words), other_ends(events)]
        found = from_events(cause, summary.format_map(words), events, evidence, fix.format_map(words), ranks)
        found.locations = place(context.job, stack)
        found.processes = [ProcessRef(first.node, None, None)] if key == "node" and first.node else []
        yield Candidate(tier, found)


def _culprits(event: Event, cause: Cause) -> Sequence[int]:
    """Return the ranks that a logged event blames. A rank that reports a network fault has only noticed it."""
    if isinstance(event, Absent):
        return event.ranks
    is_own = cause in ("awaiting-input", "resource-exhausted")
    return [event.rank] if is_own and isinstance(event, ProcessEvent) and event.rank is not None else []


def other_ends(events: Sequence[Event]) -> str | None:
    """Return a phrase that lists the peer addresses in these events' NCCL errors, or None if they name none."""
    peers = sorted({each.peer for each in events if isinstance(each, NcclTrouble) and each.peer})
    return f"at the other end: {', '.join(peers[:4])}" if peers else None
