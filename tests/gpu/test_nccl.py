"""Every collective cause on NCCL's evidence, and what must not pass for a proof."""

import pytest

from hangdog.diagnose import diagnose
from hangdog.model.base import Frame
from hangdog.model.collectives import BACKEND_THREAD, Membership
from hangdog.model.processes import Error, Exit, Loader, Process, Progress
from hangdog.model.threads import Call, Signal, Syscall, Thread
from tests.support.gpus import C10D, IDLE, NOW, SPINNING, WORKING, entry, evidence, gpu, line, rank

ASLEEP = {"state": "S", "switches": 5, "syscall": Syscall("futex", timed=False, shared=False)}


def outcome(found):
    report = diagnose(found)
    return grade(found), report.findings[0].cause, report.findings[0].ranks


def grade(found):
    report = diagnose(found)
    return "likely" if report.likely_hung else report.verdict


def mismatched(**first):
    return [rank(0, entry("all_gather", 7, at=40), **first), *(rank(n, entry("all_reduce", 7)) for n in (1, 2))]


def inside(function, at, **call):
    stack = (Frame(C10D, 3000, function), line(at))
    return {"stack": stack, "call": ("", 15.0), "thread": {"subjects": (Call(**call),)}}


def slow(number, *entries, **fields):
    return rank(number, *entries, stack=(line(60),), call=("", 0.0), **fields)


def ring(size):
    return [
        rank(n, entry(f"send {n}->{(n + 1) % size}", 6), entry(f"recv {n}<-{(n - 1) % size}", 6, 31, age_s=19))
        for n in range(size)
    ]


def starved(number, *side):
    """Its main thread waits on a queue that nobody can fill."""
    thread = ASLEEP | {"subjects": (Signal(7, "queue"),)}
    return rank(number, stack=(line(20),), call=("acquire", 15.0), thread=thread, side=side)


def test_a_mismatch_is_proved_and_blamed_on_the_call_not_on_the_later_item():
    report = diagnose(evidence(mismatched()))
    assert (report.verdict, report.findings[0].cause, report.findings[0].ranks) == ("hung", "collective-mismatch", [0])
    assert [each.line for each in report.findings[0].locations] == [40, 30]
    assert not any(each.can_err for each in report.assumed)


@pytest.mark.parametrize(
    "call",
    [("item", 0.0), ("item", 0.5), ("to", 3.0), ("wait", 15.0), None],
    ids=["a-loop-of-items", "just-entered", "a-long-copy", "a-wait-with-a-time-out", "no-word-from-the-probe"],
)
def test_a_thread_that_may_be_moving_is_not_even_likely_hung(call):
    assert grade(evidence(mismatched(call=call))) == "stalled"


@pytest.mark.parametrize("name", ["linear", "to", ""])
def test_a_thread_that_stays_in_a_launch_or_a_copy_is_only_likely_hung(name):
    assert outcome(evidence(mismatched(call=(name, 6.0)))) == ("likely", "collective-mismatch", [0])


@pytest.mark.parametrize("load", [WORKING, {}], ids=["computing", "not-reported"])
def test_no_proof_unless_the_gpu_only_spins(load):
    assert grade(evidence(mismatched(), [load, SPINNING, SPINNING])) == "stalled"


def test_no_proof_from_one_look_or_close_to_the_time_out():
    assert grade(evidence(mismatched(), looks=1)) == "stalled"
    late = [rank(0, entry("all_gather", 7, age_s=560)), rank(1, entry("all_reduce", 7))]
    assert grade(evidence(late)) == "stalled"


HOOK = (Frame("/venv/site-packages/torch/distributed/fsdp/_fully_shard/_fsdp_state.py", 300, "_pre_backward"),)


