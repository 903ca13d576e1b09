"""Each backend's Flight Recorder, in the layouts of torch 2.2 to 2.16, and what is said when there is none."""

import json
import pickle

import pytest

from hangdog.collect.collectives.groups import apply_groups, unseen_backends
from hangdog.model.collectives import BACKEND_THREAD
from hangdog.model.processes import Process
from hangdog.model.threads import Thread
from tests.support.gpus import entry
from tests.support.jobs import Job, script_command, wait_for, watched


def backend(name="nccl", count=7, uid=None):
    return {"name": name, "count": count, "uid": uid, "timeout_s": 600.0}


def read(recorders, *groups, torch=(2, 13)):
    """The memberships, their groups and the gaps. Each of `groups` is a list of backends."""
    dumps = {name: dump if isinstance(dump, str) else pickle.dumps(dump) for name, dump in recorders.items()}
    told = [{"name": str(name), "ranks": [0, 1], "backends": own} for name, own in enumerate(groups)]
    process, found = Process(1), {}
    apply_groups(process, {"groups": told, "recorders": dumps, "torch": torch}, found)
    return process.memberships, found, unseen_backends([process], found)


def dump(*entries, first=0):
    return {"entries": [each | {"record_id": first + index} for index, each in enumerate(entries)]}


def pending(membership):
    return [(each.name, each.seq) for each in membership.pending]


def test_the_two_backends_of_a_group_are_kept_apart():
    recorders = {
        "gloo": dump(entry("all_gather", 2, backend="gloo")),
        "nccl2": dump(entry("barrier", 7, backend="nccl2")),
    }
    (cpu, gpu), groups, gaps = read(recorders, [backend("gloo"), backend("nccl2")])
    assert (pending(cpu), pending(gpu), gaps) == ([("all_gather", 2)], [("barrier", 7)], [])
    assert [(groups[each.group].backend, each.pending[0].on_gpu) for each in (cpu, gpu)] == [
        ("gloo", False),
        ("nccl2", True),
    ]


@pytest.mark.parametrize(
    ("recorder", "reason"),
    [
        (dump(), "shows none"),
        ("its size is set to 0", "size is set to 0"),
        (None, "layout"),
        ({"entries": [{"renamed": 1}]}, "layout"),
        (dump(entry("all_reduce", 7, backend="nccl2", retired=True)), "when an operation ends"),
    ],
)
def test_a_used_backend_without_records_is_unseen_whatever_another_shows(recorder, reason):
    recorders = {"gloo": dump(entry("barrier", 1, backend="gloo", retired=True)), "nccl2": recorder}
    (cpu, gpu), _, (gap,) = read(recorders, [backend("gloo")], [backend("nccl2")])
    assert (cpu.recorded, gpu.recorded, gpu.pending) == (True, False, ())
    assert "nccl2" in gap and reason in gap


@pytest.mark.parametrize(("torch", "recorded"), [((2, 12), False), ((2, 13), True), ((2, 16), False)])
def test_a_gloo_that_records_itself_shows_nothing_of_a_pipeline(torch, recorded):
    (membership,), _, gaps = read({"gloo": dump()}, [backend("gloo", count=71)], torch=torch)
    assert (membership.recorded, not gaps) == (recorded, recorded)


def test_an_unused_backend_is_no_gap():
    (membership,), _, gaps = read({"nccl2": dump()}, [backend("nccl2", count=0)])
    assert (membership.recorded, membership.issued, gaps) == (True, 0, [])


def test_a_group_whose_entries_have_dropped_out_is_not_taken_for_unused():
    (_, old), _, gaps = read({"nccl": dump(entry("all_reduce", 9000), first=8999)}, [backend()], [backend(count=1)])
    assert (old.recorded, old.issued, gaps) == (True, None, [])


def old_entry(number, name, seq, state):
    return {"pg_id": number, "seq_id": seq, "profiling_name": f"nccl:{name}", "state": state, "input_sizes": [[4]]}


@pytest.mark.parametrize("version", ["2.2", "2.3"])
def test_torch_that_knows_a_group_only_by_its_own_number(version):
    entries = [old_entry(0, "all_reduce", 7, "completed"), old_entry(1, "broadcast", 3, "scheduled")]
    uids = (None, None) if version == "2.2" else (0, 1)
    recorder = entries if version == "2.2" else dump(*entries)
    groups = [backend(count=7, uid=uids[0])], [backend("gloo", count=0)], [backend(count=3, uid=uids[1])]
    (world, _, sub), _, gaps = read({"nccl": recorder}, *groups)
    assert (world.issued, pending(sub), sub.pending[0].timeout_s, gaps) == (7, [("broadcast", 3)], 600, [])


def test_torch_2_2_after_a_group_was_destroyed_is_not_guessed_at():
    entries = [old_entry(0, "all_reduce", 2, "completed"), old_entry(1, "all_reduce", 7, "scheduled")]
    (only,), _, gaps = read({"nccl": entries}, [backend(count=7)])
    assert (only.recorded, len(gaps)) == (False, 1)


