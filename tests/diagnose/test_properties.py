"""Generated jobs, with an independent simulation of which ranks can go on."""

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from hangdog.diagnose import diagnose
from hangdog.diagnose.proof.graph import Wait, never_moving
from hangdog.model.base import Frame
from hangdog.model.collectives import Group, Membership, Operation
from hangdog.model.evidence import FORMAT, Evidence, Snapshot
from hangdog.model.processes import Exit, Process, Progress
from hangdog.model.threads import Reach, Signal, Syscall, Thread
from tests.support.cases import RECORDED, recorded
from tests.support.evidence import SEEN_IN_FULL

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)

ASLEEP = Syscall("futex", timed=False, address=8, shared=False)
C10D = "/venv/site-packages/torch/distributed/distributed_c10d.py"
ON_THEIR_OWN = ["running", "sleeping", "stopped", "timed", "woke", "alarm", "fed", "unreadable"]
FOR_GOOD = ["starved", "dead"]


@st.composite
def jobs(draw):
    """What each rank does: a state of its own, or a collective on one of the groups that it is in."""
    size = draw(st.integers(2, 6))
    subsets = st.frozensets(st.integers(0, size - 1), min_size=2)
    groups = [frozenset(range(size)), *draw(st.lists(subsets, max_size=2))]
    plans = []
    for rank in range(size):
        own = [index for index, members in enumerate(groups) if rank in members]
        collective = st.tuples(
            st.sampled_from(own), st.sampled_from(["all_reduce", "barrier"]), st.sampled_from([30, 1800, 1800])
        )
        plans.append(draw(st.one_of(collective, collective, st.sampled_from(ON_THEIR_OWN + FOR_GOOD))))
    return groups, plans


def process_of(plan, rank, groups, look, heartbeat):
    pid = 100 + rank
    main = Thread(pid, ident=1, state="S", switches=5, syscall=ASLEEP, stack=(Frame("/job/train.py", 9, "main"),))
    main.reach = Reach(complete=True, nearby_complete=True)
    process = Process(
        pid,
        "node",
        rank=rank,
        world_size=len(groups[0]),
        joined=True,
        probe="answered",
        threads=(main,),
        **SEEN_IN_FULL,
    )
    process.progress = Progress(steps=3)
    memberships = {index: Membership(str(index), issued=6) for index, members in enumerate(groups) if rank in members}
    process.memberships = tuple(memberships.values())
    if isinstance(plan, tuple):
        group, name, timeout_s = plan
        main.stack = (Frame(C10D, 1, name), *main.stack)
        memberships[group].issued = 7
        memberships[group].pending = (Operation(7, name, thread=1, age_s=2, timeout_s=timeout_s),)
        return process
    main.subjects = (Signal(42, "queue"),)
    changes = {
        "running": {"state": "R", "syscall": None},
        "sleeping": {"syscall": Syscall("sleep", timed=True), "subjects": ()},
        "stopped": {"state": "T"},
        "timed": {"syscall": Syscall("futex", timed=True, address=8, shared=False)},
        "woke": {"switches": 5 + look},
        "unreadable": {"syscall": Syscall("futex")},
    }
    reach = Reach(complete=True, objects=frozenset({42} if plan == "fed" else ()))
    side = Thread(pid + 50, ident=2, state="R", stack=(Frame("/job/train.py", 3, "beat"),), reach=reach)
    process.threads = (msgspec.structs.replace(main, **changes.get(plan, {})),)
    process.threads += (side,) if heartbeat or plan == "fed" else ()
    process.alarm = plan == "alarm"
    if plan == "dead":
        process.threads, process.exit = (), Exit(-9)
    return process


def evidence_of(groups, plans, heartbeat=True):
    table = {str(index): Group(tuple(sorted(members))) for index, members in enumerate(groups)}
    looks = (
        Snapshot(look, tuple(process_of(plan, rank, groups, look, heartbeat) for rank, plan in enumerate(plans)), table)
        for look in (0, 1)
    )
    return Evidence(FORMAT, "run", tuple(looks), quiet_s=2, overdue=True)