@pytest.mark.parametrize(
    ("worker", "expected"),
    [
        (Thread(300, "pt_autograd_0", state="R", native=True), "likely"),
        (Thread(-1, ident=9, stack=HOOK), "likely"),
        (Thread(300, "pt_autograd_0", ident=9, state="S", syscall=Syscall("sleep", timed=True), stack=HOOK), "stalled"),
    ],
    ids=["spins-in-a-launch", "spins-in-a-hook", "sleeps-in-a-hook"],
)
def test_backward_depends_on_what_autograds_thread_does(worker, expected):
    stack = (Frame("/venv/site-packages/torch/autograd/graph.py", 800, "_engine_run_backward"), line(45))
    found = evidence(mismatched(stack=stack, call=("run_backward", 15.0), thread=ASLEEP, side=(worker,)))
    assert outcome(found) == (expected, "collective-mismatch", [0])


def test_a_rank_that_destroys_its_group_will_not_come():
    leaving = rank(0, **inside("destroy_process_group", 60, group="0"))
    waiting = rank(1, entry("all_reduce", 7))
    assert grade(evidence([leaving, waiting], [IDLE, SPINNING])) == "hung"
    both = [leaving, rank(1, **inside("destroy_process_group", 60, group="0"))]
    assert grade(evidence(both, [IDLE, IDLE])) == "stalled"


def test_an_operation_that_the_stream_may_not_wait_for_makes_a_hang_only_likely():
    ranks = [rank(0, entry("all_reduce", 1, 35, group="1")), rank(1, entry("all_reduce", 7), groups=("0", "1"))]
    assert grade(evidence(ranks, groups={"1": (0, 1)})) == "likely"


def test_a_barrier_pairs_up_with_an_all_reduce_of_one_element():
    ranks = [rank(0, entry("barrier", 7, sizes=())), rank(1, entry("all_reduce", 7, sizes=(1,)))]
    assert grade(evidence([*ranks, slow(2)], [SPINNING, SPINNING, IDLE])) == "stalled"


def test_a_receiver_may_need_only_the_slow_root_and_not_the_member_that_waits_for_it():
    receiver = rank(1, entry("broadcast", 7), groups=("0", "1"))
    elsewhere = rank(2, entry("all_reduce", 1, group="1"))
    assert (
        grade(evidence([slow(0), receiver, elsewhere], [IDLE, SPINNING, SPINNING], groups={"1": (1, 2)})) == "stalled"
    )


def test_a_queue_moves_on_though_its_ranks_thread_waits_elsewhere():
    """Rank 1 has queued rank 0's operation behind one that the slow rank will finish."""
    queued = entry("all_reduce", 1, group="1"), entry("all_reduce", 1, group="2", age_s=19)
    on_cpu = entry("barrier", 1, group="3", backend="gloo")
    in_barrier = inside("barrier", 40, group="3")
    in_barrier["thread"] |= ASLEEP
    first = rank(0, entry("all_reduce", 1, group="2"), groups=("0", "3"))
    ranks = [first, rank(1, *queued, on_cpu, **in_barrier), slow(2, groups=("0", "1"))]
    found = evidence(ranks, [SPINNING, SPINNING, IDLE], groups={"1": (1, 2), "2": (0, 1), "3": (0, 1)})
    found.snapshots[0].groups["3"].backend = "gloo"
    assert grade(found) == "stalled"


def test_a_batch_moves_if_any_of_its_peers_can():
    """Its send to rank 0 has been delivered, and rank 2 has queued the other half behind a receive from rank 3."""
    batch = entry("send 1->0", 6), entry("recv 1<-2", 6), entry("coalesced", 6)
    behind = entry("recv 2<-3", 6), entry("send 2->1", 6, age_s=19)
    ranks = [rank(0, entry("all_reduce", 7)), rank(1, *batch), rank(2, *behind), slow(3)]
    assert outcome(evidence(ranks, [SPINNING, SPINNING, SPINNING, IDLE])) == ("stalled", "busy-loop", [3])


def test_a_rank_whose_peers_have_finished_its_operation_has_a_stuck_gpu():
    ahead = [rank(n, entry("all_reduce", 7, done=True), entry("all_reduce", 8)) for n in (0, 1)]
    behind = rank(2, entry("all_reduce", 7), entry("all_reduce", 8, age_s=19))
    assert outcome(evidence([*ahead, behind])) == ("stalled", "gpu-stuck", [2])


