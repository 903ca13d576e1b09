"""The trials in the job's own torch: for real, and with a torch that misbehaves."""

import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from hangdog.doctor import torch_checks
from hangdog.doctor.trials import TrialResults, TrialStep

PATIENT_S = 120
# Real torch, in which "cuda:N" is the CPU, NCCL is absent, and the second GPU's copies do what FAULT says.
TWO_GPUS = """
import os, time, torch
to, copy, copies = torch.Tensor.to, torch.Tensor.copy_, []
def copy_(target, source):
    copies.append(1)
    return target if len(copies) == 2 and os.environ["FAULT"] == "corrupt" else copy(target, source)
torch.Tensor.to = lambda self, device: to(self, "cpu")
torch.Tensor.copy_ = copy_
torch.cuda.device_count = lambda: 2
torch.cuda.can_device_access_peer = lambda source, target: source == 0
torch.distributed.is_nccl_available = lambda: False
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the trials' PYTHONPATH. Afterwards, no file and no process of theirs may be left."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield tmp_path
    wait_for(lambda: not trial_processes(tmp_path))
    assert os.listdir(tmp_path / "tmp") == []


def trial_processes(site):
    return [each for each in psutil.process_iter(["cmdline"]) if f"{site}/tmp/" in " ".join(each.info["cmdline"] or ())]


def wait_for(condition):
    until = time.monotonic() + PATIENT_S
    while not condition():
        assert time.monotonic() < until
        time.sleep(0.02)


def judged(trials, env=None, has_gpus=False):
    return {check.name: check for check in torch_checks.judge(trials, env or {}, has_gpus)}


def run(seconds=PATIENT_S):
    return judged(TrialResults.run(sys.executable, time.monotonic() + seconds))


def after(*steps, cut_at=None):
    return TrialResults("python", {step.trial: step for step in (TrialStep("torch", "passed"), *steps)}, cut_at)


def test_real_torch_passes_on_loopback_whatever_interface_the_job_names(site, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    checks = run()
    assert [checks[name].status for name in ("torch", "openmp", "loader", "gloo", "recorder")] == ["pass"] * 5
    assert "omp" in checks["openmp"].evidence[0]


def test_a_recorder_that_is_switched_off_is_a_warning(site, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    check = run()["recorder"]
    assert (check.status, "gloo backend" in check.evidence[0]) == ("warn", True)


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("none", "pass", "cuda:1 to cuda:0 goes through the host"),
        ("corrupt", "fail", "from cuda:1 to cuda:0 arrived corrupt"),
    ],
)
def test_each_pair_of_gpus_is_copied_both_ways(site, monkeypatch, fault, status, words):
    (site / "sitecustomize.py").write_text(TWO_GPUS)
    monkeypatch.setenv("FAULT", fault)
    check = run()["peer-to-peer"]
    assert (check.status, words in repr(check)) == (status, True)


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("raise ModuleNotFoundError('no', name='torch')", "unknown", "has no torch"),
        ("print('noise'); raise OSError('libcudnn.so.9: not found')", "fail", "libcudnn.so.9"),
        ("import os; os.write(2, b'OMP: Error #15\\xff'); os._exit(1)", "fail", "OMP: Error #15"),
    ],
)
def test_a_torch_that_does_not_import(site, source, status, words):
    (site / "torch.py").write_text(source)
    (check,) = run().values()
    assert (check.status, words in repr(check)) == (status, True)


def test_the_deadline_ends_a_torch_that_hangs_with_all_its_children(site):
    (site / "torch.py").write_text("import os, time; os.fork(); time.sleep(600)")
    assert run(seconds=1)["torch"].status == "unknown"


def test_the_trials_end_when_doctor_is_killed(site):
    (site / "torch.py").write_text(f"import time; open('{site}/ready', 'w'); time.sleep(600)")
    script = "import sys, time; from hangdog.doctor import TrialResults; "
    script += "TrialResults.run(sys.executable, time.monotonic() + 600)"
    with subprocess.Popen([sys.executable, "-c", script]) as doctor:
        wait_for((site / "ready").exists)
        assert trial_processes(site)
        doctor.send_signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("state", "waited", "status"), [("trying", 12, "fail"), ("trying", 2, "unknown"), ("preparing", 12, "unknown")]
)
def test_only_an_operation_that_had_its_time_is_called_stuck(state, waited, status):
    step = TrialStep("peer-to-peer", state, "a copy from cuda:0 to cuda:1", since=100)
    check = judged(after(step, cut_at=100 + waited))["peer-to-peer"]
    assert (check.status, "cuda:0 to cuda:1" in check.summary) == (status, True)
    assert ("NCCL_P2P_DISABLE=1" in check.fix) == (status == "fail")


def test_gpus_that_are_full_or_that_torch_cannot_see():
    assert (
        judged(after(TrialStep("nccl", "failed", "RuntimeError: CUDA error: out of memory")))["nccl"].status
        == "unknown"
    )
    assert judged(after(TrialStep("nccl", "no-gpu")), has_gpus=True)["nccl"].status == "warn"
    assert "nccl" not in judged(after(TrialStep("nccl", "no-gpu")))


@pytest.mark.parametrize(
    ("libraries", "env", "status"),
    [
        (["/a/libgomp.so.1", "/b/libgomp-a34b.so.1"], {}, "pass"),
        (["/a/libgomp.so.1", "/b/libiomp5.so"], {}, "warn"),
        (["/a/libiomp5.so"], {}, "pass"),
        (["/a/libiomp5.so"], {"KMP_DUPLICATE_LIB_OK": "TRUE"}, "warn"),
    ],
)
def test_openmp_runtimes(libraries, env, status):
    assert judged(after(TrialStep("openmp", "passed", items=libraries)), env)["openmp"].status == status
