"""Limits, interfaces and addresses."""

import os
import resource
import socket

import pytest

from hangdog.collect.kernel import machine
from hangdog.doctor import limits, network
from tests.support.machine import cgroup_v2, write_tree

MIB, GIB = 1 << 20, 1 << 30
TWO_NODES = {"SLURM_JOB_NUM_NODES": "2"}


@pytest.fixture(autouse=True)
def made_up_network(monkeypatch):
    usable = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.7", "ib0": "10.1.0.7"}
    hosts = {"localhost": "127.0.0.1", "node0": "10.0.0.1", "node7": "127.0.1.1"}

    def resolve(host, *_, **__):
        if host not in hosts:
            raise socket.gaierror(socket.EAI_NONAME)
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (hosts[host], 0))]

    monkeypatch.setattr(network, "usable_interfaces", lambda: usable)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "gethostname", lambda: "node7")


@pytest.mark.parametrize(
    ("size", "used", "status", "fix"),
    [
        (64 * MIB, 0, "fail", "--shm-size"),
        (512 * MIB, 0, "warn", "--shm-size"),
        (8 * GIB, 8 * GIB - MIB, "fail", "dead jobs"),
        (GIB, 4096, "pass", ""),
        (0, 0, "pass", ""),
    ],
)
def test_shared_memory(tmp_path, monkeypatch, size, used, status, fix):
    (tmp_path / "dev/shm").mkdir(parents=True)
    monkeypatch.setattr(machine, "shared_memory", lambda _: machine.Space(size, used))
    check = limits.shared_memory(tmp_path)
    assert (check.status, fix in check.fix) == (status, True)


@pytest.mark.parametrize(("length", "status"), [(75, "pass"), (76, "warn")])
def test_a_tmpdir_too_long_for_a_socket(length, status):
    assert limits.tmpdir({"TMPDIR": "/".ljust(length, "x")}).status == status


def test_no_shared_memory_at_all(tmp_path):
    assert limits.shared_memory(tmp_path).status == "fail"


@pytest.mark.parametrize(
    ("soft", "hard", "status", "fix"),
    [(256, 1024, "fail", "hard limit"), (1024, 524288, "warn", "ulimit -n 65536"), (4096, 4096, "pass", "")],
)
def test_descriptors(monkeypatch, soft, hard, status, fix):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft, hard))
    check = limits.descriptors()
    assert (check.status, fix in check.fix) == (status, True)


@pytest.mark.parametrize(
    ("soft", "infiniband", "env", "status"),
    [
        (65536, False, TWO_NODES, "pass"),
        (65536, True, {}, "warn"),
        (65536, True, TWO_NODES, "fail"),
        (65536, True, {"NCCL_IB_DISABLE": "1"}, "pass"),
        (resource.RLIM_INFINITY, True, TWO_NODES, "pass"),
    ],
)
def test_memlock_matters_only_with_infiniband(tmp_path, monkeypatch, soft, infiniband, env, status):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (soft, soft))
    assert (
        limits.memlock(env, write_tree(tmp_path, {"dev/infiniband/uverbs0": ""} if infiniband else {})).status == status
    )


@pytest.mark.parametrize(
    ("quota", "threads", "status"),
    [
        ("400000", None, "warn"),
        ("400000", "4", "pass"),
        ("max", None, "pass"),
        ("max", "128", "warn"),
        ("max", "x", "pass"),
    ],
)
def test_threads_beyond_the_cpu_quota(tmp_path, monkeypatch, quota, threads, status):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    root = cgroup_v2(tmp_path, {"job": {"cpu.max": f"{quota} 100000"}})
    assert limits.cpu({"OMP_NUM_THREADS": threads} if threads else {}, root).status == status


def test_a_tight_memory_limit_and_past_kills(tmp_path):
    step = {"memory.max": GIB, "memory.current": 256 * MIB}
    tight = limits.memory(cgroup_v2(tmp_path, {"job/step": step}))
    assert (tight.status, "cgroup limit of 1.0 GiB" in tight.summary) == ("warn", True)
    killed = limits.memory(
        cgroup_v2(tmp_path, {"job/step": step | {"memory.max": "max", "memory.events": "oom_kill 3"}})
    )
    assert (killed.status, killed.evidence[0][-3:]) == ("warn", " 3.")


@pytest.mark.parametrize(
    ("library", "value", "alone", "on_two_nodes"),
    [
        ("NCCL", "", "pass", "pass"),
        ("NCCL", "eth", "pass", "pass"),
        ("NCCL", "=eth", "fail", "fail"),
        ("NCCL", "=eth0,ib0", "pass", "pass"),
        ("NCCL", "bond0", "fail", "fail"),
        ("NCCL", "bond0,eth0", "warn", "warn"),
        ("NCCL", "^docker0", "pass", "warn"),
        ("NCCL", "^=docker0,lo,absent", "pass", "pass"),
        ("NCCL", "^l,d,e,i", "fail", "fail"),
        ("NCCL", "lo", "pass", "fail"),
        ("GLOO", "eth", "fail", "fail"),
        ("GLOO", "eth0,bond0", "fail", "fail"),
        ("GLOO", "eth0,ib0", "pass", "pass"),
    ],
)
def test_interfaces(library, value, alone, on_two_nodes):
    env = {f"{library}_SOCKET_IFNAME": value}
    checks = [network.interfaces(env), network.interfaces(env | TWO_NODES)]
    assert [check.status for check in checks] == [alone, on_two_nodes]
    assert all(f"export {library}_SOCKET_IFNAME=eth0" in check.fix for check in checks if check.status != "pass")


@pytest.mark.parametrize(
    ("env", "status", "words"),
    [
        ({"MASTER_ADDR": "localhost"}, "pass", "127.0.0.1"),
        ({"MASTER_ADDR": "node0:29500"}, "fail", "does not resolve"),
        ({"MASTER_PORT": "70000"}, "fail", "not a port"),
        ({"MASTER_ADDR": "localhost", "PET_NNODES": "1:4"}, "warn", "only on node 0"),
        ({"MASTER_ADDR": "node0", **TWO_NODES}, "warn", "Gloo listens on loopback"),
        ({"MASTER_ADDR": "node0", "GLOO_SOCKET_IFNAME": "eth0", **TWO_NODES}, "pass", "10.0.0.1"),
    ],
)
def test_address(env, status, words):
    check = network.address(env)
    assert (check.status, words in check.summary) == (status, True)


def test_a_taken_port_matters_only_where_the_master_is_here():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = {"MASTER_PORT": str(server.getsockname()[1])}
        assert network.address(port | {"MASTER_ADDR": "localhost"}).status == "warn"
        assert network.address(port | {"MASTER_ADDR": "node0"}).status == "pass"
    assert network.address(port).status == "pass"
