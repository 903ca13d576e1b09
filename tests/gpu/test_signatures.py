"""What the GPUs' readings and the driver's errors are taken to mean."""

import pytest

from hangdog.diagnose import diagnose
from hangdog.model.events import NcclOutlier, Xid
from hangdog.model.gpus import load_of
from hangdog.model.processes import Error, Exit, Process
from hangdog.model.threads import Joined, Syscall, Thread
from tests.support.gpus import IDLE, NOW, SPINNING, WORKING, entry, evidence, gpu, line, rank


def first(found):
    report = diagnose(found)
    assert report.verdict == ("crashed" if found.exit_status else "stalled")
    return report.findings[0]


def all_in_one(count=2, **fields):
    ranks = [rank(n, entry("all_reduce", 7)) for n in range(count)]
    return ranks, [gpu(n, SPINNING, **fields) for n in range(count)]


def unprobed(pid, *indices, **fields):
    gpus = tuple(f"GPU-{index}" for index in indices)
    return Process(pid, "node0", threads=(Thread(pid, state="R"),), gpus=gpus, **fields)


@pytest.mark.parametrize(
    ("reading", "load"),
    [
        (SPINNING, "spinning"),
        (IDLE, "idle"),
        (WORKING, "working"),
        (SPINNING | {"utilisation": 60}, "working"),
        (SPINNING | {"memory_traffic": 12}, "working"),
        (SPINNING | {"power_w": 500.0}, "working"),
        (SPINNING | {"power_w": 350.0, "healthy_power_w": 650.0}, "spinning"),
        (SPINNING | {"memory_traffic": None}, "spinning"),
        (SPINNING | {"memory_traffic": None, "healthy_power_w": 125.0}, "working"),
        ({"utilisation": 100}, None),
        ({}, None),
    ],
)
def test_load(reading, load):
    assert load_of(gpu(0, reading)) == load


def test_all_spinning_in_one_operation_blames_nobody_and_shows_the_call():
    ranks, gpus = all_in_one()
    found = first(evidence(ranks, gpus=gpus))
    assert (found.cause, found.ranks, found.locations[0].line) == ("gpu-stuck", [], 30)
    assert "NCCL_P2P_DISABLE=1" in found.fix


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        ({"name": "Tesla V100-SXM2-16GB", "driver": "384.111"}, "396.26"),
        ({"name": "NVIDIA GeForce RTX 4090", "driver": "525.60.13"}, "550.40.07"),
        ({"iommu_translates": True}, "iommu=pt"),
        ({"acs_bridges": ("0000:18:08.0",)}, "for b in 0000:18:08.0; do sudo setpci"),
    ],
)
def test_the_remedy_fits_the_machine(machine, remedy):
    ranks, gpus = all_in_one(**machine)
    assert remedy in first(evidence(ranks, gpus=gpus)).fix
    assert remedy not in first(evidence(ranks, gpus=all_in_one(name="Tesla V100", driver="396.26")[1])).fix


def test_a_rank_whose_own_kernel_spins_is_told_from_those_in_the_collective():
    found = first(evidence([rank(0, entry("all_reduce", 7)), rank(1), rank(2, entry("all_reduce", 7))]))
    assert (found.cause, found.ranks, found.locations[0].line) == ("gpu-stuck", [1], 50)
    assert "CUDA_LAUNCH_BLOCKING" in found.fix


def test_a_long_kernel_is_not_called_stuck():
    ranks, _ = all_in_one()
    found = first(evidence(ranks, [SPINNING, WORKING]))
    assert (found.cause, found.ranks) == ("unknown", [1])
    assert "still computing" in found.summary
    assert diagnose(evidence([rank(0)], [WORKING], overdue=False)).verdict == "healthy"


def test_a_gpu_that_worked_in_either_look_does_not_spin():
    found = evidence([rank(0)])
    found.snapshots[0].gpus = (gpu(0, WORKING),)
    assert first(found).cause == "unknown"


def test_different_lines_are_no_mismatch_without_a_recorder():
    ranks = [rank(n, stack=(line(50 + n),), memberships=()) for n in range(2)]
    assert first(evidence(ranks)).cause == "gpu-stuck"


def test_nccl_names_the_rank_that_is_behind():
    ranks = [rank(n, memberships=()) for n in range(3)]
    found = first(evidence(ranks, events=(NcclOutlier("behind", 102, "10.0.0.7"),)))
    assert found.ranks == [2]
    assert any("process 102 on 10.0.0.7" in each for each in found.evidence)


def test_a_stray_context_does_not_make_every_rank_the_owner_of_gpu_0():
    ranks = [unprobed(100 + n, *{0, n}, rank=n) for n in range(3)]
    assert first(evidence(ranks, [SPINNING, IDLE, IDLE])).cause == "gpu-stuck"
    assert first(evidence(ranks, [SPINNING, IDLE, IDLE])).ranks == [0]


