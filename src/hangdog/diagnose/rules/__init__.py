"""Lists the rules. Each turns a `RuleContext` into candidate findings, and `rank` chooses among them.

A rule asks what the evidence holds, never where it came from, and never what another rule has found.
"""

from collections.abc import Callable, Iterable, Iterator

from ...model.report import NOT_UNDERSTOOD
from . import (
    background,
    endings,
    events,
    exiting,
    failures,
    faults,
    forks,
    gpu,
    gpu_faults,
    known_waits,
    locks,
    loops,
    lost_node,
    mismatch,
    native_locks,
    nccl,
    network,
    rendezvous,
    still_moving,
    tasks,
    threads,
    uneven,
    waiting,
    workers,
)
from .base import Candidate
from .context import RuleContext

Rule = Callable[[RuleContext], Iterable[Candidate]]

# The ids go into reports. The order decides only within a tier.
RULES: dict[str, Rule] = {
    # What was seen to fail
    "library-message": failures.library_message,
    "wrong-address": rendezvous.wrong_address,
    "late-node": rendezvous.late_node,
    "dead-link": network.dead_link,
    "lost-node": lost_node.lost_node,
    "healed-worker": failures.healed_worker,
    "first-failure": failures.first_failure,
    "rank-gone": failures.rank_gone,
    "oom-kill": faults.out_of_memory,
    # Where a rank's waits end
    "cannot-exit": exiting.cannot_exit,
    "lost-in-fork": forks.lost_in_fork,
    "never-placed": tasks.never_placed,
    "held-by-runtime": tasks.held_by_runtime,
    "failed-unfetched": tasks.failed_unfetched,
    "background-collective": background.lone_collective,
    "wait-cycle": locks.cycle,
    "helper-locked-out": locks.helper_locked_out,
    "library-lock": native_locks.library_lock,
    "gil-deadlock": native_locks.gil_deadlock,
    "stale-lock-file": loops.stale_lock_file,
    "empty-source": loops.empty_source,
    "dropped-item": workers.dropped_item,
    "dead-worker": workers.dead_worker,
    "releaser-gone": threads.releaser_gone,
    "task-never-done": threads.task_never_done,
    "asyncio-lock": locks.asyncio_lock,
    "known-wait": known_waits.known_wait,
    "blocked-call": still_moving.blocked_call,
    "no-progress": loops.no_progress,
    # How the ranks differ
    "gpu-left-behind": gpu.left_behind,
    "swallowed-exception": mismatch.swallowed_exception,
    "ended-early": uneven.ended_early,
    "printed-failure": workers.lost_helper,
    "different-calls": mismatch.different_calls,
    "rival-threads": mismatch.rival_threads,
    "nccl-different-calls": nccl.different_calls,
    # What else would stop a job
    "reported-event": events.reported_event,
    "still-at-work": waiting.still_at_work,
    "nccl-cannot-connect": rendezvous.cannot_connect,
    "never-joined": rendezvous.never_joined,
    "group-incomplete": rendezvous.group_incomplete,
    "only-victims": waiting.only_victims,
    "wait-not-understood": still_moving.not_understood,
    "gpu-fault": gpu_faults.gpu_fault,
    "silent-peer": lost_node.silent_peer,
    "gpu-pattern": gpu.pattern,
    "first-collective": nccl.first_collective,
    # Only where the job waits
    "in-collective": waiting.in_collective,
    "launcher-exit": endings.launcher_exit,
    NOT_UNDERSTOOD: endings.error_not_understood,
    "nothing-shown": endings.nothing_shown,
    "other-fault": faults.other_faults,
}


def candidates(context: RuleContext) -> Iterator[Candidate]:
    """Run every diagnosis rule in order, and yield the findings that they propose, each marked with its rule's id."""
    for name, rule in RULES.items():
        for candidate in rule(context):
            candidate.finding.rule = name
            yield candidate
