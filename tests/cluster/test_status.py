import json
import os
import subprocess
import time

import msgspec
import pytest

from hangdog.cli import main
from hangdog.model.status import RankStatus, Status
from tests.support.jobs import HANGDOG, hangdog, wait_for, watched

SLEEPER = "import os, time\nprint('up', flush=True)\nwhile not os.path.exists('stop'):\n    time.sleep(0.1)\n"


def write(folder, node, age_s=0, clock_s=0, **fields):
    """As a supervisor on another machine would have, `age_s` ago."""
    fields = {"state": "running", "nodes": 2, "ranks": [RankStatus(int(node[-1]), 9, 40)]} | fields
    status = Status(1, node, 1, time.time() + clock_s, 30, **fields)
    (folder / "status").mkdir(parents=True, exist_ok=True)
    (path := folder / "status" / f"{node}@{status.launch}.json").write_bytes(msgspec.json.encode(status))
    os.utime(path, (time.time() - age_s,) * 2)


def reporting(folder):
    return {node["node"]: node["reporting"] for node in json.loads(hangdog("status", "--json", folder).stdout)["nodes"]}


def test_a_dead_supervisor_is_told_by_the_age_of_its_file_and_not_by_its_clock(tmp_path):
    write(tmp_path, "n0", clock_s=-3600)
    write(tmp_path, "n1", age_s=600, clock_s=3600)
    assert reporting(tmp_path) == {"n0": True, "n1": False}
    assert "not reporting: n1" in hangdog("status", tmp_path).stdout


def test_an_earlier_step_and_a_replaced_pod_are_not_shown(tmp_path):
    write(tmp_path, "n5", age_s=60, launch="step0", state="finished", exit_status=0)
    for node, age_s in (("n0", 0), ("n1", 0), ("old1", 900)):
        write(tmp_path, node, age_s, launch="step1")
    assert reporting(tmp_path) == {"n0": True, "n1": True}


def test_nodes_that_never_reported_are_counted(tmp_path):
    write(tmp_path, "n0", nodes=4)
    assert "3 of 4 nodes have not reported" in hangdog("status", tmp_path).stdout


def test_without_a_folder_it_takes_the_newest(tmp_path):
    for name, age_s in (("b", 500), ("a", 0), ("c", 900)):
        write(folder := tmp_path / "hangdog-runs" / name, "n0", age_s)
        for path in (folder / "status", folder):
            os.utime(path, (time.time() - age_s,) * 2)
    assert json.loads(hangdog("status", "--json", cwd=tmp_path).stdout)["dir"] == "hangdog-runs/a"


@pytest.mark.parametrize(
    ("args", "message"),
    [((), "there is no run in"), (("absent",), "No such file"), ((".",), "is not a run folder")],
)
def test_a_bad_folder_gets_one_line(tmp_path, args, message):
    done = hangdog("status", *args, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, done.stderr.count("\n")) == (2, True, 1)


@pytest.mark.parametrize(
    "content", [b"", b'{"schema": 1, "no', b"\xff\xfe", b"[]", b'{"x":' + b"[" * 200_000], ids=range(5)
)
def test_a_damaged_file_is_named_and_the_rest_is_shown(tmp_path, capsys, content):
    write(tmp_path, "n0")
    (tmp_path / "incidents/1").mkdir(parents=True)
    for name in ("status/n1@.json", "incidents/1/report.json"):
        (tmp_path / name).write_bytes(content)
    assert main(["status", "--json", str(tmp_path)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [node["node"] for node in found["nodes"]] == ["n0"]
    assert [each["reason"].split()[0].rpartition("/")[2] for each in found["damaged"]] == ["n1@.json", "report.json"]
    assert (main(["status", str(tmp_path)]), capsys.readouterr().out.count("skipped: ")) == (0, 2)

    (tmp_path / "status/n0@.json").unlink()
    assert (main(["status", str(tmp_path)]), "n1@.json is damaged" in capsys.readouterr().err) == (2, True)


def test_text_that_does_not_fit_the_locale_is_escaped(tmp_path):
    write(tmp_path, "n0", warnings=["caf\xe9"])
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"caf\\xe9" in subprocess.run([HANGDOG, "status", tmp_path], env=env, capture_output=True).stdout


def test_a_real_job_gives_its_stacks_and_is_watched_to_its_end(tmp_path):
    with watched(tmp_path, SLEEPER) as job:
        job.wait_for_output("up")
        wait_for(lambda: list(tmp_path.glob("watch/status/*.json")))
        assert "train.py" in hangdog("status", "--stacks", tmp_path / "watch").stdout
        command = [HANGDOG, "status", "--watch", "--json", tmp_path / "watch"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            first = json.loads(watch.stdout.readline())
            (tmp_path / "stop").touch()
            last = json.loads(watch.stdout.readlines()[-1])
        assert (first["alive"], last["alive"], last["nodes"][0]["state"]) == (True, False, "finished")
        assert (job.wait(), job.stderr, (tmp_path / "watch" / "cluster").exists()) == (0, "", False)
    assert "no supervisor is running" in hangdog("status", "--stacks", tmp_path / "watch").stderr
