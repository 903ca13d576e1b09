"""Diverged ranks, latent hangs and non-finite weights in real jobs: on the CPU, on two nodes and on stand-in GPUs."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.support import cases, standin_gpu
from tests.support.jobs import BIN, HANGDOG, Job, free_port, hangdog, watched, write_script
from tests.support.standin_gpu import porting

pytestmark = pytest.mark.slow

CASES = {path.stem: cases.load(path) for path in sorted(Path(__file__).parent.glob("cases/training/*.py"))}
LONGEST_S = 900
# What `porting` leaves on the CPU, or moves from it.
ON_GPUS = {
    "enumerate(loader, 1)": "enumerate(([each.cuda() for each in batch] for batch in loader), 1)",
    ".argsort()": ".cpu().argsort().cuda()",  # The stand-in cannot sort.
    'autocast("cpu"': 'autocast("cuda"',
    'GradScaler("cpu"': 'GradScaler("cuda"',
}


def check(case, folder, printed, names_ranks=True):
    notices = json.loads(hangdog("status", "--json", folder / "watch").stdout)["notices"]
    print(*(f"{each['kind']}: {each['summary']}" for each in notices), sep="\n")
    assert printed.count("hangdog: notice [") == len(notices)
    told = {each["kind"]: each for each in notices}
    if not (kind := case.truth["notice"]):
        assert not told
        return
    assert not case.blame_lines or told[kind]["locations"][0]["line"] in case.blame_lines
    assert not names_ranks or case.truth.get("blame_ranks") in (None, told[kind]["ranks"])
    assert told.keys() <= {kind, "latent-hang"}  # A guard that makes ranks diverge could also have hung them.


@pytest.mark.parametrize("name", CASES)
def test_on_one_node(tmp_path, name):
    with watched(tmp_path, CASES[name].source, ranks=CASES[name].ranks) as job:
        assert job.process.wait(LONGEST_S) == 0
    check(CASES[name], tmp_path, job.stderr)


@pytest.mark.parametrize("name", CASES)
def test_on_two_nodes(tmp_path, name):
    case, port = CASES[name], free_port()
    script = write_script(tmp_path, case.source)
    with contextlib.ExitStack() as stack:
        jobs = []
        for index, ranks in enumerate((1, case.ranks - 1)):
            (folder := tmp_path / f"node{index}").mkdir()
            command = [BIN / "torchrun", "--nnodes=2", f"--node-rank={index}", f"--nproc-per-node={ranks}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={port}", tmp_path / script]
            jobs.append(stack.enter_context(Job(folder, [HANGDOG, "run", "--dir", "../watch", "--", *command])))
        assert [job.process.wait(LONGEST_S) for job in jobs] == [0, 0]
    check(case, tmp_path, "".join(job.stderr for job in jobs))


@standin_gpu.needs_cuda_torch
@pytest.mark.parametrize("name", CASES)
def test_on_gpus(tmp_path, name):
    case = porting.ported(CASES[name])
    source = case.source
    for old, new in ON_GPUS.items():
        source = source.replace(old, new)
    with watched(tmp_path, source, ranks=case.ranks, env=standin_gpu.environment(tmp_path, gpus=case.ranks)) as job:
        assert job.process.wait(LONGEST_S) == 0
    check(case, tmp_path, job.stderr, names_ranks=case.truth["notice"] != "non-finite")  # A GPU's loss is not read.
