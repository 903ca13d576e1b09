"""Who gets which place in a job, and how the command is fitted to it."""

import pytest

from hangdog.cluster import places, relaunch
from hangdog.cluster.identity import identify
from hangdog.cluster.messages import Answer, End
from hangdog.model.report import Finding, Report
from hangdog.runfolder.folder import RunFolder
from hangdog.supervise.recover.restarts import Restarts
from tests.cluster.test_identity import STEP


def holder(place, **more):
    return Answer(**{"ready": True, "place": place, "index": place, **more})


def spare(index=9, **more):
    return Answer(**{"ready": True, "stands_by": True, "index": index, **more})


def end(*faulty, **faults):
    return End("crashed", "", restart=True, faulty=list(faulty), faults=dict.fromkeys(faulty, 1) | faults)


CASES = {
    "a spare is not used": ({"a": holder(0), "b": holder(1), "s": spare()}, end(), 2, {"a": 0, "b": 1}),
    "it takes a lost place": ({"b": holder(1), "s": spare()}, end("a"), 2, {"s": 0, "b": 1}),
    "a new pod gets its own": ({"b": holder(1), "s": spare(), "t": spare(0)}, end(), 2, {"t": 0, "b": 1}),
    "a faulty node is replaced": ({"a": holder(0), "b": holder(1), "s": spare()}, end("b"), 2, {"a": 0, "s": 1}),
    "but not by a worse one": ({"a": holder(0), "b": holder(1), "s": spare()}, end("b", s=2), 2, {"a": 0, "b": 1}),
    "nor by one that is unfit": ({"a": holder(0), "s": spare(ready=False)}, end("b"), 2, {"a": 0}),
    "the worse end of a link goes": (
        {"a": holder(0), "b": holder(1), "s": spare()},
        end("a", "b", b=2),
        2,
        {"a": 0, "s": 1},
    ),
    "an elastic job does without": ({"a": holder(0), "b": holder(1)}, end("b"), 1, {"a": 0}),
}


@pytest.mark.parametrize(("answers", "decision", "least", "roster"), CASES.values(), ids=CASES)
def test_places_are_given_out(answers, decision, least, roster):
    assert places.assign(answers, decision, 2, least) == roster


def test_the_rendezvous_moves_only_when_its_host_is_gone():
    answers = {"a": holder(0, is_head=True), "b": holder(1, address="b"), "s": spare(address="10.0.0.9")}
    assert places.head_of({"a": 0, "s": 1}, answers, end("b"), is_static=True) == ""
    assert places.head_of({"s": 0, "b": 1}, answers, end("a"), is_static=True) == "10.0.0.9"
    assert places.head_of({"s": 0, "a": 1}, answers, end("b"), is_static=True) == "10.0.0.9"
    assert places.head_of({"s": 0, "a": 1}, answers, end("b"), is_static=False) == ""


@pytest.mark.parametrize(
    ("command", "fitted"),
    [
        ("torchrun|--node-rank|2|--master-addr|n0|t.py", "torchrun|--node-rank|0|--master-addr|new|t.py"),
        ("torchrun|--node_rank=2|--rdzv-endpoint=n0.a:99|t.py", "torchrun|--node_rank=0|--rdzv-endpoint=new:99|t.py"),
        (
            'sh|-c|torchrun --node-rank $SLURM_NODEID --rdzv-endpoint "$head:9"',
            'sh|-c|torchrun --node-rank $SLURM_NODEID --rdzv-endpoint "new:9"',
        ),
        (
            "accelerate|launch|--machine_rank|2|--main_process_ip|[::1]",
            "accelerate|launch|--machine_rank|0|--main_process_ip|new",
        ),
        ("python|t.py|--rank|2|--addr|n0", "python|t.py|--rank|2|--addr|n0"),
    ],
)
def test_the_command_is_fitted_to_the_place(command, fitted):
    environment = {"SLURM_NODEID": "2", "RANK": "7", "MASTER_ADDR": "n0", "PET_RDZV_ENDPOINT": "n0:99"}
    words, variables = relaunch.fitted(command.split("|"), environment, 2, 0, "new")
    assert words == fitted.split("|")
    assert variables == {"SLURM_NODEID": "0", "MASTER_ADDR": "new", "PET_RDZV_ENDPOINT": "new:99"} | {
        "HANGDOG_NODE_RANK": "0",
        "HANGDOG_MASTER_ADDR": "new",
    }
    assert relaunch.fitted(command.split("|"), environment, 2, 2, "") == (command.split("|"), {})


@pytest.mark.parametrize(
    ("command", "nodes", "restarts", "found"),
    [
        ("torchrun --nnodes 3 t.py", None, True, (3, 3, True, True)),
        ("torchrun --nnodes 3 t.py", None, False, (4, 4, False, False)),
        ("bash launch.sh", 3, True, (3, 3, True, True)),
        ("torchrun --nnodes 4 t.py", None, True, (4, 4, False, False)),
        ("torchrun --nnodes 1 sweep.py", None, True, (4, 4, False, False)),
        ("torchrun --nnodes 2:8 t.py", None, True, (4, 2, True, False)),
    ],
)
def test_the_last_task_of_four_stands_by_if_the_job_needs_three(tmp_path, command, nodes, restarts, found):
    identity = identify(STEP, command.split(), "host", nodes, restarts)
    identity = places.take_place(tmp_path, identity) if identity.places else identity
    assert (identity.size, identity.fewest, identity.may_change, identity.stands_by) == found


def test_a_pod_whose_place_is_taken_stands_by_under_another_name_and_another_job_does_not(tmp_path):
    def start(address):
        command = ["torchrun", "--nnodes=2", "--node-rank=1", f"--master-addr={address}"]
        return places.take_place(tmp_path, identify({}, command, "pod", restarts=True))

    first, second, other = map(start, ("a", "a", "b"))
    assert [each.stands_by for each in (first, second, other)] == [False, True, False]
    assert first.node != second.node


def test_a_suspect_is_faulty_only_in_a_second_attempt(tmp_path):
    folder = RunFolder(tmp_path)
    noted = [(["a"], "0"), (["a"], "0"), (["b"], "1"), (["a", "c"], "2")]
    assert [folder.note_suspects(*each) for each in noted] == [[], [], [], ["a"]]


def test_the_other_end_of_a_dead_link_goes_if_the_nodes_then_cannot_meet():
    def faulty_after(cause):
        restarts = Restarts(3)
        restarts.with_counts(end("a", "b"))
        return restarts.faulty_of(Report(1, "stalled", [Finding(cause, "")]), ["s#2", "b#1"])

    assert (faulty_after("rendezvous-incomplete"), faulty_after("lock-cycle")) == (["b"], [])
