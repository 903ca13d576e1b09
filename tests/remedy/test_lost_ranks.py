"""Two ranks of the lab stand for two nodes. One is lost, and the other saves for both."""

import json
import os
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hangdog.remedy.state.save import snapshot_plan
from hangdog.remedy.state.store import agreement, records
from hangdog.supervise.recover.backups import Backups
from hangdog.supervise.recover.paused_trainers import PausedTrainers
from hangdog.supervise.recover.save_round import SaveRound
from tests.remedy.test_resume import finish, start, states
from tests.support.jobs import wait_for

ONE_SEED = {"variables": {"ONE_SEED": "1"}}


class Nodes:
    def __init__(self, lab, pids):
        self._lab, self._root, self._pids = lab, lab.folder / "state", pids
        self._backups = [Backups(lab.probes) for _ in pids]

    def ranks(self, node):
        self._lab.probes.refresh()
        return PausedTrainers(self._lab.probes).ranks()._replace(pids={node: self._pids[node]})

    def back_up(self, nodes=(0, 1)):
        for node in nodes:
            self._backups[node].tick(self.ranks(node), self._root)
            self._backups[node].await_copy(60)

    def save_without(self, lost):
        alive, export = 1 - lost, self._lab.folder / "rescued.pt"
        saving = SaveRound("node", self._lab.probes, self._backups[alive], self.ranks(alive), self._root, export)
        return saving.run(is_moving=True, lost=[lost]).action


def paused_at(lab, step, **options):
    """The ranks go on from there once the file `go` exists."""
    pids = start(lab, world=2, wait_at=step, **options)
    for rank in (0, 1):
        lab.await_file(f"waits-{rank}")
    return pids, Nodes(lab, pids)


def lose(lab, lost, place, **options):
    """The journals are copied at step 3, and the rank is lost in step 7."""
    pids, nodes = paused_at(lab, 3, stuck=[6, place], culprit=lost, **options)
    nodes.back_up()
    (lab.folder / "go").touch()
    lab.await_file(f"stuck-{lost}")
    os.kill(pids[lost], signal.SIGKILL)
    lab.await_file(f"stuck-{1 - lost}")
    action = nodes.save_without(lost)
    lab.close()
    return action


def differences(lab):
    return " ".join(text for each in lab.all_notes(lab.pids[-1])["resumes"] for text in each["differences"])


@pytest.mark.parametrize(("lost", "place", "loader"), [(1, "forward", "shuffled"), (0, "accumulation", "distributed")])
def test_a_replica_saves_for_a_lost_rank_whose_draws_were_the_same(lab, bare, lost, place, loader):
    options = {"wrap": "ddp", "loader": loader, **ONE_SEED}
    assert "Saved step 6" in lose(lab, lost, place, **options).text
    first, ends = finish(lab, world=2, **options)
    # Rank 0 reports its buffers too, and they are a replica's if it was lost.
    assert (first, ends[1]) == (6, finish(bare, world=2, **options)[1][1])
    assert f"rank {lost} were lost" in differences(lab) and "random numbers" not in differences(lab)


def test_a_lost_rank_that_drew_its_own_numbers_does_not_get_its_replicas(lab):
    assert lose(lab, 1, "forward", wrap="ddp").done
    first, (one, other) = finish(lab, world=2, wrap="ddp")
    assert first == 6 and one[2] != other[2] and one[3] != other[3]
    assert "rank 1 goes on with other random numbers" in differences(lab)


def test_a_lost_shard_is_never_filled_in(lab):
    assert (
        "no other rank is known to hold its shard for rank 1 (its node is lost)"
        in lose(lab, 1, "forward", wrap="fsdp").text
    )
    assert not states(lab)


@pytest.mark.parametrize("nodes_that_copy", [(0, 1), (0,)], ids=["whole", "half"])
def test_only_a_snapshot_that_every_node_has_copied_counts(lab, bare, nodes_that_copy):
    pids, nodes = paused_at(lab, 4, wrap="fsdp", snapshot_every=2, copies=True)
    wait_for(
        lambda: (
            nodes.back_up(nodes_that_copy)
            or len(list(lab.folder.glob("state/*-copy/rank-?.json"))) == len(nodes_that_copy)
        )
    )
    os.kill(pids[1], signal.SIGKILL)
    action = nodes.save_without(1)
    lab.close()
    assert action.done is (len(nodes_that_copy) == 2)
    assert finish(lab, world=2, wrap="fsdp") == (2 if action.done else 0, finish(bare, world=2, wrap="fsdp")[1])


def test_a_node_that_comes_back_after_the_next_attempt_has_begun_adds_no_state(lab):
    _, nodes = paused_at(lab, 3, wrap="ddp")
    nodes.back_up()
    (old,) = records.read_all(lab.folder / "state")
    records.TrainingRecord("f" * 12, old.number, {}, replaces=[old.token]).write(lab.folder / "state")
    assert "the job has gone on without this node" in nodes.save_without(1).text
    assert not states(lab)


def test_each_attempt_replaces_the_one_before_it(lab):
    for _ in range(3):
        start(lab, stuck=[7, "forward"])
        lab.await_file("stuck-0")
        lab.close()
    tokens = [each.token for each in records.read_all(lab.folder / "state")]
    assert [records.is_replaced(lab.folder / "state", token) for token in tokens] == [True, True, False]


def report(rank, update, kind, has_begun, group):
    marks = {f"{name}-{at}": [at, at - 1] for at in range(update - 2, update + 1) for name in ("begin", "end")}
    if not has_begun:
        del marks[f"begin-{update}"]
    found = {"rank": rank, "training": 1, "marks": marks, "marks_file": f"{rank}.marks", "parts": [group]}
    found |= {"compared": {}, "has_loader": True, "is_lost": kind == "lost", "refused": kind}
    own = {"files": {group: [f"{group}@{update}"]}, "update": update, "step": update}
    return found | (own | {"doubts": [], "nan": [], "tail": {}} if kind == "saved" else {})


RANKS = st.tuples(st.integers(5, 7), st.sampled_from(["saved", "saved", "killed", "lost"]), st.booleans())


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(RANKS, min_size=2, max_size=6), st.integers(1, 3))
def test_no_state_is_mixed_from_two_steps(ranks, shards):
    reports = {rank: report(rank, *each, f"ranks-{rank % shards}") for rank, each in enumerate(ranks)}
    try:
        manifest = agreement.manifest_of(reports, len(ranks))
    except agreement.NoAgreement:
        assert len({(update, kind) for update, kind, _ in ranks}) > 1 or ranks[0][1] != "saved"
        return
    for rank, own in enumerate(json.loads(json.dumps(manifest))["ranks"]):
        assert own["shards"] == [f"ranks-{rank % shards}@{manifest['step']}"]
        assert own["start"] == f"begin-{manifest['first_step']}"
        assert own["start"] in reports[int(own["replica" if own["is_lost"] else "marks"][0])]["marks"]


@pytest.mark.parametrize(
    ("asked", "step_s", "pause_s", "copy_s", "plan"),
    [
        (None, 1, 0.01, 1, (16, 32)),
        (None, 1, 6, 10, (512, 512)),
        (None, 100, 0.01, 1, (1, 1)),
        (5, 1, 1, 100, (5, 640)),
    ],
)
def test_the_interval_follows_the_cost(asked, step_s, pause_s, copy_s, plan):
    assert snapshot_plan.choose(asked, step_s, snapshot_plan.Costs(pause_s, copy_s)) == plan
