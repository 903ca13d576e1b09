"""The facts that each format yields."""

import pytest

from hangdog.model import events as e
from tests.support.logs import FOLDER, LOGS, events, functions, ranks, read, read_text


def timeout(prefix, member, seq=5, name="ALLREDUCE", sizes=", NumelIn=8, NumelOut=8"):
    return (
        f"{prefix}[E ProcessGroupNCCL.cpp:563] [Rank {member}] Watchdog caught collective operation timeout: WorkNCCL("
        f"SeqNum={seq}, OpType={name}{sizes}, Timeout(ms)=600000) ran for 600011 milliseconds before timing out.\n"
    )


def pending(evidence):
    return {
        rank: [(own.group, op.name, op.seq) for own in process.memberships for op in own.pending]
        for rank, process in ranks(evidence).items()
    }


def test_watchdog_and_torchrun():
    evidence = read(LOGS["nccl_watchdog_1"])
    broadcast = [("0", "broadcast", 11482)]
    assert pending(evidence) == {0: [("0", "all_reduce", 11484)], 1: broadcast, 2: broadcast, 3: broadcast}
    ends = [(process.pid, process.exit.code, process.exit.asked) for process in ranks(evidence).values()]
    assert ends == [(402, -15, True), (403, -6, False), (404, -15, True), (405, -15, True)]
    assert events(evidence, e.Step)[-1].count == 613


def test_a_rank_with_nothing_pending_and_tasks_that_are_nodes():
    evidence = read(LOGS["nccl_watchdog_2"])
    assert pending(evidence)[4] == []
    assert evidence.snapshots[-1].groups["0"].ranks == (0, 1, 2, 3, 4, 5)
    assert not any(process.exit for process in ranks(evidence).values())


def test_watchdog_before_prefixes_and_its_repetition(tmp_path):
    text = timeout("", 0, sizes="") + timeout("", 2, sizes="") + timeout("  what():  ", 2, sizes="")
    assert pending(read_text(tmp_path, text)) == {0: [("0", "all_reduce", 5)], 2: [("0", "all_reduce", 5)]}


@pytest.mark.parametrize(
    ("group", "expected"),
    [("PG 1", ["1/1", "1/1", "1/2", "1/2"]), ("PG ID 1 PG GUID {}(mesh_tp)", ["7", "7", "8", "8"])],
)
def test_sub_groups_stay_apart(tmp_path, group, expected):
    text = "".join(
        timeout(f"[rank{rank}]:", rank % 2)
        + f"[rank{rank}]:[E ProcessGroupNCCL.cpp:1] [{group.format(7 + rank // 2)} Rank {rank % 2}] Timeout at NCCL "
        "work: 5, last enqueued NCCL work: 6, last completed NCCL work: 4.\n" + timeout("  what():  ", rank % 2)
        for rank in range(4)
    )
    assert pending(read_text(tmp_path, text)) == {rank: [(key, "all_reduce", 5)] for rank, key in enumerate(expected)}


def test_the_stack_of_a_failed_collective(tmp_path):
    text = timeout("[rank1]:", 1) + "[rank1]:[E ProcessGroupNCCL.cpp:1] Stack trace of the failed collective: \n"
    text += "#0 all_reduce from /env/distributed_c10d.py:2968\n#1 main from /job/train.py:12\n"
    assert functions(ranks(read_text(tmp_path, text))[1].memberships[0].pending[0].stack) == ["all_reduce", "main"]


def test_interleaved_ctrl_c():
    trainer, *workers = read(LOGS["ctrlc_2"]).snapshots[-1].processes
    assert functions(trainer.main.stack) == ["wait", "get", "__next__", "one_epoch", "<module>"]
    idle = ["__enter__", "get", "_worker_loop", "run", "_bootstrap"]
    assert [(functions(worker.main.stack), worker.parent) for worker in workers] == [(idle, trainer.pid)] * 3
    assert not trainer.errors


def test_a_chain_and_the_worker_that_it_names():
    evidence = read(LOGS["loader_2"])
    rank = ranks(evidence)[5]
    assert [error.kind for error in rank.errors] == ["handling", "uncaught"]
    worker = evidence.snapshots[-1].processes[-1]
    assert (worker.pid, worker.parent, worker.exit.code) == (301877, rank.pid, -9)
    assert [kill.rank for kill in events(evidence, e.OomKill)] == [None]


