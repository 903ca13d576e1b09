"""The newer wordings of NCCL, its watchdog and nvidia-smi, and dumps in other layouts."""

import pickle

import pytest

from hangdog.diagnose import diagnose
from hangdog.model import events as e
from tests.support.gpus import entry
from tests.support.logs import events, ranks, read, read_text


@pytest.mark.parametrize("place", ["transport/net_ib.cc:2458", "transport/net_ib/p2p.cc:739 (ncclIbTest)"])
@pytest.mark.parametrize("level", ["WARN", "ATTN"])
def test_a_warning_with_or_without_its_function(tmp_path, place, level):
    text = f"node3:4711:4800 [2] {place} NCCL {level} NET/IB: Got completion from peer 10.0.0.9<4100> with status=12\n"
    (trouble,) = events(read_text(tmp_path, text), e.NcclTrouble)
    assert (trouble.kind, trouble.pid) == ("link", 4711)


@pytest.mark.parametrize(
    "prefix", ["PG GUID 5(tensor_parallel) Rank 1", "PG ID 2 PG GUID 5(default_pg:split:0) Rank 1", "PG 5 Rank 1"]
)
def test_counters_go_to_the_group_in_the_prefix(tmp_path, prefix):
    started = "last started work: 8 (ALLGATHER_INTO_TENSOR_COALESCED_OF_SEVERAL_BUCKETS)"
    text = f"[rank3]:[E ProcessGroupNCCL.cpp:9] [{prefix}] Last enqueued work: 9, {started}, last completed work: 7\n"
    (membership,) = ranks(read_text(tmp_path, text))[3].memberships
    assert (membership.group, membership.issued, membership.pending[0].seq) == ("5", 9, 8)


def test_a_time_out_of_the_newer_backend(tmp_path):
    line = "[rank3]:[E1226 12:00:00.1 WorkNCCL.cpp:301] [TC][rank=1][name=5] Operation timed out after 600412 ms\n"
    (membership,) = ranks(read_text(tmp_path, line * 2))[3].memberships
    assert [(membership.group, each.timed_out, each.age_s) for each in membership.pending] == [("5", True, 600.412)]


TABLE = """\
| NVIDIA-SMI 610.43.02              KMD Version: 610.43.02     CUDA UMD Version: 13.3     |
|   0  NVIDIA B200                    On  |   00000000:63:00.0 Off |                    0 |
| N/A   26C    P0            139W / 1000W |    9000MiB / 183359MiB |      0%      Default |
"""
QUERY = """\
==============NVSMI LOG==============
Driver Version                    : 610.43.02 [Deprecated; will be removed in CUDA 14.0. Use KMD Version instead]
GPU 00000000:63:00.0
    Product Name                  : NVIDIA B200
    GPU Recovery Action           : Drain and Reset
"""


@pytest.mark.parametrize("text", [TABLE, QUERY])
def test_the_version_of_driver_610(tmp_path, text):
    assert [gpu.driver for gpu in read_text(tmp_path, text).snapshots[-1].gpus] == ["610.43.02"]


def test_drain_and_reset_is_advice_as_it_is_from_nvml(tmp_path):
    (gpu,) = read_text(tmp_path, QUERY).snapshots[-1].gpus
    assert (gpu.fault, gpu.degraded) == (None, "GPU should be drained and reset")


def memberships(folder, *dumps):
    for rank, dump in enumerate(dumps):
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump))
    return {rank: {each.group: each for each in own.memberships} for rank, own in ranks(read(folder)).items()}


