"""Whole runs that go on through many faults, and that restart once on purpose for `--drill`."""

import contextlib
import json
import re
import subprocess
import sys

import pytest

from hangdog.model.report import Action
from hangdog.model.status import Resume
from hangdog.supervise.recover.drill import Drill
from tests.remedy.lab import PROGRAMS
from tests.support import stacks
from tests.support.jobs import HANGDOG, Job, free_port, hangdog, watched

TRAIN = [sys.executable, PROGRAMS / "configured.py"]
SAVED = Action("rescue", True, "Saved step 5.")


def starts(job):
    return [int(step) for step in re.findall(r"begins at (\d+)", job.stdout)]


def status(folder):
    return json.loads(hangdog("status", "--json", folder).stdout)


def test_a_drill_restarts_once_and_tells_the_outcome(tmp_path):
    with Job(tmp_path, [HANGDOG, "run", "--dir", "d", "--max-restarts", "0", "--drill", "5", "--", *TRAIN]) as job:
        assert (job.wait(), starts(job)) == (0, [0, 5])
    assert job.stderr.count("the drill has passed") == 1
    assert [(each["step"], each["exact"]) for each in status(tmp_path / "d")["resumes"]] == [(5, True)]
    assert "the drill has passed" in hangdog("status", tmp_path / "d").stdout
    assert not (tmp_path / "d" / "state").exists()


@pytest.mark.slow
def test_a_drill_restarts_every_node(tmp_path):
    command, port = [HANGDOG, "run", "--dir", tmp_path / "d", "--drill", "5", "--", *TRAIN], str(free_port())
    with contextlib.ExitStack() as stack:
        jobs = []
        for rank in "01":
            (tmp_path / rank).mkdir()
            place = {"RANK": rank, "WORLD_SIZE": "2", "MASTER_PORT": port}
            jobs.append(stack.enter_context(Job(tmp_path / rank, command, place)))
        assert [(job.wait(), starts(job)) for job in jobs] == [(0, [0, 5])] * 2
    found = status(tmp_path / "d")
    assert [(each["step"], each["exact"]) for each in found["resumes"]] == [(5, True)]
    assert all("has passed" in node["drill"] for node in found["nodes"])


@pytest.mark.slow
def test_a_drill_shows_that_a_script_loads_no_state_and_spares_its_checkpoint(tmp_path):
    source = (PROGRAMS / "configured.py").read_text()
    source = re.sub(r"hangdog\.resume\(.*", "0", source).replace("step += 1", "step += 1; " + CHECKPOINT)
    (tmp_path / "train.py").write_text(source)
    with Job(tmp_path, [HANGDOG, "run", "--dir", "d", "--drill", "5", "--", sys.executable, "train.py"]) as job:
        assert job.wait() == 124
    assert all(text in job.stderr for text in ("will be refused", "again from step 0", "the drill has failed"))
    assert (tmp_path / "saved-at").read_text() == "5"


CHECKPOINT = "torch.save(model.state_dict(), 'own.pt'); Path('saved-at').write_text(str(step))"


@pytest.mark.parametrize(
    ("save", "later", "outcome"),
    [
        (SAVED, [([Resume(5)], 6), ([Resume(5)], 7), ([Resume(5)], 8)], "has passed"),
        (SAVED, [([Resume(5, differences=["other draws"])], 7)], "but not exactly: other draws"),
        (SAVED, [([Resume(5)], 6)], "has ended without training on"),
        (SAVED, [([], 12, True)], "has not loaded the state"),
        (Action("rescue", False, "Nothing was saved: the disk is full."), [([], 12, True)], "the disk is full"),
        (None, [([], 3, True)], "there was no drill"),
    ],
)
def test_every_drill_has_one_outcome(save, later, outcome):
    told = []
    drill = Drill(5, lambda: 0.0, lambda text, _: told.append(text))
    if save:
        assert drill.note_save(save) is save.done
    for seen in later:
        drill.follow(*seen)
    drill.close()
    assert [outcome in text for text in told] == [True]


@pytest.mark.slow
def test_more_faults_than_max_restarts_are_survived_while_the_job_gets_further(tmp_path):
    command = [HANGDOG, "run", "--dir", "d", "--resume", "--on-hang", "restart", "--", *TRAIN]
    with Job(tmp_path, command, {"FAIL_AT": "2 5 7 10"}) as job:
        assert (job.wait(), starts(job)) == (0, [0, 2, 5, 7, 10])
    weights = (tmp_path / "weights.json").read_text()
    subprocess.run(TRAIN, cwd=tmp_path, check=True)
    assert weights == (tmp_path / "weights.json").read_text()


LINGERS = """
    import os, threading, time
    import torch, hangdog

    def finish():
        for _ in range(30):
            time.sleep(0.1)
            with open("own.pt", "ab") as file:
                file.write(b"x")
        time.sleep(1000)

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(hangdog.resume(model=model, optimizer=optimizer), 4):
        if step == 2 and os.environ["HANGDOG_ATTEMPT"] == "0":
            threading.Thread(target=finish).start()
            raise RuntimeError("bad batch")
        model(torch.ones(2)).backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_a_failed_trainer_that_does_not_exit_is_killed_but_not_while_it_writes(tmp_path):
    with watched(tmp_path, LINGERS, "--resume", "--on-hang", "restart") as job:
        assert job.wait() == 0
    assert [(each["verdict"], each["findings"][0]["cause"]) for each in job.reports()] == [
        ("crashed", "rank-exception")
    ]
    assert (tmp_path / "own.pt").read_bytes() == b"x" * 30


ZERO = """
    import os, deepspeed, torch, hangdog

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    loader = torch.utils.data.DataLoader(torch.ones(6, 4))
    step = hangdog.resume(model=engine, loader=loader)
    for batch in loader:
        if step == 2 and os.environ["HANGDOG_ATTEMPT"] == "0":
            raise RuntimeError("bad batch")
        engine.backward(engine(batch).sum())
        engine.step()
        step += 1
"""


@pytest.mark.slow
def test_zeros_steps_count_once_and_its_finish_leaves_no_state(tmp_path):
    stacks.require("deepspeed")
    alone = {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCH_COMPILE_DISABLE": "1"}
    with watched(tmp_path, ZERO, "--resume", "--on-hang", "restart", env=alone) as job:
        assert job.wait() == 0
    assert [report["step"] for report in job.reports()] == [2]
    assert [rank["steps"] for rank in status(tmp_path / "watch")["nodes"][0]["ranks"]] == [6]
    assert not (tmp_path / "watch" / "state").exists()
