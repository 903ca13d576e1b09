"""Jobs on the simulated NCCL backend: as they were recorded, and for real where torch is new enough.

`make bench-nccl` records them again.
"""

import sys
from pathlib import Path

import msgspec
import pytest

from hangdog.diagnose import diagnose
from hangdog.model.gpus import load_of
from tests.support import cases, simulated_nccl
from tests.support.jobs import watched
from tests.support.nodes import PROMPT_ON_RANK_1

HERE = Path(__file__).parent
SHAPES = [simulated_nccl.adapted(cases.load(path)) for path in sorted(HERE.glob("shapes/*.py"))]
ON_AN_H100 = [cases.load(path) for path in sorted(HERE.glob("cases/nccl-*.py"))]
OTHERS = [simulated_nccl.adapted(case) for case in cases.all_cases() if simulated_nccl.has_ranks(case)]
RECORDED = [*SHAPES, *(case for case in OTHERS if (cases.RECORDED / f"{case.name}.json.gz").exists())]
IN_EVERY_RUN = ("barrier-on-one-rank", "short-rank-destroys-its-group", "healthy-pipeline-with-a-slow-stage")
PATIENT_STALL_S = 40  # so that on a busy machine the stall's report does not come before the proof

needs_newest = pytest.mark.skipif(not simulated_nccl.is_available(), reason="run `make test-newest`")


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case.name)
def test_as_recorded(case):
    assert case.faults(msgspec.to_builtins(diagnose(cases.recorded(case.name)))) == []


@pytest.mark.parametrize("case", [case for case in RECORDED if case.healthy], ids=lambda case: case.name)
def test_a_healthy_job_is_no_more_hung_after_a_longer_pause(case):
    evidence = cases.recorded(case.name)
    mains = (process.main for snapshot in evidence.snapshots for process in snapshot.processes if process.main)
    for main in (each for each in mains if each.native_call and each.native_call.seconds):
        main.native_call = msgspec.structs.replace(main.native_call, seconds=60.0)
    assert case.faults(msgspec.to_builtins(diagnose(evidence))) == []


@pytest.mark.parametrize("case", SHAPES, ids=lambda case: case.name)
def test_torchs_own_hook_has_recorded_the_backend(case):
    snapshot = cases.recorded(case.name).snapshots[-1]
    assert {group.backend for group in snapshot.groups.values()} == {"nccl2"}
    assert any(each.on_gpu for process in snapshot.processes for own in process.memberships for each in own.finished)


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
def test_the_backend_looks_as_nccl_did_on_an_h100(case):
    real, simulated = cases.recorded(case.name), cases.recorded(simulated_nccl.adapted(case).name)
    expected = signatures(simulated)
    if case.name == "nccl-uneven-data":  # NCCL answered rank 0's small all-gather with gradients, and the rank exited
        del expected[0]
    concluded = conclusion(simulated)
    if case.name == "nccl-rank-waits-on-dead-thread":  # on the H100, rank 0 had only just begun to wait for its GPU
        concluded = ("stalled", True, *concluded[2:])
    assert (signatures(real), conclusion(real)) == (expected, concluded)


@needs_newest
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.name.endswith(IN_EVERY_RUN) else pytest.mark.slow)
        for case in SHAPES
    ],
)
def test_for_real(case, tmp_path):
    outcome = simulated_nccl.run(case, tmp_path, stall_after_s=4 if case.healthy else PATIENT_STALL_S)
    assert outcome.faults == []


@needs_newest
@pytest.mark.slow
def test_the_stall_is_told_before_the_watchdog_aborts_and_the_abort_is_explained_by_it(tmp_path):
    settings = simulated_nccl.environment(tmp_path, sys.executable, backend="gloo")
    with watched(tmp_path, PROMPT_ON_RANK_1, ranks=2, env=settings) as job:
        assert job.wait() == 1
        reports = job.reports()
    assert "Operation timed out" in job.stderr
    told = [(each["verdict"], each["findings"][0]["cause"], each["findings"][0]["ranks"]) for each in reports]
    assert told == [("stalled", "awaiting-input", [1]), ("crashed", "awaiting-input", [1])]