def test_a_workers_traceback_inside_a_loader_error(tmp_path):
    text = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
    for x in loader:
KeyError: Caught KeyError in DataLoader worker process 0.
Original Traceback (most recent call last):
  File "data.py", line 4, in __getitem__
    return self.rows[i]
KeyError: 7
"""
    (process,) = read_text(tmp_path, text).snapshots[-1].processes
    assert [(error.kind, error.stack[0].line) for error in process.errors] == [("uncaught", 9), ("loader", 4)]


def test_tracebacks():
    assert ranks(read(LOGS["gloo_2"]))[1].errors[0].stack[1].line == 41
    (process,) = read(LOGS["ctrlc_thread"]).snapshots[-1].processes
    assert [(error.kind, error.type) for error in process.errors] == [("thread", "JSONDecodeError")]
    assert functions(process.main.stack)[:2] == ["wait", "get"]
    uneven = ranks(read(LOGS["gloo_uneven"]))
    assert [process.errors[0].stack[-1].line for process in uneven.values()] == [32, 32, 36]
    assert len(read(LOGS["gloo_uneven"]).snapshots[-1].processes) == 3


def test_repeated_dumps_are_successive_snapshots():
    evidence = read(LOGS["faulthandler_1"])
    assert [snapshot.processes[0].main.stack[0].line for snapshot in evidence.snapshots] == [50, 50]
    assert evidence.quiet_s == 2400
    assert [len(look.processes[0].threads) for look in read(LOGS["faulthandler_locks"]).snapshots] == [2, 2]


def test_pyspy(tmp_path):
    parent, child = read(LOGS["pyspy_native_fork"]).snapshots[-1].processes
    assert (parent.main.syscall.kind, child.main.syscall.library) == ("wait", "libgomp.so.1")
    assert (child.parent, child.multiprocessing) == (parent.pid, True)
    plain = read(LOGS["pyspy_locals_fork"]).snapshots[-1].processes
    assert [process.main.stack for process in plain] == [parent.main.stack, child.main.stack]
    titled = LOGS["pyspy_1"].read_text().replace("Process 41873", "=== rank 1 ===\nProcess 41873")
    assert ranks(read_text(tmp_path, titled))[1].pid == 41873


def test_arguments_variables_and_secrets_are_not_kept(tmp_path):
    text = 'Process 7: python train.py --pass swordfish\nThread 7 (idle): "MainThread"\n    f (a.py:1)\n'
    text += '        Locals:\n            step: 4\n            word: "swordfish (a.py:2)"\n'
    text += "[rank0]: OSError: cannot get https://me:swordfish@example.org/\n"
    evidence = read_text(tmp_path, text)
    assert ranks(evidence)[0].errors
    assert "swordfish" not in repr(evidence)
    assert not evidence.events


def test_flight_recorder_dumps():
    found = pending(read(FOLDER / "recorded/flight_recorder"))
    assert found == {rank: [(group, "all_reduce", 46)] for rank, group in enumerate("3124")}


def test_nvidia_smi():
    table = read(LOGS["smi_1"])
    assert [[gpu.power_w for gpu in look.gpus] for look in table.snapshots] == [[68, 64, 71, 66], [68, 65, 70, 66]]
    assert (len(table.snapshots[-1].processes[0].gpus), table.quiet_s, table.overdue) == (4, 9809, True)
    csv = read(LOGS["smi_2"])
    (idle,) = (gpu for gpu in csv.snapshots[-1].gpus if gpu.utilisation == 0)
    assert (ranks(csv)[2].pid, ranks(csv)[2].gpus, csv.quiet_s) == (60414, (idle.uuid,), 439)


def test_the_wide_table_of_newer_drivers(tmp_path):
    text = """| NVIDIA-SMI 550.54.15              Driver Version: 550.54.15      CUDA Version: 12.4     |