def test_a_peer_that_has_finished_with_another_size_is_a_mismatch_instead():
    ahead = rank(0, entry("all_reduce", 7, done=True, sizes=(1,)), entry("all_reduce", 8, at=40))
    assert outcome(evidence([ahead, rank(1, entry("all_reduce", 7))]))[:2] == ("likely", "collective-mismatch")


@pytest.mark.parametrize("lead", [1, 6, 7, 40])
def test_a_root_that_has_run_ahead_alone_is_a_mismatch_however_far(lead):
    alone = (entry("broadcast", 7 + n, at=31, done=True) for n in range(lead))
    ahead = rank(0, *alone, entry("all_reduce", 7 + lead, at=40), history=True)
    behind = [rank(n, entry("all_reduce", 7), history=True) for n in (1, 2)]
    assert outcome(evidence([ahead, *behind])) == ("likely", "collective-mismatch", [0])


def test_without_records_nothing_is_proved_and_peer_to_peer_is_not_blamed():
    unseen = tuple(Membership(key, 9, recorded=False, unrecorded_because="off") for key in ("0", "1"))
    calls = [inside("barrier", 40, group="0"), inside("broadcast", 30, group="1")]
    report = diagnose(evidence([rank(n, memberships=unseen, **calls[n]) for n in (0, 1)], groups={"1": (0, 1)}))
    assert (report.verdict, report.likely_hung, report.findings[0].cause) == ("stalled", False, "unknown")
    assert "NCCL_P2P_DISABLE" not in report.findings[0].fix


def test_a_chain_through_thousands_of_ranks_is_followed_to_its_end():
    size = 3000
    assert grade(evidence(ring(size), gpus=[gpu(n, SPINNING) for n in range(size)])) == "likely"


def test_a_barrier_on_one_rank():
    ranks = mismatched()
    ranks[0] = rank(0, entry("all_reduce_barrier", 7, at=40, sizes=(1,)), **inside("barrier", 40, group="0"))
    assert outcome(evidence(ranks)) == ("hung", "collective-mismatch", [0])


def test_unequal_sizes():
    ranks = [rank(n, entry("all_reduce", 7, sizes=(8 if n == 2 else 9,))) for n in range(3)]
    assert outcome(evidence(ranks)) == ("likely", "collective-mismatch", [2])


def test_as_many_elements_of_another_type_are_a_mismatch_and_no_fault_of_the_gpus():
    ranks = [rank(n, entry("all_reduce", 7) | {"input_dtypes": ["Long" if n == 2 else "Float"]}) for n in range(3)]
    assert outcome(evidence(ranks)) == ("likely", "collective-mismatch", [2])
    assert "same shape and type" in diagnose(evidence(ranks)).findings[0].fix


def test_two_groups_in_swapped_order_though_every_rank_has_queued_both():
    def both(first, second):
        return entry("all_reduce", 1, 30 + int(first), group=first), entry("all_reduce", 1, 33, group=second, age_s=19)

    ranks = [rank(0, *both("1", "2")), rank(1, *both("2", "1"))]
    assert outcome(evidence(ranks, groups={"1": (0, 1), "2": (0, 1)})) == ("hung", "collective-mismatch", [0, 1])


def test_a_rank_that_is_one_operation_behind_is_no_deadlock():
    ahead = rank(0, entry("broadcast", 7, done=True), entry("all_reduce", 8))
    behind = rank(1, entry("broadcast", 7), entry("all_reduce", 8, age_s=19))
    assert grade(evidence([ahead, behind])) == "stalled"


def test_receives_posted_early_do_not_hide_that_a_slow_rank_is_awaited():
    ranks = [rank(n, entry(f"recv {n}<-{1 - n}", 6), entry("all_reduce", 7, age_s=19)) for n in (0, 1)]
    assert outcome(evidence([*ranks, slow(2)], [SPINNING, SPINNING, IDLE])) == ("stalled", "busy-loop", [2])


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
    polling = {"state": "S", "syscall": Syscall("poll", timed=True), "native": True}
    side = [Thread(200 + n, name, **polling) for n, name in enumerate((*names, BACKEND_THREAD))]
    report = diagnose(evidence([rank(0, entry("all_reduce", 7)), starved(1, *side)], [SPINNING, IDLE]))
    assert (report.verdict, report.findings[0].ranks, report.findings[0].locations[0].line) == ("hung", [1], 20)
    assert "GPU 1 is idle while others spin, waiting for it." in report.findings[0].evidence


