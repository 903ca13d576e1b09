"""The rules, each from a `Scene` to the candidates that it sees there. `rank` chooses among them.

A rule asks what the evidence holds, never where it came from, and never what another rule has found.
"""

from collections.abc import Callable, Iterable, Iterator

from ...model.report import NOT_UNDERSTOOD
from . import (
    abandoned,
    background,
    endings,
    exiting,
    failures,
    faults,
    forks,
    gpu,
    gpu_faults,
    locks,
    machine,
    mismatch,
    nccl,
    network,
    queues,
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

# The ids go into reports, so they stay as they are. The order decides only within a tier.
RULES: dict[str, Rule] = {
    # What was seen to fail
    "driver-fault": gpu_faults.driver_fault,
    "library-message": failures.library_message,
    "wrong-address": rendezvous.wrong_address,
    "late-node": rendezvous.late_node,
    "dead-link": network.dead_link,
    "node-failure": endings.node_failure,
    "healed-worker": failures.healed_worker,
    "first-failure": failures.first_failure,
    "rank-gone": failures.rank_gone,
    "finished-early": exiting.finished_early,
    "oom-kill": machine.out_of_memory,
    "nccl-trouble": nccl.trouble,
    "printed-prompt": still_moving.printed_prompt,
    # Where a rank's waits end
    "cannot-exit": exiting.cannot_exit,
    "pool-lost-in-fork": forks.pool_left_behind,
    "thread-lost-in-fork": forks.thread_left_behind,
    "actor-cycle": tasks.actor_cycle,
    "never-placed": tasks.never_placed,
    "reports-alone": tasks.reports_alone,
    "failed-unfetched": tasks.failed_unfetched,
    "uncalled-rank": tasks.uncalled_rank,
    "background-collective": background.lone_collective,
    "wait-cycle": locks.cycle,
    "helper-locked-out": locks.helper_locked_out,
    "suspended": still_moving.suspended,
    "dropped-item": workers.dropped_item,
    "dead-worker": workers.dead_worker,
    "dead-thread": threads.dead_thread,
    "task-never-done": queues.task_never_done,
    "starved-pool": queues.starved_pool,
    "nobody-provides": abandoned.nobody_provides,
    "manager-lock": abandoned.manager_lock,
    "asyncio-lock": locks.asyncio_lock,
    "vanished-worker": workers.vanished_worker,
    "reentered-lock": locks.reentered_lock,
    "unread-queue": locks.unread_queue,
    "build-lock": locks.build_lock,
    "prompt": still_moving.prompt,
    "forked-alone": forks.forked_alone,
    "at-work": still_moving.at_work,
    "running": still_moving.running,
    "blocked-call": still_moving.blocked_call,
    "polling": still_moving.polling,
    # How the ranks differ
    "gpu-left-behind": gpu.left_behind,
    "swallowed-exception": mismatch.swallowed_exception,
    "loader-ran-out": uneven.loader_ran_out,
    "printed-end": uneven.printed_end,
    "printed-failure": workers.lost_helper,
    "left-the-loop": mismatch.left_the_loop,
    "different-calls": mismatch.different_calls,
    "rival-threads": mismatch.rival_threads,
    "nccl-different-calls": nccl.different_calls,
    # What else would stop a job
    "named-absent": waiting.named_absent,
    "kernel-stall": machine.kernel_stall,
    "link-down": machine.link_down,
    "nccl-cannot-connect": rendezvous.cannot_connect,
    "store-timeout": rendezvous.store_timeout,
    "nccl-set-up": rendezvous.unfinished_set_up,
    "roll-call": rendezvous.roll_call,
    "group-incomplete": rendezvous.group_incomplete,
    "peer-gone": waiting.peer_gone,
    "nccl-watchdog-stuck": nccl.watchdog_stuck,
    "wait-not-understood": still_moving.not_understood,
    "suspect-gpu": gpu_faults.suspect_gpu,
    "own-kernel": gpu.own_kernel,
    "gpu-pattern": gpu.pattern,
    "first-collective": nccl.first_collective,
    # Only where the job waits
    "ranks-unseen": waiting.ranks_unseen,
    "all-in-one-call": waiting.all_in_one_call,
    "awaits-gpu": gpu.awaits_gpu,
    "gave-up": waiting.gave_up,
    "launcher-exit": endings.launcher_exit,
    NOT_UNDERSTOOD: endings.error_not_understood,
    "nothing-shown": endings.nothing_shown,
    "other-fault": faults.other_faults,
}


def candidates(context: RuleContext) -> Iterator[Candidate]:
    """What all the rules offer, in their order, each finding marked with its rule's id."""
    for name, rule in RULES.items():
        for candidate in rule(context):
            candidate.finding.rule = name
            yield candidate
