"""Every collective cause on NCCL's evidence, and what must not pass for a proof."""

import pytest

from hangdog.diagnose import diagnose
from hangdog.model.base import Frame
from hangdog.model.processes import Error, Exit, Loader, Process, Progress
from hangdog.model.threads import Call, Signal, Syscall, Thread
from tests.support.gpus import C10D, IDLE, NOW, SPINNING, WORKING, entry, evidence, line, rank

ASLEEP = {"state": "S", "switches": 5, "syscall": Syscall("futex", timed=False, shared=False)}


def outcome(found):
    report = diagnose(found)
    return report.verdict, report.findings[0].cause, report.findings[0].ranks


def mismatched(**first):
    return [rank(0, entry("all_gather", 7, at=40), **first), *(rank(n, entry("all_reduce", 7)) for n in (1, 2))]


def inside(function, at, **call):
    stack = (Frame(C10D, 3000, function), line(at))
    return {"stack": stack, "call": ("", 15.0), "thread": {"subjects": (Call(**call),)}}


def starved(number, *side):
    """Its main thread waits on a queue that nobody can fill."""
    thread = ASLEEP | {"subjects": (Signal(7, "queue"),)}
    return rank(number, stack=(line(20),), call=("acquire", 15.0), thread=thread, side=side)


def test_a_mismatch_is_proved_and_blamed_on_the_call_not_on_the_later_item():
    report = diagnose(evidence(mismatched()))
    assert (report.verdict, report.findings[0].cause, report.findings[0].ranks) == ("hung", "collective-mismatch", [0])
    assert [each.line for each in report.findings[0].locations] == [40, 30]
    assert any("oldest unfinished" in each for each in report.assumptions)


@pytest.mark.parametrize(
    "call",
    [("matmul", 900.0), ("", 900.0), ("item", 0.0), ("item", 0.5), ("to", 5.0), None],
    ids=["native-work", "operator", "a-loop-of-items", "just-entered", "a-long-copy", "no-word-from-the-probe"],
)
def test_a_thread_that_may_be_computing_is_never_part_of_a_proof(call):
    assert diagnose(evidence(mismatched(call=call))).verdict == "stalled"


def test_a_thread_stopped_in_a_kernel_launch_still_gets_its_cause():
    assert outcome(evidence(mismatched(call=("linear", 15.0)))) == ("stalled", "collective-mismatch", [0])


def test_a_copy_that_lasts_is_a_wait():
    assert diagnose(evidence(mismatched(call=("to", 15.0)))).verdict == "hung"


@pytest.mark.parametrize("load", [WORKING, {}], ids=["computing", "not-reported"])
def test_no_proof_unless_the_gpu_only_spins(load):
    assert diagnose(evidence(mismatched(), [load, SPINNING, SPINNING])).verdict == "stalled"


def test_no_proof_from_one_look_or_close_to_the_time_out():
    assert diagnose(evidence(mismatched(), looks=1)).verdict == "stalled"
    late = [rank(0, entry("all_gather", 7, age_s=560)), rank(1, entry("all_reduce", 7))]
    assert diagnose(evidence(late)).verdict == "stalled"


def test_backward_proves_nothing_as_another_thread_does_its_work():
    stack = (Frame("/venv/site-packages/torch/autograd/graph.py", 800, "_engine_run_backward"), line(45))
    found = evidence(mismatched(stack=stack, call=("run_backward", 15.0), thread=ASLEEP))
    assert outcome(found) == ("stalled", "collective-mismatch", [0])


def test_a_barrier_on_one_rank():
    ranks = mismatched()
    ranks[0] = rank(0, entry("all_reduce_barrier", 7, at=40, sizes=(1,)), **inside("barrier", 40, group="0"))
    assert outcome(evidence(ranks)) == ("hung", "collective-mismatch", [0])


def test_unequal_sizes():
    ranks = [rank(n, entry("all_reduce", 7, sizes=(8 if n == 2 else 9,))) for n in range(3)]
    assert outcome(evidence(ranks)) == ("stalled", "collective-mismatch", [2])


def test_two_groups_in_swapped_order_though_every_rank_has_queued_both():
    def both(first, second):
        return entry("all_reduce", 1, 30 + int(first), group=first), entry("all_reduce", 1, 33, group=second, age_s=19)

    ranks = [rank(0, *both("1", "2")), rank(1, *both("2", "1"))]
    assert outcome(evidence(ranks, groups={"1": (0, 1), "2": (0, 1)})) == ("hung", "collective-mismatch", [0, 1])


def test_a_rank_that_is_one_operation_behind_is_no_deadlock():
    ahead = rank(0, entry("broadcast", 7, done=True), entry("all_reduce", 8))
    behind = rank(1, entry("broadcast", 7), entry("all_reduce", 8, age_s=19))
    assert diagnose(evidence([ahead, behind])).verdict == "stalled"


