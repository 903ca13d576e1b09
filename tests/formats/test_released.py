"""Each folder here is a run folder as one format version stored it. Never edit one: add a folder.

Incident 1 is plain, and incident 2 is packed, as those of large jobs are. The states of `--resume` are opened by
tests/remedy/test_resume.py and test_storing.py.
"""

import json
from pathlib import Path

import msgspec
import pytest
import torch

from hangdog.collect.logs import read_evidence
from hangdog.model.packing import pack
from hangdog.model.report import Report
from tests.support.jobs import hangdog

RUNS = sorted(status.parent for status in Path(__file__).parent.glob("[0-9]*/status"))
INCIDENTS = [incident for run in RUNS for incident in sorted(run.glob("incidents/*"))]


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def lost(stored, rewritten):
    return set(leaves(json.loads(stored))) - set(leaves(json.loads(rewritten)))


@pytest.mark.parametrize("incident", INCIDENTS, ids=lambda path: "/".join(path.parts[-3:]))
def test_an_incident_opens_whole_and_gives_the_same_answer(incident):
    evidence, report = incident / "evidence.json", (incident / "report.json").read_bytes()
    encode = pack if incident.name == "2" else msgspec.json.encode
    assert not lost(evidence.read_bytes(), encode(read_evidence(evidence)))
    assert not lost(report, msgspec.json.encode(msgspec.json.decode(report, type=Report)))
    then, now = json.loads(report), json.loads(hangdog("explain", "--json", incident).stdout)
    assert now["verdict"] == then["verdict"]
    assert all(now["findings"][0][key] == then["findings"][0][key] for key in ("cause", "ranks"))


@pytest.mark.parametrize("run", RUNS, ids=lambda path: path.name)
def test_status_and_rescued_state_open(run):
    status = json.loads(hangdog("status", "--json", run).stdout)
    assert ([node["state"] for node in status["nodes"]], len(status["incidents"])) == (["killed"], 2)
    state, model = torch.load(run / "rescued.pt", weights_only=True), torch.nn.Linear(2, 1)
    model.load_state_dict(state["model"])
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(state["optimizer"])
    assert state["step"] == optimizer.state[model.weight]["step"] == state["scheduler"]["last_epoch"] == 3