|   3  NVIDIA H100 80GB HBM3          On  |   00000000:5D:00.0 Off |                    2 |
| N/A   33C    P0            121W /  700W |   70211MiB /  81559MiB |    100%      Default |
|                                         |                        |             Disabled |
|    3   N/A  N/A     90210      C   /opt/venv/bin/python                        70200MiB |
"""
    (gpu,) = read_text(tmp_path, text).snapshots[-1].gpus
    assert (gpu.index, gpu.power_w, gpu.utilisation, gpu.uncorrected_ecc, gpu.pids) == (3, 121, 100, 2, (90210,))


def test_kernel():
    assert [(xid.code, xid.gpu) for xid in events(read(LOGS["dmesg_1"]), e.Xid)] == [(79, "0000:5e:00")]
    assert sum(fault.count for fault in events(read(LOGS["dmesg_3"]), e.IommuFault)) == 9
    (kill,) = read(LOGS["dmesg_4"]).events
    assert (kill.pid, kill.name, kill.limit) == (51241, "pt_data_worker", 64 * 2**30)


def test_nccl_set_up():
    evidence = read(LOGS["nccl_info_1"])
    assert [(found.rank, found.name) for found in events(evidence, e.NcclInterface)] == [(0, "lo"), (1, "lo")]
    assert [init.state for init in events(evidence, e.NcclInit)] == ["started"] * 2
    assert [(found.kind, found.count) for found in events(evidence, e.NcclTrouble)] == [("retry", 9)]


@pytest.mark.parametrize(
    ("line", "kind", "expected"),
    [
        ("a:1:2 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 10.0.0.2<5> with error 12", e.NcclTrouble,
         {"kind": "link", "peer": "10.0.0.2"}),
        ("a:1:2 [0] init.cc:1 NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on device 1", e.NcclTrouble,
         {"kind": "duplicate-gpu", "ranks": (0, 1)}),
        ("a:1:2 [0] socket.cc:1 NCCL WARN socketStartConnect: Connect to 172.17.0.1<4> failed", e.NcclTrouble,
         {"kind": "connect", "peer": "172.17.0.1"}),
        ("RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 3000 ms", e.Absent, {"ranks": (2, 3)}),
        ("Timed out after 9 s waiting for clients. 1/4 clients joined.", e.StoreTimeout, {"joined": 1, "rank": 0}),
        ("slurmstepd: error: *** JOB 1 ON a CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***", e.Cancelled,
         {"reason": "time limit"}),
        ("srun: error: a: tasks 0-2,5: Killed", e.TaskExit, {"tasks": (0, 1, 2, 5), "code": -9}),
        ("[9.000001] DMAR: [DMA Write NO_PASID] Request device [3b:00.0] fault addr 0x1", e.IommuFault,
         {"device": "0000:3b:00"}),
        ("[9.000001] INFO: task python:7 blocked for more than 120 seconds.\n[9.000002]  wait+0x1/0x2 [nfs]",
         e.KernelStall, {"pid": 7, "subsystem": "file-system"}),
        ("Epoch 2/9: 100%|██| 50/50 [00:09<00:00, 5.2it/s]", e.Step, {"count": 50, "final": False}),
        (" iteration      100/     100 | lm loss: 2.1", e.Step, {"count": 100, "final": True}),
        ("[rank 3] global_step=1,200 lr=1e-4", e.Step, {"count": 1200, "rank": 3}),
    ],
)  # fmt: skip
def test_single_messages(tmp_path, line, kind, expected):
    (event,) = events(read_text(tmp_path, line), kind)
    assert {name: getattr(event, name) for name in expected} == expected


def test_the_jobs_own_words():
    assert [(found.rank, found.kind) for found in events(read(LOGS["nccl_watchdog_5"]), e.Milestone)] == [
        (0, "data-ended"),
        (0, "finished"),
    ]
    recovered = read(LOGS["rendezvous_3"])
    assert events(recovered, e.StoreTimeout)[0].order < events(recovered, e.Step)[0].order
    assert events(recovered, e.Step)[-1].final
    assert not events(read(LOGS["nccl_info_4"]), e.NcclTrouble)
    assert events(read(LOGS["pdb_prompt"]), e.Prompt)[0].stack[0].line == 21


def test_a_traceback_without_a_prefix_is_the_one_failed_ranks(tmp_path):
    text = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
Epoch: 3
    check(batch)
BadBatch: no labels
WARNING:torch.distributed.elastic.multiprocessing.api:Sending process 70 closing signal SIGTERM
ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: 1) local_rank: 1 (pid: 71) of binary: python
"""
    found = ranks(read_text(tmp_path, text))
    assert [(error.type, error.message) for error in found[1].errors] == [("BadBatch", "no labels")]
    assert (found[0].pid, found[0].exit.asked, found[0].errors) == (70, True, ())
