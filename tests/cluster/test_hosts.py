"""Supervisors on hosts of their own, started as by ssh or by Kubernetes, with faults between them."""

import contextlib
import json
import signal
import sys
import textwrap

import pytest

from tests.support.jobs import BIN, HANGDOG, Job, hangdog, wait_for
from tests.support.network import Network
from tests.support.nodes import PROMPT_ON_RANK_1, TRAIN, actions, blamed

# No torch: it counts steps, and deadlocks in its first attempt once a file named after its rank appears.
COUNTER = """
import os, threading, time, hangdog
attempt, lock = os.environ["HANGDOG_ATTEMPT"], threading.Lock()
print("attempt", attempt, flush=True)
while attempt == "0":
    if os.path.exists("../stop"):
        with lock:
            lock.acquire() if os.environ["RANK"] == "1" else time.sleep(600)
    hangdog.progress()
    time.sleep(0.1)
"""


class Hosts:
    def __init__(self, folder, network, stack):
        self.folder, self.network, self._stack = folder, network, stack
        (folder / "watch").mkdir()
        (folder / "counter.py").write_text(COUNTER)

    def start(self, host, flags, command, shared=True, **env):
        (own := self.folder / f"node{host}").mkdir(exist_ok=True)
        if shared and not (own / "watch").exists():
            (own / "watch").symlink_to(self.folder / "watch")
        env = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eth0"} | env
        line = self.network.on(host, HANGDOG, "run", "--dir", "watch", *flags.split(), "--", *command)
        return self._stack.enter_context(Job(own, line, env))

    def rank(self, host, flags, *program, size=2, **options):
        return self.start(host, flags, [sys.executable, *program], RANK=str(host), WORLD_SIZE=str(size), **options)

    def training(self, flags):
        jobs = [self.rank(host, flags, TRAIN, "endless") for host in (0, 1)]
        for job in jobs:
            job.wait_for_output("is training")
        return jobs

    def counting(self, flags, size=2, **options):
        jobs = [self.rank(host, flags, "../counter.py", size=size, **options) for host in range(size)]
        for job in jobs:
            job.wait_for_output("attempt 0")
        return jobs

    def deadlock(self):
        (self.folder / "stop").touch()

    def status(self):
        return {
            node["node"]: node
            for node in json.loads(hangdog("status", "--json", self.folder / "watch").stdout)["nodes"]
        }


@pytest.fixture
def hosts(tmp_path):
    with Network(3) as network, contextlib.ExitStack() as stack:
        yield Hosts(tmp_path, network, stack)


def report_of(job, cause):
    return wait_for(
        lambda: next((each for each in job.reports() if each["findings"][0]["cause"] == cause), None), cause
    )


def signal_all(job, number):
    for process in job.survivors():
        process.send_signal(number)


def test_a_cut_link_is_named_and_is_no_proof(hosts):
    first, _ = hosts.training("--stall-after 4s")
    hosts.network.cut(1)
    report = report_of(first, "network-unreachable")
    assert blamed(report) == ("stalled", "network-unreachable", [0, 1], ["node0", "node1"])
    assert "the link between node0 and node1 is dead" in report["findings"][0]["summary"]
    assert (hosts.folder / "watch" / "exclude").read_text() == "node0,node1\n"
    assert "hung" not in {each["verdict"] for each in first.reports()}


@pytest.mark.slow
def test_a_frozen_node_is_named_and_obeys_the_kill_when_it_wakes(hosts):
    first, second = hosts.training("--on-hang restart --give-up-after 30s --grace 2s --replace-within 1s")
    signal_all(second, signal.SIGSTOP)
    assert first.wait() == 124
    report = first.reports()[-1]
    assert blamed(report) == ("stalled", "unknown", [1], ["node1"])
    assert report["faulty_nodes"] == ["node1"]
    assert "no node is restarted: no node has taken the place of node1#1" in first.stderr
    signal_all(second, signal.SIGCONT)
    assert second.wait() == 124
    assert second.reports()[-1] == report
    assert "attempt 1" not in first.stdout + second.stdout


@pytest.mark.slow
def test_when_the_first_supervisor_is_killed_another_writes_the_verdict_and_nobody_restarts(hosts):
    first, second, third = hosts.counting("--on-hang restart --grace 2s --replace-within 1s", size=3)
    wait_for(lambda: len(list(hosts.folder.glob("watch/cluster/*/members/*"))) == 3)
    first.process.kill()
    first.wait()
    assert [node["reporting"] for node in hosts.status().values()] == [False, True, True]
    hosts.deadlock()
    assert (second.wait(), third.wait()) == (124, 124)
    (report,) = second.reports()
    assert blamed(report) == ("hung", "lock-cycle", [1], ["node1"])
    assert "No answer from node0#0" in report["unseen"][0]
    assert "no node has taken the place of node0#0" in second.stderr + third.stderr
    assert "attempt 1" not in second.stdout + third.stdout


