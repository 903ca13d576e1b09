"""`hangdog run` on jobs that need no CUDA build of torch, with the real pynvml over the stand-in's driver and NVML."""

import json
import sys

import pytest

from tests.support.jobs import wait_for, watched
from tests.support.standin_gpu.nvml import LOAD_DRIVER, LOST

HOST_PID = 4_194_400  # above the highest that this machine gives out
SPINS = {"rates": (100, 0), "power_mw": 120_000}
WORKS = {"rates": (100, 40), "power_mw": 600_000}
A_STEP = "sys.modules['_hangdog.probe.progress'].mark()"

ONE_PROCESS = """
    import ctypes, dis, os, sys, time
    {load}
    driver.use(1)
    print("pid", os.getpid(), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)
        {step}
    driver.item()
"""

# Gloo makes the group, and the recorder's entries are the script's own.
TWO_RANKS = """
    import ctypes, pickle, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    {load}
    driver.use(rank)
    torch._C._distributed_c10d.Backend.name = lambda _: "nccl"
    entry = {{
        "process_group": ("0", ""), "collective_seq_id": 1, "state": "scheduled", "timeout_ms": 600_000,
        "profiling_name": "nccl:all_gather" if rank else "nccl:all_reduce", "time_created_ns": time.time_ns(),
        "frames": [{{"filename": __file__, "line": 2 + rank, "name": "<module>"}}],
    }}
    torch._C._distributed_c10d._dump_nccl_trace = lambda *_: pickle.dumps({{"entries": [entry]}})
    torch.optim.SGD([torch.zeros(1)]).step()
    driver.item() if rank else driver.{call}()
"""


def without_probe(folder):
    wrapper = folder / "python"
    wrapper.write_text(f'#!/bin/sh\nexec {sys.executable} -I "$@"\n')
    wrapper.chmod(0o755)
    return str(wrapper)


def pid_of(job):
    job.wait_for_output("pid")
    return int(wait_for(lambda: job.stdout.split()[1:])[0])


def stays_unreported(job):
    """For longer than `--stall-after`, in which the supervisor takes several samples."""
    with pytest.raises(AssertionError):
        wait_for(job.reports, seconds=4)


def test_a_mismatch_under_nccl_is_proved_though_every_thread_runs(tmp_path, nvml):
    nvml.plug(2)
    for index in range(2):
        nvml.set(index, **SPINS)
    with watched(tmp_path, TWO_RANKS.format(load=LOAD_DRIVER, call="item"), ranks=2) as job:
        finding = job.wait_for_report("hung")["findings"][0]
    assert (finding["cause"], [each["line"] for each in finding["locations"]]) == ("collective-mismatch", [2, 3])
    assert "deprecated" not in job.stderr


@pytest.mark.slow
def test_the_same_with_one_rank_in_other_native_code_is_only_likely(tmp_path, nvml):
    nvml.plug(2)
    for index in range(2):
        nvml.set(index, **SPINS)
    with watched(tmp_path, TWO_RANKS.format(load=LOAD_DRIVER, call="compute"), "--stall-after", "25", ranks=2) as job:
        report = job.wait_for_report("stalled")
        assert (report["likely_hung"], report["findings"][0]["cause"]) == (True, "collective-mismatch")
        assert [report["verdict"] for report in job.reports()] == ["stalled"]


def test_in_a_container_the_probe_finds_its_gpu_by_uuid_and_power_is_set_against_the_jobs_own(tmp_path, nvml):
    nvml.plug(2)
    nvml.set(0, **WORKS, pids=(HOST_PID,))
    nvml.set(1, **WORKS, pids=(HOST_PID + 1,))
    source = ONE_PROCESS.format(load=LOAD_DRIVER, step=A_STEP)
    with watched(tmp_path, source, "--stall-after", "2") as job:
        pid = pid_of(job)
        stays_unreported(job)
        nvml.set(1, **SPINS)
        (tmp_path / "go").touch()
        finding = job.wait_for_report("stalled")["findings"][0]
    assert (finding["cause"], finding["processes"][0]["pid"], finding["locations"][0]["line"]) == ("gpu-stuck", pid, 8)
    assert "GPU 1 shows 100% utilisation, 0% memory traffic, 120 W of 700 W, against 600 W" in finding["evidence"][0]


@pytest.mark.parametrize("pids", ["own", "the host's", pytest.param("none", marks=pytest.mark.slow)])
def test_a_job_without_a_probe_is_left_alone_while_its_gpus_work_and_noticed_when_they_spin(tmp_path, nvml, pids):
    nvml.plug(8, name="Tesla V100-SXM2-16GB")
    nvml.set(-1, driver="384.81")
    source = ONE_PROCESS.format(load=LOAD_DRIVER, step="sum(range(10**6))")
    with watched(tmp_path, source, "--stall-after", "2", python=without_probe(tmp_path)) as job:
        pid = pid_of(job)
        stays_unreported(job) if pids != "own" else None
        for index in range(8):
            nvml.set(
                index, **WORKS, memory=(9 << 30, 16 << 30), pids={"own": (pid,), "none": ()}.get(pids, (HOST_PID,))
            )
        (tmp_path / "go").touch()
        stays_unreported(job) if pids == "own" else None
        for index in range(8):
            nvml.set(index, **SPINS)
        finding = job.wait_for_report("stalled")["findings"][0]
    assert (finding["cause"], finding["processes"][0]["pid"]) == ("gpu-stuck", pid)
    assert "396.26" in finding["fix"]


def test_a_gpu_that_falls_off_the_bus(tmp_path, nvml):
    nvml.plug(2)
    with watched(tmp_path, ONE_PROCESS.format(load=LOAD_DRIVER, step=A_STEP), "--stall-after", "3") as job:
        pid = pid_of(job)
        stays_unreported(job)
        nvml.xid(1, 79)
        nvml.set(1, every=LOST)
        (tmp_path / "go").touch()
        finding = job.wait_for_report("stalled")["findings"][0]
        stored = json.loads((job.incidents()[0] / "evidence.json").read_text())
    assert (finding["cause"], finding["processes"][0]["pid"]) == ("gpu-fault", pid)
    assert "Xid 79" in finding["summary"]
    assert [p["gpus"] for p in stored["snapshots"][-1]["processes"] if p["pid"] == pid] == [[nvml.uuid(1)]]


@pytest.mark.parametrize(("given", "seen"), [({}, "1"), ({"NCCL_SET_THREAD_NAME": "0"}, "0")])
def test_nccl_is_asked_to_name_its_threads_unless_the_user_chose(tmp_path, nvml, given, seen):
    nvml.plug(1)
    with watched(tmp_path, "import os; print(os.environ['NCCL_SET_THREAD_NAME'])", env=given) as job:
        assert (job.wait(), job.stdout.strip()) == (0, seen)
