import json
import sys
from pathlib import Path

import pytest

from tests.support.jobs import BIN, HANGDOG, free_port, hangdog, wait_for
from tests.support.nodes import TRAIN, actions, blamed, line_of
from tests.support.slurm import real_slurm

WATCH = (HANGDOG, "run", "--dir", "watch")
DEADLOCK = "import threading\nlock = threading.Lock()\nwith lock:\n    lock.acquire()\n"
WAITS = (
    "import os, threading\nthreading.Event().wait(20)\nos.mkdir(f'quiet-{os.getpid()}')\nthreading.Event().wait(600)"
)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with real_slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def torchrun(fault):
    meet = f"--nnodes 2 --node-rank $SLURM_NODEID --master-addr node0 --master-port {free_port()}"
    return "sh", "-c", f"exec {BIN}/torchrun {meet} {TRAIN} {fault}"


def test_a_mismatch_across_nodes_is_one_incident_and_one_restart_from_one_state(slurm, tmp_path):
    flags = ("--on-hang", "restart", "--rescue")
    with slurm.job(tmp_path, "srun", "-N2", *WATCH, *flags, "--", *torchrun("mismatch")) as job:
        assert job.wait() == 0
        (report,) = job.reports()
        assert blamed(report) == ("hung", "collective-mismatch", [1], ["beta"])
        assert line_of("mismatch") in [each["line"] for each in report["findings"][0]["locations"][:2]]
        assert actions(report) == [("rescue", True), ("restart", True)]
        assert job.stderr.count("hangdog: hung") == 1
        for rank in (0, 1):
            assert f"rank {rank} attempt 1 from step 6" in job.stdout
            assert job.stdout.count(f"rank {rank} finished") == 1
        nodes = json.loads(hangdog("status", "--json", tmp_path / "watch").stdout)["nodes"]
        assert [(n["node"], n["state"], n["attempt"]) for n in nodes] == [
            ("alpha", "finished", 1),
            ("beta", "finished", 1),
        ]


@pytest.mark.slow
def test_a_loader_hang_on_one_node_restarts_both(slurm, tmp_path):
    with slurm.job(
        tmp_path, "srun", "-N2", *WATCH, "--on-hang", "restart", "--", sys.executable, TRAIN, "loader"
    ) as job:
        assert job.wait() == 0
        (report,) = job.reports()
        assert blamed(report) == ("hung", "lock-cycle", [1], ["beta"])
        assert report["findings"][0]["locations"][0]["line"] == line_of("loader")
        assert all(f"rank {rank} attempt 1" in job.stdout for rank in (0, 1))


@pytest.mark.slow
def test_a_loader_is_healed_on_the_node_that_does_not_lead(slurm, tmp_path):
    with slurm.job(tmp_path, "srun", "-N2", *WATCH, "--heal", "--", sys.executable, TRAIN, "loader") as job:
        assert job.wait() == 0
        assert [actions(report) for report in job.reports()] == [[("heal", True)]]
        assert "attempt 1" not in job.stdout


@pytest.mark.slow
def test_a_crash_with_a_supervisor_for_each_rank_of_one_node(slurm, tmp_path):
    command = (
        "srun",
        "-n2",
        "-w",
        "beta",
        "-N1",
        *WATCH,
        "--on-hang",
        "restart",
        "--",
        sys.executable,
        TRAIN,
        "exception",
    )
    with slurm.job(tmp_path, *command) as job:
        assert job.wait() == 0
        (report,) = job.reports()
        assert blamed(report) == ("crashed", "rank-exception", [1], ["beta"])
        assert report["findings"][0]["processes"][0]["node"] == "beta#1"
        assert all(f"rank {rank} attempt 1" in job.stdout for rank in (0, 1))


def test_the_next_step_does_not_obey_the_end_of_the_last(slurm, tmp_path):
    (tmp_path / "stuck.py").write_text(DEADLOCK)
    run = f"srun {HANGDOG} run --on-hang kill --"
    script = f"{run} {sys.executable} stuck.py; echo first $?; {run} sleep 2; echo second $?"
    with slurm.job(tmp_path, "salloc", "-N2", "sh", "-c", script) as job:
        job.wait()
        assert job.stdout.split() == ["first", "124", "second", "0"]
        (folder,) = tmp_path.glob("hangdog-runs/slurm-*")
        assert len(list(folder.glob("incidents/*"))) == 1
        assert "finished" in hangdog("status", cwd=tmp_path).stdout


