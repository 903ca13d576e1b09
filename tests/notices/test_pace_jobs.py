"""Slow ranks, slowdowns and the split of the time in real jobs: on the CPU, on two nodes and on stand-in GPUs."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.support import cases, standin_gpu
from tests.support.jobs import BIN, HANGDOG, Job, free_port, hangdog, watched, write_script
from tests.support.standin_gpu import porting

pytestmark = pytest.mark.slow

CASES = {path.stem: cases.load(path) for path in sorted(Path(__file__).parent.glob("cases/pace/*.py"))}
WITH_RANKS = [name for name, case in CASES.items() if case.ranks and "loaded" not in name]
LONGEST_S = 600


def check(case, folder):
    status = json.loads(hangdog("status", "--json", folder / "watch").stdout)
    print(hangdog("status", folder / "watch").stdout, *(each["summary"] for each in status["notices"]), sep="\n")
    told = {each["kind"]: each for each in status["notices"]}
    if kind := case.truth["notice"]:
        assert told[kind]["ranks"] == case.truth.get("blame_ranks", [])
        assert told[kind]["locations"][0]["line"] in case.blame_lines
        assert told.keys() <= {kind, "slow-rank"}
    else:
        assert not told
    del status["time"]["startup"]
    assert case.truth.get("mostly") in (None, max(status["time"], key=status["time"].get))
    return told


@pytest.mark.parametrize("name", CASES)
def test_on_one_node(tmp_path, name):
    with watched(tmp_path, CASES[name].source, ranks=CASES[name].ranks) as job:
        assert job.process.wait(LONGEST_S) == 0
    check(CASES[name], tmp_path)


@pytest.mark.parametrize("name", WITH_RANKS)
def test_on_two_nodes(tmp_path, name):
    case, port = CASES[name], free_port()
    with contextlib.ExitStack() as stack:
        jobs = []
        for index, ranks in enumerate((case.ranks - 1, 1)):
            (folder := tmp_path / f"node{index}").mkdir()
            command = [BIN / "torchrun", "--nnodes=2", f"--node-rank={index}", f"--nproc-per-node={ranks}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={port}", write_script(folder, case.source)]
            jobs.append(stack.enter_context(Job(folder, [HANGDOG, "run", "--dir", "../watch", "--", *command])))
        assert [job.process.wait(LONGEST_S) for job in jobs] == [0, 0]
    second = json.loads(hangdog("status", "--json", tmp_path / "watch").stdout)["nodes"][1]["node"]
    assert all(second in notice["summary"] for notice in check(case, tmp_path).values())


@standin_gpu.needs_cuda_torch
@pytest.mark.parametrize("name", WITH_RANKS)
def test_on_gpus(tmp_path, name):
    case = porting.ported(CASES[name])
    source = case.source.replace("optimizer, clips, labels)\n", "optimizer, clips.cuda(), labels.cuda())\n")
    source = source.replace("manual_seed(index)).cuda()", "manual_seed(index))")  # That is in a loader's worker.
    environment = standin_gpu.environment(tmp_path, gpus=case.ranks)
    with watched(tmp_path, source, ranks=case.ranks, env=environment) as job:
        assert job.process.wait(LONGEST_S) == 0
    assert all("The host is slow" in notice["summary"] for notice in check(case, tmp_path).values())
