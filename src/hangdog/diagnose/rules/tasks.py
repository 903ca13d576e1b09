"""Finds Ray tasks that never end: work that cannot be placed, a producer that raised, or a rank kept idle."""

from collections import Counter
from collections.abc import Iterator

from ...libraries import ray
from ...model.tasks import Demand, Owed
from ...model.threads import Results
from ..job import Actor, JobIndex
from ..wording.names import at, place, process_name, ranks_name
from .base import Candidate, Tier, blame
from .context import RuleContext, WaitPath
from .faults import exception_finding, kind_of
from .paths import PathEnd, PathRule

MOST_HOLDERS = 3


@PathRule
def failed_unfetched(path: WaitPath) -> PathEnd | None:
    """Find a wait on a Ray queue or the like, after a task has raised into a result that nobody fetches."""
    job, results = path.job, path.actor.thread.subject(Results)
    awaited = [job.by_actor.get(each.actor) for each in results.owed] if results else []
    if not awaited or not all(each and each.runner and each.runner.internal for each in awaited):
        return None
    idle = (each for each in job.runners if each.runner and not (each.runner.tasks or each.runner.driver))
    raised = [(each, error) for each in idle for error in each.errors if ray.ended_a_task(error)]
    if not raised:
        return None
    process, error = max(raised, key=lambda pair: pair[1].time)
    then = f", and {path.who} still waits for {path.wait.what}"
    why = "it has no call running, and Ray shows a task's exception only to whoever gets its result"
    found = exception_finding(job, [process], error, then, [why], ray.UNFETCHED_FIX)
    found.cause = "producer-gone" if found.cause == "rank-exception" else found.cause
    return PathEnd(Tier.LIKELY, found, process_name(job, process), explains=(kind_of(error),), fate="has raised")


@PathRule
def never_placed(path: WaitPath) -> PathEnd | None:
    job, results = path.job, path.actor.thread.subject(Results)
    demands = [each for driver in job.drivers if driver.runner for each in driver.runner.demands if _short(each)]
    if results is None or not (found := _unplaced(job, results, demands)):
        return None
    owed, demand = found
    resource = _short(demand)[0]
    too_small = demand.total[resource] < demand.needs[resource]
    where = "the cluster" if demand.group else "the best node"
    room = f"{where} has {demand.total[resource]:g}" + ("" if too_small else f", with {demand.free[resource]:g} free")
    summary = f"{_what(owed, demand)} cannot be placed: it needs {demand.needs[resource]:g} {resource}, and {room}"
    evidence = [
        f"{path.who} waits for {path.wait.what}{at(path.stack)}",
        None if too_small else _holders(job, resource),
    ]
    lines = [*place(job, owed.origin, "asked for here"), *path.here()]
    fix = ray.TOO_SMALL_FIX if too_small else ray.BUSY_FIX
    # Behind tasks that still run, it may only be waiting its turn.
    queued = not too_small and any(each.runner and each.runner.tasks and not each.runner.actor for each in job.runners)
    finding = blame(job, "resource-exhausted", summary, [path.actor.process], lines, evidence, fix)
    return PathEnd(Tier.POSSIBLE if queued else Tier.FAULT, finding, "a place in the cluster")


def _short(demand: Demand) -> list[str]:
    """Return the names of the Ray resources, such as `GPU`, that a request lacks, first those that can never fit."""
    lacking = [name for name, amount in demand.needs.items() if demand.free[name] < amount]
    return sorted(lacking, key=lambda name: (demand.total[name] >= demand.needs[name], name))


def _unplaced(job: JobIndex, results: Results, demands: list[Demand]) -> tuple[Owed, Demand] | None:
    """Return an awaited Ray task that no worker runs, with the unmet resource request that fits it, or None."""
    running = {task.id for each in job.runners if each.runner for task in each.runner.tasks}
    for owed in results.owed or (Owed(""),):
        process = job.by_actor.get(owed.actor)
        for_others = bool(process and process.runner and process.runner.internal and not job.ranks)
        if not for_others and (process or owed.placed or owed.task in running):
            continue
        if fitting := _fitting(owed, demands, for_others):
            return owed, fitting[0]
    return None


def _fitting(owed: Owed, demands: list[Demand], for_others: bool) -> list[Demand]:
    """Return the unmet Ray resource requests that could belong to the task `owed`, the likeliest first."""
    alike = [each for each in demands if not each.group and owed.needs.items() <= each.needs.items()]
    groups = [each for each in demands if each.group]
    return groups if for_others else alike + groups if owed.name else groups + alike


def _what(owed: Owed, demand: Demand) -> str:
    if demand.group:
        return "a placement group"
    if not owed.name:
        return "an actor" if owed.actor else "a task"
    return f"actor {owed.name.partition('.')[0]}" if owed.actor else f"task {owed.name}"


def _holders(job: JobIndex, resource: str) -> str | None:
    kinds = Counter(each.runner.kind for each in job.runners if each.runner and each.runner.holds.get(resource))
    named = [f"{count} {kind} actor{'s' if count > 1 else ''}" for kind, count in kinds.most_common(MOST_HOLDERS)]
    return (
        f"{resource} is held by {', '.join(named)}, and an actor keeps its resources while it lives" if named else None
    )


def held_by_runtime(context: RuleContext) -> Iterator[Candidate]:
    """Find ranks that Ray keeps out of a collective: at Ray Train's barrier, or idle while the driver waits."""
    job, waits, call = context.job, context.graph.waits, next(iter(context.calls), None)
    held = [root for root in context.not_in_collective if ray.train_barrier(root.thread.stack)]
    finished = list(filter(_has_no_task, context.not_in_collective))
    drivers = (main for main in map(job.main, job.drivers) if main in waits)
    driver = next((each for each in drivers if set(waits[each].owners) & set(context.waiting)), None)
    if held and (call or finished):
        stack, culprits = held[0].thread.stack, [root.process for root in held]
        summary = f"Ray Train keeps {ranks_name(culprits)}{at(stack)} until all ranks have come there, and "
        if call:
            summary += f"{call.who} cannot get past {call.what}{at(call.stack)}"
        else:
            summary += f"the training function has returned on {ranks_name(root.process for root in finished)}"
        evidence = [f"`{ray.train_barrier(stack)}` is a barrier, though no process group sees it"]
        fix = ray.REPORT_FIX.format(ray.train_barrier(stack))
    elif call and driver and (held := finished):
        stack, culprits, fix = driver.thread.stack, call.processes, ray.UNCALLED_FIX
        who = ranks_name(root.process for root in held)
        summary = f"the driver waits for {call.who} alone{at(stack)}, and {call.what} also needs {who}"
        evidence = [f"no call is running on {who}", f"the driver waits for {waits[driver].what}"]
    else:
        return
    lines = [*place(job, stack), *place(job, call.stack if call else ())]
    found = blame(job, "collective-mismatch", summary, culprits, lines, evidence, fix)
    yield Candidate(Tier.FAULT, found, held[0], tuple(held))


def _has_no_task(root: Actor) -> bool:
    runner = root.process.runner
    return runner is not None and not runner.tasks and ray.awaits_a_task(root.thread.stack)