def test_a_ring_that_sends_before_it_receives():
    report = diagnose(evidence(ring(3)))
    assert (report.likely_hung, report.findings[0].cause) == (True, "collective-mismatch")
    assert "batch_isend_irecv" in report.findings[0].fix


def test_transfers_that_pair_up_are_no_deadlock():
    plain = [rank(0, entry("send 0->1", 6)), rank(1, entry("recv 1<-0", 6))]
    batched = [
        rank(n, entry(f"send {n}->{1 - n}", 6), entry(f"recv {n}<-{1 - n}", 6), entry("coalesced", 6)) for n in (0, 1)
    ]
    assert [grade(evidence(ranks)) for ranks in (plain, batched)] == ["stalled", "stalled"]


def test_a_peer_is_named_by_its_place_in_the_group():
    ranks = [rank(0, stack=(line(60),), call=("", 0.0)), rank(1, entry("recv 0<-1", 0, group="1")), starved(2)]
    found = evidence(ranks, [IDLE, SPINNING, IDLE], groups={"1": (1, 2)})
    assert (grade(found), outcome(found)[2]) == ("likely", [2])  # rank 0 still runs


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
    assert grade(evidence(ranks, [IDLE, IDLE], groups={"1": (0, 1)})) == "stalled"


@pytest.mark.parametrize(("size", "verdict"), [(3, "hung"), (2, "stalled")])
def test_first_sends_block_until_the_pair_has_met(size, verdict):
    ranks = [rank(n, **inside("isend", 30, group="0", peer=(n + 1) % size)) for n in range(size)]
    assert grade(evidence(ranks, [IDLE] * size)) == verdict


def at_exit(number, *entries):
    """Its Python ended a while ago, with these operations unfinished, and it spins in torch's exit handlers."""
    return rank(number, *entries, stack=(), call=("exit", 15.0), probe="silent", exiting=True)


def queued(*numbers):
    return [entry("all_reduce", number, age_s=30 - number) for number in numbers]


def test_what_a_rank_had_queued_at_its_exit_counts_from_the_first_that_cannot_have_finished():
    waiting = rank(0, entry("all_reduce", 7, done=True), entry("all_gather", 8, at=40))
    report = diagnose(evidence([waiting, at_exit(1, *queued(7, 8, 9))]))
    assert (report.likely_hung, report.findings[0].cause) == (True, "collective-mismatch")
    assert {each.doing for each in report.positions} == {"all_gather #8", "all_reduce #8"}


def test_a_rank_that_waits_at_its_exit_for_a_slow_one_is_not_hung():
    assert grade(evidence([slow(0), at_exit(1, *queued(7, 8))], [IDLE, SPINNING])) == "stalled"


@pytest.mark.parametrize(
    "unseen",
    [at_exit(1, entry("send 1->0", 6)), rank(1, stack=(), call=None, probe="silent", memberships=())],
    ids=["a-send-at-its-exit", "no-answer"],
)
def test_the_hardware_is_not_blamed_while_the_calls_of_a_rank_are_unseen(unseen):
    unseen.world_size = 2
    report = diagnose(evidence([rank(0, entry("all_gather", 7)), unseen]))
    assert not report.likely_hung
    assert not any(each.cause == "gpu-stuck" or "NCCL_P2P_DISABLE" in each.fix for each in report.findings)


@pytest.mark.parametrize("theirs", [entry("all_gather", 7), entry("all_reduce", 7, sizes=(3,))], ids=["kind", "size"])
def test_a_mismatch_is_named_though_one_ranks_python_has_gone_on_to_other_work(theirs):
    found = evidence([rank(0, theirs), slow(1, entry("all_reduce", 7, at=31))])
    assert outcome(found)[:2] == ("stalled", "collective-mismatch")