@pytest.mark.slow
def test_a_killed_job_is_requeued_and_starts_afresh(slurm, tmp_path):
    (tmp_path / "stuck.py").write_text("import os\nif 'SLURM_RESTART_COUNT' in os.environ:\n    exit()\n" + DEADLOCK)
    script = (
        f"srun --kill-on-bad-exit {' '.join(WATCH)} --on-hang kill --requeue -- {sys.executable} stuck.py && touch done"
    )
    with slurm.job(tmp_path, "sbatch", "-N2", "--requeue", "--wrap", script) as job:
        wait_for((tmp_path / "done").exists, "the requeued job")
        assert [actions(report) for report in job.reports()] == [[("kill", True), ("requeue", True)]]


@pytest.mark.slow
def test_a_requeue_leaves_the_other_tasks_of_its_array_alone(slurm, tmp_path):
    source = """import os, time
variable = os.environ.get
leads, again = variable("SLURM_JOB_ID") == variable("SLURM_ARRAY_JOB_ID"), "SLURM_RESTART_COUNT" in os.environ
os.mkdir(f"ran-{leads}-{again}")
while not again and not os.path.exists("ran-True-True" if not leads else "ran-False-False"):
    time.sleep(0.1)
if again or not leads:
    exit()
"""
    (tmp_path / "stuck.py").write_text(source + DEADLOCK)
    script = f"srun {HANGDOG} run --on-hang kill --requeue -- {sys.executable} stuck.py"
    with slurm.job(tmp_path, "sbatch", "--array=0-1", "--requeue", "--wrap", script):
        wait_for((tmp_path / "ran-True-True").exists, "the requeued task")
        wait_for(lambda: not slurm.ask("squeue", "--noheader"), "the array to finish")
        assert {path.name for path in tmp_path.glob("ran-*")} == {"ran-True-False", "ran-True-True", "ran-False-False"}


@pytest.mark.slow
def test_evidence_is_written_when_the_scheduler_ends_a_quiet_job(slurm, tmp_path):
    (tmp_path / "waits.py").write_text(WAITS)
    with slurm.job(tmp_path, "sbatch", "-N2", "--wrap", f"srun {' '.join(WATCH)} -- {sys.executable} waits.py") as job:
        wait_for(lambda: len(list(tmp_path.glob("quiet-*"))) == 2, "the quiet")
        slurm.ask("scancel", "--user=root")  # as at a time limit: TERM to every process, then KILL after 30 s
        assert wait_for(job.reports)[0]["verdict"] == "stalled"
        (incident,) = job.incidents()
        evidence = json.loads((incident / "evidence.json").read_text())
        assert {each["node"] for each in evidence["snapshots"][-1]["processes"] if "exit" not in each} == {
            "alpha",
            "beta",
        }


@pytest.mark.slow
def test_a_write_that_outlasts_torchruns_30_s_is_saved_after_an_early_term(slurm, tmp_path):
    program = Path(__file__).parents[1] / "remedy" / "programs" / "slow_disk.py"
    meet = f"--nnodes 2 --node-rank $SLURM_NODEID --master-addr node0 --master-port {free_port()}"
    command = f"srun {' '.join(WATCH)} --resume -- sh -c 'exec {BIN}/torchrun {meet} {program} 45 sleep'"
    with slurm.job(tmp_path, "sbatch", "-N2", "--output=out", "--wrap", command):
        wait_for(lambda: (tmp_path / "out").exists() and "the state is" in (tmp_path / "out").read_text())
        slurm.ask("scancel", "--user=root", "--signal=TERM")  # as `#SBATCH --signal=TERM@300` does
        wait_for(lambda: "Saved step" in (tmp_path / "out").read_text(), "the save")
        assert "fits in the 30 s after TERM (Slurm's default KillWait)" in (tmp_path / "out").read_text()