def ranks_that_can_go_on(groups, plans):
    """At best, a rank that gets going joins whatever the others wait in."""
    going = {
        rank for rank, plan in enumerate(plans) if plan in ON_THEIR_OWN or (isinstance(plan, tuple) and plan[2] < 60)
    }
    for _ in plans:
        for rank, plan in enumerate(plans):
            if isinstance(plan, tuple) and all(
                each in going or plans[each][:2] == plan[:2] for each in groups[plan[0]]
            ):
                going.add(rank)
    return going


@seeded
@given(jobs(), st.booleans())
def test_likely_hung_when_a_rank_can_never_go_on_and_hung_when_nothing_can(job, heartbeat):
    groups, plans = job
    living = {rank for rank, plan in enumerate(plans) if plan != "dead"}
    report = diagnose(evidence_of(groups, plans, heartbeat))
    stuck = living - ranks_that_can_go_on(groups, plans)
    assert (report.verdict == "hung" or report.likely_hung) == (bool(stuck) and "alarm" not in plans)
    assert bool(report.way_out) == (bool(stuck) and "alarm" in plans)
    is_still = bool(stuck) and stuck == living and not (heartbeat and "starved" in plans)  # only those have one
    assert (report.verdict == "hung") == is_still
    assert all(finding.evidence and finding.fix for finding in report.findings)


@seeded
@given(jobs(), st.randoms(use_true_random=False))
def test_renumbering_ranks_changes_no_verdict_and_no_cause(job, random):
    groups, plans = job
    new = random.sample(range(len(plans)), len(plans))
    renumbered = (
        [frozenset(new[rank] for rank in members) for members in groups],
        [plans[new.index(r)] for r in sorted(new)],
    )
    before, after = diagnose(evidence_of(groups, plans)), diagnose(evidence_of(*renumbered))
    assert before.verdict == after.verdict
    if len(before.findings) == 1:
        assert before.findings[0].cause == after.findings[0].cause
        assert sorted(new[rank] for rank in before.findings[0].ranks) == after.findings[0].ranks


@seeded
@given(
    st.lists(
        st.tuples(st.booleans(), st.booleans(), st.sets(st.integers(0, 7)), st.sets(st.integers(0, 7), max_size=2)),
        min_size=8,
        max_size=8,
    )
)
def test_the_spread_agrees_with_a_plain_fixed_point(shapes):
    nodes = [
        Wait("unknown", "", needs_all=needs_all, may_move_because="free" if free and not owners else None)
        for free, needs_all, owners, _ in shapes
    ]
    for node, (_, _, owners, others) in zip(nodes, shapes, strict=True):
        node.owners, node.possible_releasers = [nodes[index] for index in owners], [nodes[index] for index in others]
    moving = set()
    for _ in nodes:
        for node in nodes:
            enough = all if node.needs_all else any
            if (
                node.may_move_because
                or enough(each in moving for each in node.owners)
                or moving.intersection(node.possible_releasers)
            ):
                moving.add(node)
    assert never_moving({node: node for node in nodes}) == set(nodes) - moving


def test_no_recorded_hang_is_proved_from_one_look_or_with_its_threads_awake():
    names = [path.name.removesuffix(".json.gz") for path in RECORDED.glob("*.gz")]
    proofs = [evidence for evidence in map(recorded, names) if diagnose(evidence).verdict == "hung"]
    assert len(proofs) > 30
    for evidence in proofs:
        assert diagnose(msgspec.structs.replace(evidence, snapshots=evidence.snapshots[-1:])).verdict != "hung"
        for process in evidence.snapshots[-1].processes:
            for thread in process.threads:
                thread.switches, thread.io_bytes = (thread.switches or 0) + 1, (thread.io_bytes or 0) + 1
                if thread.native_call:  # one that waits for a GPU is always awake, so there it takes Python running
                    thread.native_call.seconds = 0.0
        assert diagnose(evidence).verdict != "hung"