def test_numbers_that_count_transfers_are_dropped():
    batch = entry("send 0->1", 7), entry("coalesced", 7, done=True)
    (own,), _, _ = read({"nccl": dump(entry("all_reduce", 6, done=True), *batch, entry("all_reduce", 8))}, [backend()])
    assert (own.issued, pending(own)) == (None, [("all_reduce", 0)])


@pytest.mark.parametrize(
    ("part", "end", "whole"),
    [
        ("_broadcast_oop", "ALLGATHER_coalesced", "all_gather"),
        ("_reduce_oop", "REDUCE_SCATTER_coalesced", "reduce_scatter"),
    ],
)
def test_an_uneven_collective_is_one_operation_with_the_state_of_its_last_entry(part, end, whole):
    over, waiting = ((entry(part, seq), entry(part, seq), entry(end, seq, done=seq == 6)) for seq in (6, 7))
    (own,), _, _ = read({"nccl": dump(*over, *waiting)}, [backend()])
    assert (pending(own), own.pending[0].elements) == ([(whole, 7)], None)


def test_a_transfer_has_its_own_number_and_the_state_of_its_batch():
    def batch(number, done):
        parts = (entry(name, 26, p2p_seq_id=number) for name in ("send 0->1", "recv 0<-1"))
        return *parts, entry("coalesced", 26, p2p_seq_id=number, done=done)

    (own,), _, _ = read({"nccl": dump(*batch(980, True), *batch(981, False))}, [backend()])
    assert (own.issued, pending(own)) == (26, [("send 0->1", 981), ("recv 0<-1", 981)])
    assert all(each.batched for each in own.pending)


@pytest.mark.parametrize(("torch", "gaps"), [((2, 15), 1), ((2, 16), 0)])
def test_a_transfer_that_reads_as_finished_may_be_in_a_batch_that_is_not(torch, gaps):
    entries = entry("send 0->1", 6, backend="nccl2", done=True), entry("all_reduce", 1, group="1", backend="nccl2")
    (pipeline, other), _, found = read({"nccl2": dump(*entries)}, *[[backend("nccl2")]] * 2, torch=torch)
    assert (len(found), bool(pipeline.unrecorded_because), other.unrecorded_because) == (gaps, bool(gaps), "")


@pytest.mark.parametrize(
    ("torch", "direct", "timeout_s"),
    [((2, 15), False, 3600), ((2, 15), True, 3600), ((2, 16), False, 600), ((2, 16), True, None)],
)
def test_the_hook_records_neither_a_later_time_out_nor_a_calls_own(torch, direct, timeout_s):
    issued = entry("all_reduce", 7, backend="gloo", timeout_ms=3_600_000)
    issued["frames"] = issued["frames"][direct:]
    (own,), _, _ = read({"gloo": dump(issued)}, [backend("gloo")], torch=torch)
    assert own.pending[0].timeout_s == timeout_s


def test_only_native_threads_are_taken_for_the_backends():
    process = Process(1, threads=(Thread(2, "python"), Thread(3, "mine", ident=3), Thread(4, "python")))
    apply_groups(process, {"threads": [2, 3]}, {})
    assert [each.name for each in process.threads] == [BACKEND_THREAD, "mine", "python"]


ALONE = """
    import os, time, torch, torch.distributed as dist
    {change}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    print("issued", flush=True)
    time.sleep(300)
"""
NEWER = "torch.__version__ = '2.99.0'"
BLIND = "torch._C._distributed_c10d._dump_fr_trace = lambda *_: __import__('pickle').dumps({})"


@pytest.mark.parametrize(
    ("change", "times"), [(f"{NEWER}; {BLIND}", 1), pytest.param(NEWER, 0, marks=pytest.mark.slow)]
)
def test_a_newer_torch_is_checked_at_its_first_collectives(tmp_path, change, times):
    with watched(tmp_path, ALONE.format(change=change), "--stall-after", "3") as job:
        job.wait_for_output("issued")
        issued = (tmp_path / "stdout.txt").stat().st_mtime
        wait_for(lambda: any(each.stat().st_mtime > issued for each in job.incidents()), "a stall")
        unseen = [each for each in job.reports()[-1].get("unseen", ()) if "gloo backend cannot be seen" in each]
        assert (job.stderr.count("torch 2.99 is newer"), len(unseen)) == (times, times)


def test_the_older_nccls_recorder_is_left_alone_while_waits_block(tmp_path):
    source = """
        import json, os, sys, types
        dumps = types.SimpleNamespace(_dump_nccl_trace=lambda *given: repr(given).encode())
        torch = sys.modules["torch"] = types.SimpleNamespace(_C=types.SimpleNamespace(_distributed_c10d=dumps))
        from hangdog.probe import recorders
        found = []
        for torch.__version__ in ("2.3.1", "2.4.0"):
            found.append(recorders._recorder("nccl", False).decode())
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        recorders.note_settings()
        del os.environ["TORCH_NCCL_BLOCKING_WAIT"]
        print(json.dumps([*found, recorders._recorder("nccl", False)]))
    """
    with Job(tmp_path, script_command(tmp_path, source)) as job:
        assert job.wait() == 0
        old, new, blocking = json.loads(job.stdout)
    assert (old, new, "not safe" in blocking) == ("()", "(True, False, False)", True)
