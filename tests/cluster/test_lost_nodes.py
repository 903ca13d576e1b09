"""Real supervisors on hosts of their own, of which one is lost, and another takes its place."""

import json
import signal

import pytest

from tests.cluster import losses
from tests.cluster.losses import cluster_of, light_rank, ranks_running
from tests.remedy import nights
from tests.support.jobs import hangdog, wait_for
from tests.support.nodes import blamed

RESTART = "--on-hang restart --grace 2s"


def await_attempt(cluster, attempt, size=2):
    wait_for(lambda: len(ranks_running(cluster, attempt)) == size, f"attempt {attempt}", losses.PATIENCE_S)
    return ranks_running(cluster, attempt)


def finish(cluster, *hosts):
    (cluster.folder / "work/finish").touch()
    return [cluster.jobs[host].wait() for host in hosts]


def test_a_spare_takes_the_place_of_a_first_node_that_is_pre_empted(tmp_path):
    with cluster_of(tmp_path, 3) as cluster:
        for host in range(3):
            light_rank(cluster, host, host, 2, RESTART)
        assert await_attempt(cluster, 0) == {"0": "node0", "1": "node1"}
        wait_for(lambda: json.loads(hangdog("status", "--json", tmp_path / "work/watch").stdout)["spares"])
        cluster.jobs[0].process.terminate()
        assert await_attempt(cluster, 1) == {"0": "node2", "1": "node1"}
        assert finish(cluster, 1, 2) == [0, 0]


@pytest.mark.slow
def test_a_spare_that_is_not_needed_runs_nothing_and_ends_with_the_job(tmp_path):
    with cluster_of(tmp_path, 3) as cluster:
        for host in range(3):
            light_rank(cluster, host, host, 2, RESTART)
        await_attempt(cluster, 0)
        cluster.jobs[2].wait_for_output("stands by")
        assert finish(cluster, 0, 1, 2) == [0, 0, 0]
        assert not list(tmp_path.glob("work/ran-*node2"))


@pytest.mark.slow
def test_the_others_wait_for_a_new_pod_and_say_so(tmp_path):
    with cluster_of(tmp_path, 2) as cluster:
        for host in range(2):
            light_rank(cluster, host, host, 2, RESTART)
        await_attempt(cluster, 0)
        cluster.lose(1, "killed")
        cluster.jobs[0].wait_for_output("waiting up to 10 min for a node to take the place of node1#1")
        light_rank(cluster, 1, 1, 2, RESTART, "new pod")
        await_attempt(cluster, 1)
        assert finish(cluster, 0, 1) == [0, 0]


@pytest.mark.slow
def test_a_new_pod_ends_the_wait_for_a_frozen_one_which_then_runs_nothing(tmp_path):
    with cluster_of(tmp_path, 3) as cluster:
        for host in range(2):
            light_rank(cluster, host, host, 2, RESTART)
        await_attempt(cluster, 0)
        cluster.lose(1, "frozen")
        light_rank(cluster, 2, 1, 2, RESTART)
        assert await_attempt(cluster, 1) == {"0": "node0", "1": "node2"}
        cluster.signal(1, signal.SIGCONT)
        cluster.jobs[1].wait_for_output("node1#1 stands by")
        assert not any("light.py" in each.cmdline()[1] for each in cluster.jobs[1].survivors())
        assert finish(cluster, 0, 1, 2) == [0, 0, 0]
        assert len(cluster.reports()) == 1


@pytest.mark.slow
def test_a_job_that_was_killed_whole_starts_again_in_the_same_folder(tmp_path):
    with cluster_of(tmp_path, 2) as cluster:
        for launch in ("first", "second"):
            for host in range(2):
                light_rank(cluster, host, host, 2, RESTART, f"{launch}-{host}")
            await_attempt(cluster, 0)
            for host in range(2) if launch == "first" else ():
                cluster.signal(host, signal.SIGSTOP)
            for host in range(2) if launch == "first" else ():
                cluster.lose(host, "killed")
            for path in tmp_path.glob("work/ran-*"):
                path.unlink()
        assert (finish(cluster, 0, 1), cluster.reports()) == ([0, 0], [])


