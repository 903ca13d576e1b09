"""The GPU checks, through the real pynvml and the stand-in library."""

import time

import pytest

from hangdog.doctor import gpus, xids
from hangdog.model.gpus import Gpu, GpuReading
from tests.support.machine import bridge_config, plug_pci, write_tree
from tests.support.standin_gpu import nvml as stand_in
from tests.support.standin_gpu.nvml import DRIVER

NOW_S = 200_000


@pytest.fixture
def node(nvml):
    nvml.plug(2)
    return nvml


@pytest.fixture
def look(tmp_path):
    return lambda **env: {check.name: check for check in gpus.check("n", env, time.monotonic() + 60, tmp_path)}


def plug_both(root, config, iommu):
    for slot in ("0000:1a:00.0", "0000:1b:00.0"):
        plug_pci(root, slot, config, iommu)


def test_a_sound_node(node, look, tmp_path):
    plug_both(write_tree(tmp_path, {"dev/kmsg": "6,1,0,-;Linux"}), bridge_config(0), "identity")
    statuses = {name: check.status for name, check in look().items()}
    assert statuses == dict.fromkeys(["gpus", "driver", "iommu", "acs", "xids"], "pass")


def test_what_cannot_be_read_is_unknown_and_never_a_pass(node, look, tmp_path):
    plug_both(tmp_path, bytes(64), "")
    checks = look()
    assert [checks[name].status for name in ("iommu", "acs", "xids")] == ["unknown"] * 3


def test_iommu_and_acs_warn_on_bare_metal_with_peer_to_peer(node, look, tmp_path):
    plug_both(tmp_path, bridge_config(0x1D), "DMA")
    checks = look()
    assert (checks["iommu"].status, checks["acs"].status) == ("warn", "warn")
    assert "iommu=pt" in checks["iommu"].fix
    assert "for b in 0000:00:01.0; do" in checks["acs"].fix
    without_p2p = look(NCCL_P2P_DISABLE="1")
    write_tree(tmp_path, {"proc/cpuinfo": "flags : hypervisor"})
    assert {each[name].status for each in (without_p2p, look()) for name in ("iommu", "acs")} == {"pass"}


@pytest.mark.parametrize(
    ("gpu", "calls", "status", "fix"),
    [
        (1, {"every": stand_in.LOST}, "fail", "Reboot"),
        (1, {"recovery": 1}, "fail", "--gpu-reset -i 1"),
        (1, {"recovery": 5}, "warn", "IMEX"),
        (0, {"ecc": 3}, "warn", "--gpu-reset -i 0"),
        (DRIVER, {"init": stand_in.MISMATCH}, "fail", "upgraded"),
        (DRIVER, {"init": stand_in.NO_PERMISSION}, "warn", "nvidia-smi"),
        (DRIVER, {"init": stand_in.NOT_LOADED}, "pass", ""),
    ],
)
def test_faults(node, look, gpu, calls, status, fix):
    node.set(gpu, **calls)
    check = look()["gpus"]
    assert (check.status, fix in check.fix) == (status, True)


def test_a_silent_gpu_fails_only_beside_one_that_answers():
    silent, answering = Gpu("a", index=0, silent=True), Gpu("b", index=1)
    gaps = ("GPU 0 on n did not answer within 15 s.",)
    assert gpus.devices(GpuReading((silent, answering), gaps=gaps)).status == "fail"
    assert gpus.devices(GpuReading((silent,), gaps=gaps)).status == "warn"


@pytest.mark.parametrize(
    ("name", "count", "version", "env", "fixed_in"),
    [
        ("Tesla V100-SXM2-16GB", 1, "384.111", {"NCCL_P2P_DISABLE": "1"}, "396.26"),
        ("Tesla V100-SXM2-16GB", 8, "396.26", {}, None),
        ("Tesla V100-SXM2-16GB", 8, "", {}, None),
        ("Tesla P100", 8, "384.81", {}, None),
        ("NVIDIA GeForce RTX 4090", 2, "535.183.01", {}, "550.40.07"),
        ("NVIDIA GeForce RTX 4090", 2, "535.183.01", {"NCCL_P2P_DISABLE": "1"}, None),
        ("NVIDIA GeForce RTX 4090", 1, "535.183.01", {}, None),
        ("NVIDIA GeForce RTX 4090", 2, "550.120", {}, None),
        ("Quadro RTX 4000", 2, "470.57", {}, None),
    ],
)
def test_known_bad_drivers(name, count, version, env, fixed_in):
    check = gpus.driver([Gpu(str(index), name=name, driver=version) for index in range(count)], env)
    assert check.status == ("fail" if fixed_in else "pass")
    assert not fixed_in or fixed_in in check.fix


@pytest.mark.parametrize(
    ("bus", "code", "age_s", "status", "words"),
    [
        ("9b", 79, 600, "fail", "Xid 79 on GPU 3, 10 min ago"),
        ("1a", 79, 600, "warn", "the GPU at 0000:1a:00"),
        ("9b", 119, 600, "warn", "--gpu-reset -i 3"),
        ("9b", 119, 90_000, "pass", "No Xid"),
        ("9b", 31, 600, "pass", "page fault"),
        ("9b", 999, 600, "warn", "catalogue"),
    ],
)
def test_recent_xids(tmp_path, monkeypatch, bus, code, age_s, status, words):
    monkeypatch.setattr(time, "monotonic", lambda: NOW_S)
    line = f"4,812,{(NOW_S - age_s) * 10**6},-;NVRM: Xid (PCI:0000:{bus}:00): {code}, pid=1, name=python, text"
    long_ago = f"4,810,3,-;{line.partition(';')[2]}"
    root = write_tree(tmp_path, {"dev/kmsg": f"{long_ago}\n6,811,5,-;eth0: link up\n SUBSYSTEM=net\n{line}"})
    check = xids.recent_xids([Gpu("a", index=3, bus_id="00000000:9B:00.0")], root)
    assert (check.status, words in repr(check)) == (status, True)
