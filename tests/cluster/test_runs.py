"""A folder of runs: how jobs get their own, and what `hangdog status` sums over them."""

import json
import os
import sys
import time
import types

import msgspec
import pytest

from hangdog.cluster.identity import NodeIdentity
from hangdog.diagnose import diagnose
from hangdog.model.collectives import Membership, Operation
from hangdog.model.evidence import Evidence, Series, Snapshot
from hangdog.model.grades import Grade
from hangdog.model.processes import Process, Progress
from hangdog.model.report import Action, Finding, Location, ProcessRef, Report
from hangdog.model.status import RankStatus, Status
from hangdog.runfolder.folder import RunFolder
from hangdog.runfolder.runs import survey
from hangdog.runfolder.sharing import folder_within
from hangdog.supervise.output import publisher
from tests.support.jobs import HANGDOG, Job, hangdog

NOON = 1_780_000_000
DEADLOCK = "import threading\nlock = threading.Lock()\nwith lock:\n    lock.acquire()\n"


def incident(at_s, quiet_s, cause="uneven-data", host="n1", line=41, did=(), verdict="hung", **fields):
    finding = Finding(cause, "", processes=[ProcessRef(host, 7, 0)], locations=[Location("/src/train.py", line)])
    actions = [Action(kind, True, "") for kind in did]
    return Report(1, verdict, [finding], quiet_s, time=NOON + at_s, actions=actions, **fields)


def run(folder, *reports, outages=(), ended_s=1000, state="finished"):
    spans = [(NOON + start, end and NOON + end) for start, end in outages]
    status = Status(1, "n1", 1, NOON + ended_s, 30, state, ranks=[RankStatus(0, 7)], outages=spans)
    (folder / "status").mkdir(parents=True)
    (folder / "status/n1.json").write_bytes(msgspec.json.encode(status))
    for number, report in enumerate(reports, 1):
        (folder / f"incidents/{number}").mkdir(parents=True)
        (folder / f"incidents/{number}/report.json").write_bytes(msgspec.json.encode(report))


@pytest.mark.parametrize(
    ("reports", "outages", "expected"),
    [
        ([incident(100, 5, did=["restart"], abort_in_s=595)], [(95, 160)], [(65, 595)]),
        ([incident(100, 5, abort_in_s=595)], [(95, None)], [(905, 0)]),
        ([incident(100, 5, did=["rescue", "kill"], unsaved_s=80)], [], [(5, 80)]),
        ([incident(220, 120, verdict="stalled"), incident(400, 300, did=["kill"])], [(100, 410)], [(310, 0)]),
        ([incident(100, 5), incident(500, 10)], [(95, 200), (490, 520)], [(105, 0), (30, 0)]),
        ([incident(100, 5, did=["restart"]), incident(130, 20, verdict="crashed")], [(95, 200)], [(35, 0), (70, 0)]),
    ],
    ids=["restarted", "left-alone", "rescued", "stall-then-proof", "twice", "crash-in-restart"],
)
def test_time_lost_and_saved(tmp_path, reports, outages, expected):
    run(tmp_path / "a", *reports, outages=outages)
    (found,) = survey(tmp_path).runs
    assert [(each.lost_s, each.saved_s) for each in found.episodes] == expected