@pytest.mark.slow
def test_a_writer_that_freezes_while_it_leads_is_replaced_and_writes_nothing_when_it_wakes(hosts):
    first, second = hosts.counting("--on-hang kill --grace 2s --stall-after 5s")  # rank 0 only sleeps
    wait_for(lambda: len(list(hosts.folder.glob("watch/cluster/*/members/*"))) == 2)
    second.process.send_signal(signal.SIGSTOP)  # so that the first is still waiting for its answer
    hosts.deadlock()
    (log,) = hosts.folder.glob("watch/cluster/*/log")
    wait_for(lambda: any("Look" in entry.read_text() for entry in log.glob("[0-9]*")))
    first.process.send_signal(signal.SIGSTOP)
    second.process.send_signal(signal.SIGCONT)
    assert second.wait() == 124
    first.process.send_signal(signal.SIGCONT)
    assert first.wait() == 124
    assert [blamed(report) for report in first.reports()] == [("hung", "lock-cycle", [1], ["node1"])]


def test_without_a_shared_folder_a_node_says_that_its_view_is_partial_and_does_not_act(hosts):
    first, second = hosts.counting("--on-hang restart --stall-after 5s", shared=False)
    hosts.deadlock()
    report = wait_for(lambda: next((each for each in second.reports() if each["actions"]), None))
    assert report["likely_hung"] and report["unseen"][0].startswith("The view is partial, 1 of 2 nodes")
    assert actions(report) == [("restart", False)]
    assert (first.process.poll(), second.process.poll()) == (None, None)
    assert not any(each["likely_hung"] or each["actions"] for each in first.reports())


@pytest.mark.slow
def test_a_second_launch_in_the_same_folder_starts_from_nothing(hosts):
    for launch in (1, 2):
        jobs = hosts.counting("--on-hang restart --grace 2s")
        wait_for(lambda: len(list(hosts.folder.glob("watch/cluster/*/members/*"))) == 2)
        hosts.deadlock()
        assert [job.wait() for job in jobs] == [0, 0]
        assert [job.stdout for job in jobs] == ["attempt 0\nattempt 1\n"] * 2
        assert [blamed(report)[:2] for report in jobs[0].reports()] == [("hung", "lock-cycle")] * launch
        (hosts.folder / "stop").unlink()


@pytest.mark.slow
def test_every_stack_comes_from_every_node_of_a_moving_job(hosts):
    jobs = hosts.counting("")
    wait_for(lambda: len(hosts.status()) == 2)
    printed = hangdog("status", "--stacks", "--json", hosts.folder / "watch")
    document = json.loads(printed.stdout)
    assert (
        sum(stack["threads"] for stack in document["stacks"] if stack["frames"][-1]["file"].endswith("counter.py")) == 2
    )
    assert (document["silent"], jobs[0].reports()) == ([], [])


@pytest.mark.slow
def test_an_abort_on_one_node_is_explained_by_the_hang_on_the_other(hosts):
    (hosts.folder / "prompt.py").write_text(textwrap.dedent(PROMPT_ON_RANK_1))
    first, second = (hosts.rank(host, "--rescue --on-hang kill", "../prompt.py") for host in (0, 1))
    assert (first.wait(), second.wait()) == (1, 124)
    assert [(blamed(report), actions(report)) for report in first.reports()] == [
        ((verdict, "awaiting-input", [1], ["node1"]), [("rescue", True)]) for verdict in ("stalled", "crashed")
    ]


def torchrun(host, address):
    return [
        BIN / "torchrun",
        "--nnodes=2",
        "--nproc-per-node=1",
        f"--node-rank={host}",
        f"--master-addr={address}",
        TRAIN,
        "none",
    ]


@pytest.mark.slow
def test_a_late_node_is_told_from_a_wrong_address(hosts):
    first = hosts.start(0, "--stall-after 3s", torchrun(0, "node0"))
    late = report_of(first, "rendezvous-incomplete")["findings"][0]
    assert (late["ranks"], "late" in late["summary"]) == ([1], True)

    hosts.start(1, "--stall-after 3s", torchrun(1, "localhost"))
    wrong = wait_for(
        lambda: [f for r in first.reports() for f in r["findings"][:1] if "address is wrong" in f["summary"]]
    )[0]
    assert (wrong["ranks"], [each["host"] for each in wrong["processes"]]) == ([1], ["node1"])
    assert "The address given on node1 is localhost:29500." in wrong["evidence"]


@pytest.mark.slow
def test_a_rank_with_the_wrong_address_is_blamed_without_a_launcher(hosts):
    hosts.rank(1, "--stall-after 20s", TRAIN, "none", MASTER_ADDR="node2")
    first = hosts.rank(0, "--stall-after 20s", TRAIN, "none")
    report = report_of(first, "rendezvous-incomplete")
    assert blamed(report) == ("stalled", "rendezvous-incomplete", [1], ["node1"])
    assert "address is wrong" in report["findings"][0]["summary"]


def test_as_pid_1_it_ends_the_job_and_leaves_a_termination_message(hosts):
    own = hosts.folder / "pod"
    own.mkdir()
    (message := own / "message").touch()
    container = (
        "mkdir dev; mount -t tmpfs none dev; mkdir dev/shm; touch dev/null dev/termination-log; "
        "mount --bind /dev/null dev/null; mount --bind message dev/termination-log; mount --rbind dev /dev; "
        f"exec {HANGDOG} run --dir watch --on-hang kill -- {sys.executable} ../counter.py"
    )
    hosts.deadlock()
    command = hosts.network.on(0, "unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", container)
    with Job(own, command, {"RANK": "1"}) as pod:
        assert pod.wait() == 124
    assert json.loads(next(own.glob("watch/status/*")).read_text())["pid"] == 1
    assert message.read_text().startswith("hangdog: hung [lock-cycle]: ")
