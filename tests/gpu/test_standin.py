"""Hangs and endings under the CUDA build of torch and its NCCL backend, on the stand-in GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cases, standin_gpu
from tests.support.jobs import Job, hangdog, script_command, torchrun, wait_for, watched
from tests.support.standin_gpu import porting
from tests.support.standin_gpu.nvml import LOST, Nvml

pytestmark = standin_gpu.needs_cuda_torch

SHAPES = Path(__file__).with_name("shapes")
PATIENT_STALL_S = 40  # so that on a busy machine the stall's report does not come before the proof

ONE_GPU = """
    import os, torch
    model = torch.nn.Linear(4, 1, device="cuda:1")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.cuda.set_device(1)
    for step in range(9):
        if step == 5:
            torch.cuda._sleep(10**12)
            open("onset", "w").close()
        loss = model(torch.ones(4, device="cuda")).sum()
        loss.backward()
        optimizer.step()
        loss.item()
"""

TWO_RANKS = """
    import datetime, os, signal, threading, torch, torch.distributed as dist
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, device="cuda"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(9):
        if step == 4:
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds={timeout_s}))
        if step == 5 and rank == 1:
            open("onset", "w").close()
            {fault}
        loss = model(torch.ones(4, device="cuda")).sum()
        loss.backward()
        optimizer.step()
        loss.item()
"""

WORKER_DIES = """
    import os, signal, torch
    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 12
        def __getitem__(self, index):
            if index == 7 and not os.path.exists("struck"):
                open("struck", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return torch.tensor(index)
    seen = []
    for batch in torch.utils.data.DataLoader(Numbers(), num_workers=2, pin_memory=True):
        assert batch.is_pinned()
        seen.append(batch.cuda(non_blocking=True))
    print(torch.cat(seen).tolist())
"""


def told(report):
    return report["verdict"], report["findings"][0]["cause"], report["findings"][0]["ranks"]


@pytest.fixture
def gpus(tmp_path):
    # Up to torch 2.14, a rank would wait a minute for the others' dumps before it aborts.
    return standin_gpu.environment(tmp_path, spin=True) | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}


def test_the_standin_keeps_the_order_of_streams_and_trains_as_the_cpu_does(gpus):
    subprocess.run([sys.executable, standin_gpu.JOBS / "basics.py"], env=os.environ | gpus, check=True)


@pytest.mark.slow
def test_the_standin_gives_collectives_their_results(tmp_path, gpus):
    with Job(tmp_path, torchrun(2, str(standin_gpu.JOBS / "collectives.py")), gpus) as job:
        assert job.wait() == 0


@pytest.mark.parametrize(
    "name",
    ["barrier-on-one-rank", "short-rank-destroys-its-group", "rank-runs-to-its-end", "healthy-first-call-comes-late"],
)
def test_a_main_shape(name, tmp_path):
    case = porting.ported(cases.load(SHAPES / f"{name}.py"))
    stall_after_s = 4 if case.healthy else PATIENT_STALL_S
    assert cases.run(case, tmp_path, stall_after_s, env=porting.environment(case, tmp_path)).faults == []


def test_a_stuck_kernel_and_then_a_gpu_that_falls_off_the_bus(tmp_path, gpus):
    with watched(tmp_path, ONE_GPU, "--stall-after", "8", env=gpus) as job:
        wait_for((tmp_path / "onset").exists)
        (stuck,) = wait_for(lambda: [each for each in job.reports() if each["step"]][:1])
        assert (told(stuck), stuck["findings"][0]["locations"][0]["line"]) == (("stalled", "gpu-stuck", []), 12)
        nvml = Nvml(gpus["STANDIN_DIR"])
        nvml.xid(1, 79)
        nvml.set(1, every=LOST)
        wait_for(lambda: told(job.reports()[-1]) == ("stalled", "gpu-fault", []))
        assert "Xid 79" in job.reports()[-1]["findings"][0]["summary"]


def test_an_abort_at_the_time_out_is_explained_by_the_stall_before_it(tmp_path, gpus):
    with watched(tmp_path, TWO_RANKS.format(timeout_s=20, fault="input()"), ranks=2, env=gpus) as job:
        assert job.wait() == 1
        assert list(map(told, job.reports())) == [(each, "awaiting-input", [1]) for each in ("stalled", "crashed")]
        assert "moving again" not in job.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank-exited"),
        pytest.param("1 / 0", "rank-exception", marks=pytest.mark.slow),
    ],
)
def test_the_rank_that_fails_is_blamed_and_not_the_one_that_spins(tmp_path, gpus, fault, cause):
    with watched(tmp_path, TWO_RANKS.format(timeout_s=600, fault=fault), ranks=2, env=gpus) as job:
        assert job.wait() == 1
        assert told(job.reports()[-1]) == ("crashed", cause, [1])


def test_a_dead_worker_is_replaced_behind_the_thread_that_pins_memory(tmp_path, gpus):
    with watched(tmp_path, WORKER_DIES, "--heal", env=gpus) as job:
        assert (job.wait(), job.stdout) == (0, f"{list(range(12))}\n")
        assert (tmp_path / "struck").exists()


@pytest.mark.slow
def test_attach_blames_the_rank_whose_gpu_is_idle(tmp_path, gpus):
    command = script_command(tmp_path, TWO_RANKS.format(timeout_s=600, fault="input()"), ranks=2)
    with Job(tmp_path, command, gpus) as job:
        wait_for((tmp_path / "onset").exists)
        report = json.loads(hangdog("attach", "--json", job.process.pid, env=os.environ | gpus).stdout)
    assert told(report) == ("stalled", "awaiting-input", [1])


def test_doctor_tries_both_gpus_and_nccl(gpus):
    done = hangdog("doctor", "--json", "--python", sys.executable, env=os.environ | gpus)
    checks = {each["name"]: each for each in json.loads(done.stdout)["checks"]}
    assert {checks[name]["status"] for name in ("gpus", "driver", "nccl", "peer-to-peer", "recorder")} == {"pass"}
    assert "2 copies between 2 GPUs" in checks["peer-to-peer"]["summary"]