@pytest.mark.slow
def test_a_spare_that_fails_doctors_checks_takes_no_place(tmp_path):
    with cluster_of(tmp_path, 3) as cluster:
        for host in range(2):
            light_rank(cluster, host, host, 2, f"{RESTART} --replace-within 1s")
        variables = {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
        spare = cluster.start(2, RESTART, ["true"], GLOO_SOCKET_IFNAME="absent0", **variables)
        await_attempt(cluster, 0)
        spare.wait_for_output("takes no place in the job: GLOO_SOCKET_IFNAME=absent0")
        cluster.jobs[1].process.terminate()
        assert (cluster.jobs[0].wait(), spare.wait()) == (1, 124)
        assert "no node has taken the place of" in cluster.jobs[0].stderr + spare.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "how", "host", "cause"),
    [("ddp", "killed", 0, "rank-exited"), ("fsdp2", "killed", 1, "rank-exited"), ("trainer", "frozen", 0, "unknown")],
)
def test_a_training_goes_on_with_a_spare_to_the_same_weights(tmp_path, stack, how, host, cause):
    outcome = losses.lose_a_node(tmp_path / "struck", stack, how, host)
    assert blamed(outcome.reports[-1])[1:] == (cause, [host], [f"node{host}"])
    assert outcome.again <= (1 if stack in nights.REPLICATED else losses.LOST_AT - 1)
    assert outcome.weights == losses.clean_weights(tmp_path / "clean", stack)


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["fsdp2", "trainer"])
def test_an_elastic_job_goes_on_without_its_first_node(tmp_path, stack):
    flags, variables = f"{RESTART} --resume --snapshot-every 2", {**losses.variables_of(tmp_path), "SHARES": "3"}
    with cluster_of(tmp_path, 3) as cluster:
        for host in range(3):
            cluster.start(host, flags, losses.elastic(stack, "2:3"), **variables)
        cluster.strike_after(losses.LOST_AT, 0, "killed")
        assert [cluster.jobs[host].process.wait(losses.PATIENCE_S) for host in (1, 2)] == [0, 0]
        (report,) = cluster.reports()
    assert (report["findings"][0]["rule"], report["faulty_nodes"]) == ("lost-node", ["node0"])
    assert not report["findings"][0]["diverged_at"]
    assert not list(tmp_path.glob("work/watch/state/*/manifest.json")), "the training has not run to its end"
    (resume,) = json.loads(hangdog("status", "--json", tmp_path / "work/watch").stdout)["resumes"]
    assert resume["step"] > 0 and "the job has 2 ranks and had 3" in " ".join(resume["differences"])


@pytest.mark.slow
def test_an_elastic_job_that_torchrun_grows_goes_on_from_its_state(tmp_path):
    variables = {
        **losses.variables_of(tmp_path),
        "SHARES": "3",
        "STEP_S": "3",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    command = losses.elastic("ddp", "2:3", "--rdzv-conf=last_call_timeout=1")
    with cluster_of(tmp_path, 3) as cluster:
        for host in range(3):
            if host == 2:
                wait_for(lambda: nights.values(cluster.log(0), "step"), "the first step", losses.PATIENCE_S)
                (tmp_path / "work/struck-0").touch()  # Ranks that start from now on take their steps at once.
            cluster.start(host, f"{RESTART} --resume", command, **variables)
        assert [cluster.jobs[host].process.wait(losses.PATIENCE_S) for host in range(3)] == [0, 0, 0]
    (resume,) = json.loads(hangdog("status", "--json", tmp_path / "work/watch").stdout)["resumes"]
    assert resume["step"] > 0 and "the job has 3 ranks and had 2" in " ".join(resume["differences"])
    assert not list(tmp_path.glob("work/watch/state/*/manifest.json"))
