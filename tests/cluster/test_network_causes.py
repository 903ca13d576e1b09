"""Generated sockets, for the shapes that two real hosts cannot show."""

import signal

import pytest

from hangdog.diagnose import diagnose
from hangdog.model.base import Frame
from hangdog.model.collectives import Group, Membership, Operation
from hangdog.model.evidence import FORMAT, Evidence, Snapshot
from hangdog.model.nodes import Launch
from hangdog.model.processes import Descriptor, Error, Exit, Process
from tests.support.large_job import C10D, TORCH, thread

USER = Frame("/src/train.py", 9, "main")
LAUNCHER = (Frame(TORCH + "distributed/elastic/agent/server/api.py", 500, "_rendezvous"),)


def socket(host, remote, state="established", port=40000, **more):
    return Descriptor("tcp", f"socket:[{remote}]", local=f"10.0.0.{host}:{port}", remote=remote, state=state, **more)


def dead(host, peer, **more):
    return socket(host, f"10.0.0.{peer}:41000", **{"unsent": 900, "retries": 5} | more)


def rank(number, *sockets, name="all_reduce", seq=5):
    main = thread(7, "MainThread", (Frame(C10D, 1, name), USER))
    pending = (Operation(seq, name, thread=main.ident, age_s=200.0, timeout_s=1800.0),)
    descriptors = dict(enumerate((socket(number, "10.0.0.0:29500"), *sockets)))
    facts = {"threads": (main,), "descriptors": descriptors, "memberships": (Membership("world", seq, pending),)}
    return Process(7, f"n{number}", rank=number, joined=True, probe="answered", **facts)


def stalled(*processes, size=3, verdict="stalled", **more):
    look = Snapshot(processes=processes, groups={"world": Group(tuple(range(size)))}, **more)
    report = diagnose(Evidence(FORMAT, "run", (look, look), quiet_s=200.0, overdue=True))
    assert report.verdict == verdict
    return report, report.findings[0]


def test_the_node_at_one_end_of_every_dead_link_is_the_culprit():
    report, finding = stalled(rank(0, dead(0, 2)), rank(1), rank(2, dead(2, 1)))
    assert (finding.cause, finding.ranks, report.faulty_nodes) == ("network-unreachable", [2], ["n2"])


def test_ranks_that_a_dead_link_left_in_different_calls_are_no_mismatch():
    _, finding = stalled(rank(0, dead(0, 1), name="broadcast", seq=6), rank(1), rank(2))
    assert (finding.cause, finding.ranks) == ("network-unreachable", [0, 1])


def test_a_node_that_is_off_the_network_and_silent_is_named():
    report, finding = stalled(rank(0, dead(0, 2)), rank(1), silent_nodes=("n2#2",), verdict="crashed")
    assert (finding.cause, finding.ranks, report.faulty_nodes) == ("network-unreachable", [2], ["n2"])
    assert "the machine is down" in " ".join(finding.evidence)


def test_a_silent_node_whose_kernel_answers_may_still_move():
    report, _ = stalled(rank(0), rank(1), silent_nodes=("n2#2",))
    assert not report.likely_hung


def crashed(text, **more):
    error = Error("uncaught", "RuntimeError", text, stack=(USER,))
    survivor = Process(7, "n0", rank=0, world_size=3, joined=True, errors=(error,), exit=Exit(1))
    return diagnose(Evidence(FORMAT, "run", (Snapshot(processes=(survivor,), **more),), exit_status=1))


def test_a_silent_node_that_has_closed_its_connections_is_lost():
    report = crashed("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.1]:5", silent_nodes=("n1#1",))
    finding = report.findings[0]
    assert (finding.cause, finding.summary) == ("rank-exited", "The job has lost n1, with ranks 1-2.")
    assert "A dead link would not do that" in " ".join(finding.evidence)


def test_the_jobs_own_exception_comes_before_a_silent_node():
    assert crashed("bad batch", silent_nodes=("n1#1",)).findings[0].cause == "rank-exception"
    assert crashed("bad batch").faulty_nodes == []


@pytest.mark.parametrize(
    "innocent",
    [dead(0, 1, retries=0), dead(0, 1, retries=1), dead(0, 99), socket(0, "10.0.0.1:5", "closing", retries=9)],
    ids=["a peer that does not read", "one lost packet", "a server outside the job", "an old connection"],
)
def test_no_link_is_blamed_for(innocent):
    report, finding = stalled(rank(0, innocent), rank(1), rank(2))
    assert (finding.cause, report.faulty_nodes) == ("unknown", [])


def launcher(number, *sockets):
    return Process(5, f"n{number}", threads=(thread(5, "pt_elastic", LAUNCHER),), descriptors=dict(enumerate(sockets)))


def launches(*numbers):
    return {f"n{number}": Launch((2 * number, 2 * number + 1), "n0:29500") for number in numbers}


STORE = launcher(0, socket(0, "0.0.0.0:0", "listen", 29500), socket(0, "10.0.0.0:29500"))


def test_a_launcher_with_no_connection_to_the_open_store_has_the_wrong_address():
    _, finding = stalled(STORE, launcher(1, socket(1, "10.0.0.0:29500")), launcher(2), launches=launches(0, 1, 2))
    assert (finding.cause, finding.ranks) == ("rendezvous-incomplete", [4, 5])
    assert "address is wrong" in finding.summary


@pytest.mark.parametrize(("here", "late"), [(STORE, [2, 3]), (launcher(1), [0, 1])], ids=["a client", "the store"])
def test_a_node_that_has_not_reported_is_late(here, late):
    _, finding = stalled(here, launches=launches(int(here.node[1])), absent_nodes=1)
    assert (finding.cause, finding.ranks) == ("rendezvous-incomplete", late)
    assert "late" in finding.summary


def test_a_rank_that_nccl_aborts_is_a_victim_of_the_lost_node():
    survivor = Process(7, "n0", rank=0, world_size=2, joined=True, exit=Exit(-signal.SIGABRT))
    look = Snapshot(processes=(survivor,), silent_nodes=("n1#1",))
    finding = diagnose(Evidence(FORMAT, "run", (look,), exit_status=1)).findings[0]
    assert (finding.rule, finding.ranks) == ("lost-node", [1])