def test_a_dump_without_entries_still_has_its_counters(tmp_path):
    def dump(counts, *entries):
        status = {
            number: {"last_enqueued_collective": enqueued, "last_completed_collective": completed}
            for number, (enqueued, completed) in zip(("0", "3", "10"), counts, strict=True)
        }
        config = {name: {"ranks": "[0, 1]"} for name in ("0", "100", "9")}
        return {
            "version": "2.9",
            "nccl_version": "2.27",
            "pg_config": config,
            "pg_status": status,
            "entries": [*entries],
        }

    waiting = entry("all_reduce", 41, group="9", pg_id=3), entry("recv 0<-1", 2, group="100", pg_id=10, p2p_seq_id=900)
    found = memberships(tmp_path, dump([(5, 5), (41, 40), (900, 899)], *waiting), dump([(5, 5), (40, 40), (899, 899)]))
    assert {key: each.issued for key, each in found[1].items()} == {"0": 5, "9": 40, "100": None}


def test_dumps_of_torch_2_3_name_a_group_by_its_members(tmp_path):
    def dump(number):
        own = {"pg_id": number, "seq_id": 4, "profiling_name": "nccl:all_reduce", "state": "scheduled"}
        return {"version": "1.4", "pg_config": {0: [0, 1, 2], number: [0, 1]}, "entries": [own]}

    first, second = (
        [key for key, each in own.items() if each.pending] for own in memberships(tmp_path, dump(1), dump(2)).values()
    )
    assert first == second != ["0"]


def unfinished_only(folder, *pending):
    """The first finding for dumps that hold only what is unfinished. Ranks 0-1 and 2-3 share a group, as do 1 and 2."""
    members = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [1, 2]}
    for rank, own in enumerate(pending):
        names = [name for name in members if rank in members[name]]
        entries = [entry("all_reduce", seq, group=name, pg_id=names.index(name), frames=[]) for name, seq in own]
        last = dict.fromkeys(names, (40, 40)) | {name: (seq, seq - 1) for name, seq in own}
        counters = ({"last_enqueued_collective": a, "last_completed_collective": b} for a, b in last.values())
        dump = {"version": "2.9", "nccl_version": "2.27", "entries": entries}
        dump["pg_config"] = {name: {"ranks": str(members[name])} for name in names}
        dump["pg_status"] = {str(number): each for number, each in enumerate(counters)}
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump))
    first = diagnose(read(folder)).findings[0]
    return first.cause, first.ranks


def test_the_rank_with_nothing_unfinished_is_the_one_that_all_wait_for(tmp_path):
    assert unfinished_only(tmp_path, [("1", 41)], [("3", 41)], [("2", 41)], []) == ("unknown", [3])


def test_the_rank_whose_peer_has_finished_its_operation_has_a_stuck_gpu(tmp_path):
    assert unfinished_only(tmp_path, [("1", 41)], [("3", 41)], [("2", 41)], [("2", 40)]) == ("gpu-stuck", [3])


def broadcasts_time_out(folder, numbers):
    """The first finding for a job of six ranks. `numbers` has, by rank, the broadcast that timed out there."""
    text = "node1:900:950 [0] NCCL INFO comm 0x1 rank 0 nranks 6 cudaDev 0 busId 1 commId 0x2 - Init COMPLETE\n"
    for rank, seq in numbers.items():
        text += (
            f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [Rank {rank}] Watchdog caught collective operation timeout: "
            f"WorkNCCL(SeqNum={seq}, OpType=BROADCAST, NumelIn={seq}, NumelOut={seq}, Timeout(ms)=9) ran for 10 ms\n"
        )
    first = diagnose(read_text(folder, text)).findings[0]
    return first.cause, first.ranks


@pytest.mark.parametrize(
    ("numbers", "blamed"),
    [
        ({0: 21, 1: 13} | dict.fromkeys(range(2, 6), 5), []),
        (dict.fromkeys(range(2, 6), 5), []),
        (dict.fromkeys(range(1, 6), 5), [0]),
    ],
    ids=["senders-time-out-later", "senders-are-silent", "only-the-root-is-silent"],
)
def test_the_senders_of_a_broadcast_run_ahead(tmp_path, numbers, blamed):
    assert broadcasts_time_out(tmp_path, numbers) == ("unknown", blamed)
