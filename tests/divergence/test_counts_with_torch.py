"""Branch counts in a real job, under each Python with torch that `make test-pythons` has installed.

What a counter tells depends on whether Python can specialise the instruction, so stand-ins for tensors do not show it.
"""

import sys
from pathlib import Path

import pytest

from hangdog.model.evidence import decode_evidence
from tests.divergence.ranks import marked
from tests.support.jobs import wait_for, watched

ROOT = Path(__file__).parents[2]
PYTHONS = {each.parts[-3]: str(each.with_name("python")) for each in sorted(ROOT.glob(".venv-py3.*/bin/torchrun"))}

JOB = """import torch
import torch.distributed as dist


def train(model, optimizer, inputs, kind, totals):
    if kind.item() == 100:  # never
        optimizer.zero_grad()
        return
    loss = model(inputs).square().mean() / 2
    if kind.item() != 20:  # skipped once
        totals += loss.detach()
    try:
        torch.ones(1 + (kind.item() == 22)).item()
    except RuntimeError:  # entered
        pass
    if kind.item() == 25:  # split
        optimizer.zero_grad()
        return
    if kind.item() == 101:  # never
        optimizer.zero_grad()
        return
    loss.backward()
    optimizer.step()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer, totals = torch.optim.SGD(model.parameters(), 0.01), torch.zeros(())
for step in range(90):
    train(model, optimizer, torch.randn(4, 8), torch.tensor(step * dist.get_rank()), totals)
dist.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("python", [sys.executable, *PYTHONS.values()], ids=["this", *PYTHONS])
def test_each_ranks_way_at_each_branch_is_counted(python, tmp_path):
    if python == sys.executable and sys.version_info < (3, 11):
        pytest.skip("this Python has no counters")
    with watched(tmp_path, JOB, ranks=2, python=python) as job:
        report = job.wait_for_report("hung")
        incident = wait_for(job.incidents)[-1]
    finding = report["findings"][0]
    assert [finding["diverged_at"]["line"]] == marked(JOB, "split")
    assert (finding["diverged_at"]["certain"], finding["ranks"]) == (True, [1])
    processes = decode_evidence((incident / "evidence.json").read_bytes(), "evidence").snapshots[-1].processes
    ways = {(each.rank, at.line): at for each in processes for own in each.ways.values() for at in own}
    assert [bool(ways[rank, marked(JOB, "entered")[0]].entered) for rank in (0, 1)] == [False, True]
    for mark, way in (("skipped once", "passed"), ("split", "entered")):
        assert [getattr(ways[rank, marked(JOB, mark)[0]], way) for rank in (0, 1)] == [0, 1], mark
    assert {ways[rank, line].entered for rank in (0, 1) for line in marked(JOB, "never")} == {0}


FINISHING = """import os
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
if os.path.exists(["/", "/missing"][dist.get_rank()]):  # split
    dist.barrier()
dist.barrier()
{}
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"])
def test_a_rank_leaves_its_history_when_it_ends(ending, tmp_path):
    with watched(tmp_path, FINISHING.format(ending), ranks=2) as job:
        finding = job.wait_for_report("crashed")["findings"][0]
    assert [finding["diverged_at"]["line"]] == marked(FINISHING, "split")
    assert any("Their collectives" in line for line in finding["evidence"])