def test_without_a_probe_the_idle_rank_is_the_culprit_and_the_spinning_ones_are_no_busy_loop():
    report = diagnose(evidence([unprobed(100 + n, n, rank=n) for n in range(3)], [SPINNING, IDLE, SPINNING]))
    assert [finding.ranks for finding in report.findings] == [[1]]


@pytest.mark.parametrize("loads", [[SPINNING] * 8, [SPINNING] * 7 + [IDLE], [SPINNING] + [IDLE] * 7])
def test_one_process_driving_eight_gpus(loads):
    found = first(evidence([unprobed(100, *range(8))], loads))
    assert (found.cause, found.processes[0].pid) == ("gpu-stuck", 100)


def test_data_parallel_whose_side_threads_spin_is_no_busy_loop():
    joining = {"state": "S", "syscall": Syscall("futex", timed=False), "subjects": (Joined(2),)}
    replica = Thread(300, ident=2, state="R", stack=(line(12),))
    driver = rank(0, stack=(line(20),), call=("acquire", 15.0), thread=joining, side=[replica], gpus=("GPU-0", "GPU-1"))
    assert first(evidence([driver], [SPINNING] * 2)).cause == "gpu-stuck"
    assert first(evidence([driver], [IDLE] * 2)).cause == "busy-loop"


def test_a_large_job_stays_one_finding():
    ranks = [rank(n, entry("all_reduce", 7), entry("broadcast", 1, group="1", age_s=19)) for n in range(2048)]
    ranks[412] = rank(412)
    assert first(evidence(ranks, groups={"1": range(2048)})).ranks == [412]


def test_another_jobs_gpu_is_not_ours():
    found = evidence([unprobed(100)], gpus=[gpu(0, SPINNING), gpu(1, {}, fault="GPU is lost")])
    found.events = (Xid(79, "GPU-1", time=NOW),)
    assert first(found).cause == "busy-loop"


@pytest.mark.parametrize(("code", "remedy"), [(79, "reboot"), (48, "--gpu-reset -i 1"), (31, "compute-sanitizer")])
def test_an_xid_names_the_rank_and_its_remedy(code, remedy):
    ranks, gpus = all_in_one()
    events = (Xid(45, "GPU-0", time=NOW - 19), Xid(code, "GPU-1", time=NOW - 18))
    found = first(evidence(ranks, gpus=gpus, events=events))
    assert (found.cause, found.ranks) == ("gpu-fault", [1])
    assert remedy in found.fix


@pytest.mark.parametrize(
    "xid", [Xid(63, "GPU-1", time=NOW), Xid(48, "GPU-1", time=NOW - 9000)], ids=["harmless", "old"]
)
def test_an_xid_that_did_not_stop_the_job(xid):
    ranks, gpus = all_in_one()
    assert first(evidence(ranks, gpus=gpus, events=(xid,))).cause == "gpu-stuck"


@pytest.mark.parametrize("state", [{"fault": "GPU is lost"}, {"silent": True}, SPINNING | {"uncorrected_ecc": 2}])
def test_a_lost_silent_or_corrupt_gpu(state):
    found = first(evidence(all_in_one()[0], gpus=[gpu(0, SPINNING), gpu(1, state)]))
    assert (found.cause, found.ranks) == ("gpu-fault", [1])


def test_old_memory_errors_do_not_hide_a_mismatch():
    ranks = [rank(0, entry("all_gather", 7)), rank(1, entry("all_reduce", 7))]
    report = diagnose(evidence(ranks, gpus=all_in_one(uncorrected_ecc=2)[1]))
    assert [finding.cause for finding in report.findings] == ["collective-mismatch"]


def test_a_crash_is_put_down_to_the_fault_behind_it():
    error = Error("uncaught", "RuntimeError", "CUDA error: unspecified launch failure", (line(50),))
    dead = Process(100, "node0", rank=0, gpus=("GPU-0",), errors=(error,), exit=Exit(1))
    crash = {"exit_status": 1, "quiet_s": None, "looks": 1}
    assert first(evidence([dead], [IDLE], events=(Xid(79, "GPU-0", time=NOW - 5),), **crash)).cause == "gpu-fault"
    assert first(evidence([dead], [IDLE], **crash)).cause == "rank-exception"


@pytest.mark.parametrize("pending", [(), (entry("all_reduce", 7),)], ids=["unrecorded", "recorded"])
def test_a_gpu_that_spins_beside_a_silent_node_is_not_called_stuck(pending):
    seen = evidence([rank(0, *pending, world_size=2)], groups={"0": range(2)})
    for snapshot in seen.snapshots:
        snapshot.silent_nodes = ("node1#1",)
    found = first(seen)
    assert (found.cause, found.ranks, found.processes[0].host) == ("unknown", [1], "node1")
