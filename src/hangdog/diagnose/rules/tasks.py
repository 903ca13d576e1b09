"""Tasks that never end in a runtime such as Ray: actors that wait for each other, and work that is never placed."""

from collections import Counter
from collections.abc import Iterator

from ...libraries import ray
from ...model.tasks import Demand, Owed
from ...model.threads import Results
from ..job import Actor, JobIndex
from ..wording.names import at, place, process_name, ranks_name, thread_name
from .base import Candidate, Tier, blame
from .context import RuleContext, WaitPath
from .faults import exception_finding, kind_of
from .locks import way_back
from .paths import PathEnd, PathRule

MOST_HOLDERS = 3


@PathRule
def actor_cycle(path: WaitPath) -> PathEnd | None:
    job, waits = path.job, path.context.graph.waits
    members = way_back(path.context.graph, path.actor, guessing=False) if path.wait.kind == "task" else ()
    if not members or any(waits[each].kind != "task" for each in members):
        return None
    in_order = (members[-1], *members[:-1])
    names = [thread_name(job, each) for each in in_order]
    summary = f"{', '.join(names[:-1])} and {names[-1]} wait for each other"
    if len(names) == 1:
        summary = f"{names[0]} waits for a call to itself, which cannot begin before the present one ends"
    evidence = [
        f"{name}{_in_call(each)} waits for {waits[each].what}{at(each.thread.stack)}"
        for name, each in zip(names, in_order, strict=True)
    ]
    lines = [line for each in in_order for line in place(job, each.thread.stack)]
    found = blame(job, "lock-cycle", summary, [each.process for each in in_order], lines, evidence, ray.CYCLE_FIX)
    return PathEnd(Tier.DEAD_END, found, cycle=members)


def _in_call(actor: Actor) -> str:
    tasks = actor.process.runner.tasks if actor.process.runner else ()
    return next((f", in {each.name}," for each in tasks if each.thread == actor.thread.ident), "")


@PathRule
def failed_unfetched(path: WaitPath) -> PathEnd | None:
    """A wait on the runtime's own actor, such as a queue, after a task has raised into a result that nobody gets."""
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
    """The resources that it lacks, first those that no node could ever give."""
    lacking = [name for name, amount in demand.needs.items() if demand.free[name] < amount]
    return sorted(lacking, key=lambda name: (demand.total[name] >= demand.needs[name], name))


def _unplaced(job: JobIndex, results: Results, demands: list[Demand]) -> tuple[Owed, Demand] | None:
    """An awaited task that no worker has, with its demand. Other jobs on the cluster may have demands too."""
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
    """The demands that could be this task's, the likeliest first."""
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
    named = [f"{count} {kind} actor{'s' * (count > 1)}" for kind, count in kinds.most_common(MOST_HOLDERS)]
    return f"{resource} is held by {', '.join(named)}, and an actor keeps its share while it lives" if named else None


def uncalled_rank(context: RuleContext) -> Iterator[Candidate]:
    """Ranks wait in a collective for one that has no call to run, while the driver waits for them."""
    job, waits = context.job, context.graph.waits
    idle = [root for root in context.not_in_collective if root.process.runner and not root.process.runner.tasks]
    idle = [root for root in idle if ray.awaits_a_task(root.thread.stack)]
    drivers = (main for main in map(job.main, job.drivers) if main in waits)
    driver = next((each for each in drivers if set(waits[each].owners) & set(context.waiting)), None)
    if not idle or driver is None:
        return
    call, who = context.calls[0], ranks_name(root.process for root in idle)
    summary = f"the driver waits for {call.who} alone{at(driver.thread.stack)}, and {call.what} also needs {who}"
    evidence = [f"no call is running on {who}", f"the driver waits for {waits[driver].what}"]
    lines = [*place(job, driver.thread.stack), *place(job, call.stack)]
    found = blame(job, "collective-mismatch", summary, call.processes, lines, evidence, ray.UNCALLED_FIX)
    yield Candidate(Tier.FAULT, found, idle[0], tuple(idle))


def reports_alone(context: RuleContext) -> Iterator[Candidate]:
    """Some ranks wait at Ray Train's own barrier, while the others wait for them in a collective."""
    job = context.job
    reporting = [root for root in context.not_in_collective if ray.TRAIN_BARRIER.on(root.thread.stack)]
    if not (reporting and context.calls):
        return
    call, stack, culprits = context.calls[0], reporting[0].thread.stack, [root.process for root in reporting]
    summary = f"Ray Train keeps {ranks_name(culprits)}{at(stack)} until all ranks have come there, "
    summary += f"and {call.who} cannot get past {call.what}{at(call.stack)}"
    evidence = ["`ray.train.report()` is a barrier, though no process group sees it"]
    lines = [*place(job, stack), *place(job, call.stack)]
    found = blame(job, "collective-mismatch", summary, culprits, lines, evidence, ray.REPORT_FIX)
    yield Candidate(Tier.FAULT, found, reporting[0], tuple(reporting))
