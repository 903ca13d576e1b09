"""How notices and samples pass between the supervisors of one job."""

import json
import os
from types import SimpleNamespace

import pytest

from hangdog.cli import main
from hangdog.cluster.identity import NodeIdentity
from hangdog.model.notices import Notice
from hangdog.model.report import Location
from hangdog.model.samples import NodeSamples, RankSample
from hangdog.runfolder.folder import RunFolder
from hangdog.supervise.output import notice_board
from hangdog.supervise.output.publisher import Publisher
from tests.support.jobs import wait_for


class Node:
    def __init__(self, folder, index, size=2):
        self.index, self.told = index, []
        identity = NodeIdentity(f"n{index}", size, index, launch="same-name")
        (folder / "status").mkdir(exist_ok=True)
        self.publisher = Publisher(RunFolder(folder), identity, None)
        self.board = notice_board.NoticeBoard(folder, identity, SimpleNamespace(tell=self.told.append), self.publisher)
        wait_for(lambda: size == 1 or self.board._exchange)

    def finish(self, *notices, attempt=0):
        sample = RankSample(f"n{self.index}", 1, self.index)
        self.board.post(notices, NodeSamples(attempt, (sample,), is_last=True))
        self.board.close()
        self.publisher.close("finished", 0)
        return [notice.summary for notice in self.told]


def age(folder):
    for path in folder.glob("cluster/*/*/*"):
        os.utime(path, (1, 1))


@pytest.fixture(autouse=True)
def rules(monkeypatch):
    def broken(ranks, reader):
        raise ValueError

    def roll_call(ranks, reader):
        if len(ranks) > 1:
            yield Notice("roll-call", " ".join(each.node for each in ranks))

    monkeypatch.setattr(notice_board, "JOB_RULES", (broken, roll_call))
    monkeypatch.setattr(notice_board, "LAST_SAMPLES_S", 0)


def test_the_node_with_rank_0_judges_the_ranks_of_all_nodes(tmp_path):
    first, second = Node(tmp_path, 0), Node(tmp_path, 1)
    assert (second.finish(), first.finish()) == ([], ["n0 n1"])


def test_samples_of_another_attempt_or_an_earlier_launch_are_left_out(tmp_path):
    first, second = Node(tmp_path, 0), Node(tmp_path, 1)
    assert (second.finish(), first.finish(attempt=1)) == ([], [])
    age(tmp_path)
    assert Node(tmp_path, 0).finish() == []


def test_what_several_nodes_find_is_told_and_listed_once_in_each_launch(tmp_path, capsys):
    first, second = Node(tmp_path, 0), Node(tmp_path, 1)
    assert second.finish(Notice("running-out", "in 5 min"), Notice("running-out", "in 4 min")) == ["in 5 min"]
    assert first.finish(Notice("running-out", "in 6 min"), attempt=1) == []
    main(["status", str(tmp_path), "--json"])
    status = json.loads(capsys.readouterr().out)
    assert [(each["summary"], each["node"]) for each in status["notices"]] == [("in 5 min", "n1")]
    assert [node["warnings"] for node in status["nodes"]] == [["in 6 min"], ["in 5 min"]]
    age(tmp_path)
    assert Node(tmp_path, 0).finish(Notice("running-out", "again")) == ["again"]


def test_a_location_gets_its_line_of_source(tmp_path):
    (script := tmp_path / "train.py").write_text("import torch\nloss.backward()\n")
    node = Node(tmp_path, 0, size=1)
    node.finish(Notice("kind", "summary", locations=[Location(str(script), 2)]))
    assert node.told[0].locations[0].code == "loss.backward()"
