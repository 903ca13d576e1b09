"""Jobs under NCCL, as they were recorded on the stand-in GPUs. `make test-standin FLAGS=--record` renews them."""

from pathlib import Path

import msgspec
import pytest

from hangdog.diagnose import diagnose
from hangdog.model.gpus import load_of
from tests.support import cases
from tests.support.standin_gpu import porting

HERE = Path(__file__).parent
ON_AN_H100 = [cases.load(path) for path in sorted(HERE.glob("cases/nccl-*.py"))]
SHAPES = [cases.load(path) for path in sorted(HERE.glob("shapes/*.py"))]
BY_NAME = {case.name: case for case in (*cases.all_cases(), *SHAPES, *ON_AN_H100)}
# Those named "simulated" are from an earlier model of NCCL, in which each thread had a stream of its own.
NAMES = sorted(
    path.name.partition(".")[0]
    for prefix in (porting.PREFIX, "simulated-")
    for path in cases.RECORDED.glob(f"{prefix}*")
)


def faults(name, evidence):
    return BY_NAME[name.partition("-")[2]].faults(msgspec.to_builtins(diagnose(evidence)))


@pytest.mark.parametrize("name", NAMES)
def test_as_recorded(name):
    assert faults(name, cases.recorded(name)) == []


@pytest.mark.parametrize("name", [name for name in NAMES if "healthy" in name])
def test_a_healthy_job_is_no_more_hung_after_a_longer_pause(name):
    evidence = cases.recorded(name)
    mains = (process.main for snapshot in evidence.snapshots for process in snapshot.processes if process.main)
    for main in (each for each in mains if each.native_call and each.native_call.seconds):
        main.native_call = msgspec.structs.replace(main.native_call, seconds=60.0)
    assert faults(name, evidence) == []


@pytest.mark.parametrize(("name", "step"), [("rank-runs-to-its-end", 10), ("all-ranks-run-to-their-end", 12)])
def test_the_step_is_the_last_that_the_gpus_finished(name, step):
    evidence = cases.recorded(porting.PREFIX + name)
    assert max(each.progress.steps for each in evidence.snapshots[-1].processes if each.progress) >= 20
    report = diagnose(evidence)
    assert report.step == step
    assert not any("out of step for" in line for line in report.findings[0].evidence)


def signatures(evidence):
    """What the diagnosis reads of each living rank."""
    snapshot, found = evidence.snapshots[-1], {}
    loads = {gpu.uuid: load_of(gpu) for gpu in snapshot.gpus}
    for process in (each for each in snapshot.processes if each.memberships):
        main, pending = process.main, [each for own in process.memberships for each in own.pending]
        found[process.rank] = (
            main.state,
            main.native_call.name,
            next(frame.line for frame in main.stack if frame.file == "/job/train.py"),
            [(each.name, each.seq, each.on_gpu) for each in pending],
            # The H100 was shared, so it spun for both ranks.
            [loads[uuid] for uuid in process.gpus if any(each.on_gpu for each in pending)],
        )
    return found


def conclusion(evidence):
    report = diagnose(evidence)
    return report.verdict, report.likely_hung, report.findings[0].cause, report.findings[0].ranks


@pytest.mark.parametrize("case", ON_AN_H100, ids=lambda case: case.name)
def test_the_standin_looks_as_nccl_did_on_an_h100(case):
    real, simulated = cases.recorded(case.name), cases.recorded(porting.PREFIX + case.name)
    expected = signatures(simulated)
    if case.name == "nccl-uneven-data":  # NCCL answered rank 0's small all-gather with gradients, and the rank exited
        del expected[0]
    concluded = conclusion(simulated)
    if case.name == "nccl-rank-waits-on-dead-thread":  # on the H100, rank 0 had only just begun to wait for its GPU
        concluded = ("stalled", True, *concluded[2:])
    assert (signatures(real), conclusion(real)) == (expected, concluded)


def test_a_spin_that_is_caught_napping_still_waits_for_its_gpu():
    name = porting.PREFIX + "stopped-in-a-launch"
    evidence = cases.recorded(name)
    for process in evidence.snapshots[-1].processes:
        if process.rank is not None:
            process.main.state = "S"
    assert faults(name, evidence) == []