def test_receives_posted_early_do_not_hide_that_a_slow_rank_is_awaited():
    ranks = [rank(n, entry(f"recv {n}<-{1 - n}", 6), entry("all_reduce", 7, age_s=19)) for n in (0, 1)]
    slow = rank(2, stack=(line(60),), call=("", 0.0))
    assert outcome(evidence([*ranks, slow], [SPINNING, SPINNING, IDLE])) == ("stalled", "busy-loop", [2])


def test_uneven_data():
    def having(served, state):
        return Progress(
            served, served, loaders=(Loader((line(5),), training=True, served=served, total=served, state=state),)
        )

    ranks = [rank(0, entry("all_gather", 7, at=40), progress=having(6, "exhausted"))]
    ranks.append(rank(1, entry("all_reduce", 7), progress=having(7, "active")))
    assert outcome(evidence(ranks)) == ("hung", "uneven-data", [0])


def test_a_swallowed_exception():
    error = Error("logged", "ValueError", "bad batch", (line(22),), NOW - 20, steps=6)
    assert outcome(evidence(mismatched(errors=(error,)))) == ("hung", "rank-exception", [0])


def test_a_rank_that_exited():
    ranks = [rank(0, entry("all_reduce", 7)), Process(101, "node0", rank=1, exit=Exit(0))]
    assert outcome(evidence(ranks, [SPINNING, IDLE])) == ("hung", "rank-exited", [1])


def test_the_idle_rank_is_followed_on_its_cpu_side_past_the_threads_of_nccl_and_cuda():
    names = ("NCCL Service 1", "NCCL Progress 1", "NCCL RAS", "cuda-EvtHandlr", "cuda00001400006", "pt_nccl_watchdg")
    side = [Thread(200 + n, name, state="S", syscall=Syscall("poll", timed=True)) for n, name in enumerate(names)]
    report = diagnose(evidence([rank(0, entry("all_reduce", 7)), starved(1, *side)], [SPINNING, IDLE]))
    assert (report.verdict, report.findings[0].ranks, report.findings[0].locations[0].line) == ("hung", [1], 20)
    assert "GPU 1 is idle while others spin, waiting for it." in report.findings[0].evidence


def test_a_ring_that_sends_before_it_receives():
    def ring(size):
        return [
            rank(n, entry(f"send {n}->{(n + 1) % size}", 6), entry(f"recv {n}<-{(n - 1) % size}", 6, 31, age_s=19))
            for n in range(size)
        ]

    report = diagnose(evidence(ring(3)))
    assert (report.verdict, report.findings[0].cause) == ("hung", "collective-mismatch")
    assert "batch_isend_irecv" in report.findings[0].fix


def test_transfers_that_pair_up_are_no_deadlock():
    plain = [rank(0, entry("send 0->1", 6)), rank(1, entry("recv 1<-0", 6))]
    batched = [
        rank(n, entry(f"send {n}->{1 - n}", 6), entry(f"recv {n}<-{1 - n}", 6), entry("coalesced", 6)) for n in (0, 1)
    ]
    assert [diagnose(evidence(ranks)).verdict for ranks in (plain, batched)] == ["stalled", "stalled"]


def test_a_peer_is_named_by_its_place_in_the_group():
    ranks = [rank(0, stack=(line(60),), call=("", 0.0)), rank(1, entry("recv 0<-1", 0, group="1")), starved(2)]
    verdict, _, blamed = outcome(evidence(ranks, [IDLE, SPINNING, IDLE], groups={"1": (1, 2)}))
    assert (verdict, blamed) == ("hung", [2])


def test_the_parts_of_a_finished_batch_are_not_left_pending():
    batch = entry("send 0->1", 6), entry("recv 0<-1", 6), entry("coalesced", 6, done=True)
    assert [each.name for each in rank(0, *batch, entry("recv 0<-1", 6)).memberships[0].pending] == ["recv 0<-1"]


def test_the_first_collective_of_a_group_that_a_member_never_enters():
    first = rank(0, groups=("0", "1"), **inside("broadcast", 40, group="1"))
    others = [rank(n, entry("all_reduce", 7), groups=("0", "1")) for n in (1, 2)]
    found = evidence([first, *others], [IDLE, SPINNING, SPINNING], groups={"1": (0, 1)})
    assert outcome(found) == ("hung", "collective-mismatch", [0])


def test_a_slow_set_up_that_all_members_are_in_is_no_deadlock():
    ranks = [rank(n, groups=("0", "1"), **inside("broadcast", 40, group="1")) for n in (0, 1)]
    assert diagnose(evidence(ranks, [IDLE, IDLE], groups={"1": (0, 1)})).verdict == "stalled"


@pytest.mark.parametrize(("size", "verdict"), [(3, "hung"), (2, "stalled")])
def test_first_sends_block_until_the_pair_has_met(size, verdict):
    ranks = [rank(n, **inside("isend", 30, group="0", peer=(n + 1) % size)) for n in range(size)]
    assert diagnose(evidence(ranks, [IDLE] * size)).verdict == verdict
