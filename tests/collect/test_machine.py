import os
import random
import shutil

import pytest

from hangdog.collect.kernel import cgroup, machine
from tests.support.machine import bridge_config, cgroup_v2, plug_pci, write_tree

PID = os.getpid()
BUS_ID, SLOT = "00000000:9B:00.0", "0000:9b:00.0"


def test_v2_takes_the_limit_and_use_of_the_tightest_ancestor(tmp_path):
    stat = "anon 300\nfile 600\nshmem 200\nactive_file 100\ninactive_file 300\nslab_reclaimable 50"
    job = {"memory.max": 1000, "memory.current": 950, "memory.stat": stat, "cpu.max": "150000 100000"}
    step = {"memory.max": "max", "memory.current": 10, "memory.events": "oom 3\noom_kill 2", "cpu.max": "max 100000"}
    root = cgroup_v2(tmp_path, {"job": job, "job/step": step})
    assert cgroup.memory(PID, root) == (1000, 500, 2)
    assert cgroup.cpu_quota(PID, root) == 1.5


@pytest.mark.parametrize(
    ("outer", "inner", "expected"), [(100, 100, (100, 70)), (200, 100, (100, 30)), ("max", "max", (None, 30))]
)
def test_v2_between_two_limits(tmp_path, outer, inner, expected):
    levels = {
        "job": {"memory.max": outer, "memory.current": 70},
        "job/step": {"memory.max": inner, "memory.current": 30},
    }
    assert cgroup.memory(PID, cgroup_v2(tmp_path, levels))[:2] == expected


@pytest.mark.parametrize(
    ("own", "inherited", "limit"), [(4096, 4096, 4096), (2**63 - 4096, 8192, 8192), (2**63 - 4096, 2**63 - 4096, None)]
)
def test_v1_in_a_container_that_mounts_only_its_own_group(tmp_path, own, inherited, limit):
    files = {
        "proc/7/cgroup": "5:cpu,cpuacct:/docker/ab\n4:memory:/docker/ab\n0::/",
        "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "2 0 0:2 /docker/ab /sys/fs/cgroup/memory ro master:1 - cgroup cgroup rw,memory\n"
        "3 0 0:3 /docker/ab /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": own,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 3000,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file 1000\nhierarchical_memory_limit {inherited}",
        "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 200000 if limit else -1,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    root = write_tree(tmp_path, files)
    assert cgroup.memory(7, root) == (limit, 2000, 1)
    assert cgroup.cpu_quota(7, root) == (2 if limit else None)


def test_what_is_missing_is_none(tmp_path):
    assert [cgroup.memory(PID, tmp_path), cgroup.cpu_quota(PID, tmp_path), machine.shared_memory(tmp_path)] == [
        None
    ] * 3
    assert [machine.iommu_mode(BUS_ID, tmp_path), machine.acs_bridges("", tmp_path)] == [None] * 2


def test_this_machine_can_be_read():
    assert machine.shared_memory().size == shutil.disk_usage("/dev/shm").total
    found = cgroup.memory(PID)
    assert found is None or found.used > 1 << 20


@pytest.mark.parametrize(
    ("kind", "cmdline", "mode"),
    [
        (None, "intel_iommu=on", "off"),
        ("DMA", "", "translating"),
        ("DMA-FQ", "", "translating"),
        ("identity", "", "passthrough"),
        ("", "ro iommu=pt", "passthrough"),
        ("", "ro", None),
    ],
)
def test_iommu_mode(tmp_path, kind, cmdline, mode):
    root = plug_pci(write_tree(tmp_path, {"proc/cmdline": cmdline}), SLOT, b"", kind)
    assert machine.iommu_mode(BUS_ID, root) == mode


@pytest.mark.parametrize(
    ("config", "bridges"),
    [
        (bridge_config(0x1D), ["0000:00:01.0"]),
        (bridge_config(0), []),
        (bytes(256), []),
        (bridge_config(0x1D)[:64], None),
    ],
    ids=["on", "off", "plain PCI", "not root"],
)
def test_acs(tmp_path, config, bridges):
    assert machine.acs_bridges(BUS_ID, plug_pci(tmp_path, SLOT, config)) == bridges


def test_any_configuration_space_is_walked_to_an_end(tmp_path):
    chance = random.Random(5)
    for index in range(50):
        root = plug_pci(tmp_path / str(index), SLOT, chance.randbytes(4096) if index else b"\xff" * 4096)
        assert machine.acs_bridges(BUS_ID, root) in ([], ["0000:00:01.0"])


@pytest.mark.parametrize(
    ("flags", "vendor", "product", "virtual"),
    [
        ("fpu hypervisor", "", "", True),
        ("fpu vmx", "Supermicro", "SYS-4029GP", False),
        ("fp asimd", "Amazon EC2", "g5g.xlarge", True),
        ("fp asimd", "Amazon EC2", "g5g.metal", False),
    ],
)
def test_is_virtual(tmp_path, flags, vendor, product, virtual):
    files = {
        "proc/cpuinfo": f"flags : {flags}",
        "sys/class/dmi/id/sys_vendor": vendor,
        "sys/class/dmi/id/product_name": product,
    }
    assert machine.is_virtual(write_tree(tmp_path, files)) is virtual