def test_an_outage_lasts_from_the_last_progress_until_the_next_attempt_moves(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(publisher, "time", types.SimpleNamespace(time=lambda: now[0]))
    writer = publisher.Publisher(RunFolder(tmp_path), NodeIdentity("n1"), None)
    for now[0], state, quiet_s in ((10, "running", 4), (20, "restarting", 0), (30, "starting", 9), (40, "running", 1)):
        writer.update(state, quiet_s)
    now[0] = 300
    writer.update("running", 200, grade=Grade.STALLED)
    writer.close("stopped", None)
    assert json.loads(next(tmp_path.glob("status/*.json")).read_text())["outages"] == [[6, 39], [100, None]]


def test_what_a_report_says_of_its_jobs_size_and_stakes():
    waiting = (Membership("0", pending=(Operation(9, "all_reduce", age_s=20, timeout_s=600),)),)
    progress = Progress(steps=100, checkpoint_step=70)
    first = Process(1, rank=0, world_size=4, gpus=("a",), twins=(2, 3), memberships=waiting, progress=progress)
    look = Snapshot(NOON, (first, Process(2, rank=1, world_size=4, gpus=("b",))))
    history = (Series("steps", ((0, 0), (10, 0), (110, 50), (210, 100), (230, 100))),)
    report = diagnose(Evidence(1, "run", (look,), history=history))
    assert (report.time, report.rank_count, report.gpu_count) == (NOON, 4, 4)
    assert (report.abort_in_s, report.unsaved_s) == (580, 60)


def test_a_recurring_line_and_a_bad_node_come_first(tmp_path):
    run(tmp_path / "ann/hangdog-runs/1", incident(100, 60, host="n1", gpu_count=60))
    run(tmp_path / "bob/hangdog-runs/2", incident(100, 60, host="n2"), incident(900, 100, "gpu-fault", "n2", 9))
    run(tmp_path / "bob/hangdog-runs/3")
    found = json.loads(hangdog("status", "--json", tmp_path).stdout)

    def sums(key):
        return [(each["name"], each["runs"], each["lost_s"]) for each in found[key]]

    assert len(found["runs"]) == 3
    assert sums("by_cause") == [("uneven-data", 2, 120), ("gpu-fault", 1, 100)]
    assert sums("by_line") == [("/src/train.py:41", 2, 120), ("/src/train.py:9", 1, 100)]
    assert sums("by_node") == [("n2", 1, 160), ("n1", 1, 60)]
    assert "3 runs  3 incidents in 2 of them: 4 min lost (1.0 GPU-hours)" in hangdog("status", tmp_path).stdout


@pytest.mark.parametrize("file", ["status/n1.json", "incidents/1/report.json"])
@pytest.mark.parametrize("content", [b"", b'{"schema": 1', b"\xff\xfe", b'{"x":' + b"[" * 100_000, None], ids=range(5))
def test_a_damaged_run_is_named_and_skipped(tmp_path, file, content):
    for name in ("good", "bad"):
        run(tmp_path / name, incident(100, 5))
    (path := tmp_path / "bad" / file).unlink()
    if content is None:
        os.mkfifo(path)
    else:
        path.write_bytes(content)
    found = survey(tmp_path)
    assert ([each.dir for each in found.runs], found.total.lost_s) == ([str(tmp_path / "good")], 5)
    assert [file in each.reason for each in found.damaged] == [True]


def test_a_jobs_text_stays_text(tmp_path):
    run(tmp_path / os.fsdecode(b"[red]\x1b[2J\xff"), incident(100, 5, host="\x1b[2J"))
    for done in (hangdog("status", tmp_path), hangdog("status", "--json", tmp_path)):
        assert (done.returncode, "[red]" in done.stdout, "\x1b" in done.stdout) == (0, True, False)


def test_which_jobs_get_which_folder(tmp_path, monkeypatch):
    def folder(name, command="torchrun --rdzv-endpoint a:1 train.py", resumes=False):
        return os.path.relpath(folder_within(tmp_path, name, command.split(), resumes), tmp_path)

    assert [folder(name) for name in ("slurm-1", "slurm-2", "slurm-1", "slurm-2")] == [".", "slurm-2"] * 2
    assert folder("slurm-3", "torchrun --rdzv-endpoint b:2 train.py", resumes=True) == "."
    other = folder("slurm-4", "python train.py --lr 1", resumes=True)
    assert other not in (".", "slurm-2")
    assert folder("slurm-4", "python on_another_node.py", resumes=True) == other
    assert folder("slurm-5", "python train.py --lr 1", resumes=True) == other
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "2")
    assert folder("slurm-6", "python train.py --lr 1", resumes=True) not in (".", other)


def test_two_jobs_at_once_with_one_hangdog_dir(tmp_path):
    (script := tmp_path / "train.py").write_text(DEADLOCK)
    command, shared = [HANGDOG, "run", "--on-hang", "kill", "--", sys.executable, script], tmp_path / "all"
    began = time.time()
    with (
        Job(tmp_path, command, {"HANGDOG_DIR": str(shared), "SLURM_JOB_ID": "1"}) as first,
        Job(tmp_path, command, {"HANGDOG_DIR": str(shared), "SLURM_JOB_ID": "2"}) as second,
    ):
        assert (first.wait(), second.wait()) == (124, 124)
    reports = [msgspec.json.decode(path.read_bytes(), type=Report) for path in shared.rglob("1/report.json")]
    assert sorted(report.job for report in reports) == ["slurm-1", "slurm-2"]
    assert all(began < report.time < time.time() for report in reports)
    found = json.loads(hangdog("status", "--json", shared).stdout)
    assert [(each["state"], each["lost_s"] > 0) for each in found["runs"]] == [("killed", True)] * 2
    assert (found["by_line"][0]["name"], found["by_line"][0]["runs"], len(found["nodes"])) == (f"{script}:4", 2, 1)
