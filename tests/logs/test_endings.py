"""How a log's job ended, and whose error it died of, however a framework or a launcher told it."""

import pytest

from hangdog.diagnose import diagnose
from hangdog.diagnose.proof.waits import members
from hangdog.model.evidence import FORMAT, Evidence, Series, Snapshot
from hangdog.model.processes import Exit, Process
from hangdog.report import words
from tests.support.jobs import hangdog
from tests.support.logs import LOGS, read, read_text

STEPS = "".join(f"2026-05-12 10:20:{7 * n:02} step {n}/900 loss 6.4\n" for n in range(1, 8))
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
CHATTER = "reading the next shard\n" * 40


def traceback(ending="KeyError: 'labels'", root="<module>", prefix=""):
    lines = ["Traceback (most recent call last):", f'  File "/job/train.py", line 90, in {root}', "    fit()"]
    lines += ['  File "/job/train.py", line 61, in fit', "    loss = model(batch)", *ending.split("\n")]
    return "".join(f"{prefix}{line}\n" for line in lines)


def cancelled(at="10:20:53", why=" DUE TO TIME LIMIT"):
    return f"slurmstepd: error: *** JOB 77 ON node-a CANCELLED AT 2026-05-12T{at}{why} ***\n"


def closing(*pids):
    return "".join(f"W0512 10:21:03.8 41 api.py:9] Sending process {pid} closing signal SIGTERM\n" for pid in pids)


def failed(rank, pid):
    return f"E0512 10:21:04.8 41 api.py:8] failed (exitcode: 1) local_rank: {rank} (pid: {pid}) of binary: python\n"


@pytest.fixture
def explain(tmp_path):
    return lambda text: diagnose(read_text(tmp_path, text))


@pytest.mark.parametrize(
    ("ending", "verdict", "ended_by", "says"),
    [
        (cancelled(), "healthy", "time-limit", "time limit 4 s after its last step: it was still moving"),
        (cancelled("16:45:00"), "stalled", "time-limit", "time limit after 6.4 h of silence"),
        (cancelled(why=" DUE TO PREEMPTION"), "healthy", "preempted", "was pre-empted 4 s after"),
        (cancelled(why=""), "healthy", "cancelled", "was cancelled 4 s after"),
        (cancelled() + "srun: error: node-a: task 0: Exited with exit code 1\n", "healthy", "time-limit", "moving"),
        (cancelled() + traceback("RuntimeError: Connection reset by peer"), "healthy", "time-limit", "moving"),
        (cancelled() + "2026-05-12 10:20:55 step 8/900\n", "healthy", "time-limit", "moving"),
        ("2026-05-12 11:00:00 scoring\n" + cancelled("11:00:05"), "inconclusive", "time-limit", "still printing"),
        ("=>> PBS: job killed: walltime 3620 exceeded limit 3600\n", "inconclusive", "time-limit", "no time stamps"),
        ("W0512 10:20:51.1 4 api.py:7] Received 1 death signal, shutting down\n", "crashed", "interrupted", "SIGHUP"),
        ("job.sh: line 4:  4711 Hangup                  python train.py\n", "crashed", "interrupted", "SIGHUP"),
        ("W0512 16:20:51.1 4 api.py:7] Received 1 death signal, shutting down\n", "stalled", "interrupted", "silence"),
        ("Final test accuracy: 0.91\n", "healthy", "finished", "The job finished"),
        ("{'train_runtime': 49.0, 'epoch': 1.0}\n", "healthy", "finished", "The job finished"),
        (traceback() + cancelled(why=""), "crashed", None, "KeyError"),
        (traceback() + cancelled("16:45:00"), "crashed", "time-limit", "KeyError"),
        ("srun: error: Node failure on node-b\n" + cancelled(why=""), "crashed", None, "node node-b failed"),
        ("", "inconclusive", None, "does not show whether the job went on"),
    ],
)
def test_how_the_job_ended(explain, ending, verdict, ended_by, says):
    report = explain(STEPS + ending)
    assert (report.verdict, report.ended_by) == (verdict, ended_by)
    assert says in words.summary(report)


def test_silence_is_measured_without_steps_too(explain):
    report = explain(
        "2026-05-12 10:00:00 building the model\n2026-05-12 10:01:00 opening shards\n" + cancelled("16:31:00")
    )
    assert (report.verdict, "6.5 h after the last line" in words.summary(report)) == ("stalled", True)
    assert "opening shards" in report.findings[0].quotes[0].text


def test_lines_without_stamps_prove_no_silence(explain):
    assert (
        explain("2026-05-12 10:00:00 building the model\nscoring\n" + cancelled("16:31:00")).verdict == "inconclusive"
    )


def test_a_pause_that_the_job_has_made_before_is_no_stall(explain):
    each_rank = "".join(f"[rank{r}]: 2026-05-12 {hour}:00:00 epoch {hour}\n" for hour in (10, 11) for r in range(8))
    assert explain(each_rank + cancelled("11:50:00")).verdict == "healthy"


@pytest.mark.parametrize(
    ("line", "says", "ranks"),
    [
        ("job.sh: line 12:  4711 Killed                  python train.py", "killed by SIGKILL", []),
        ("Segmentation fault (core dumped)", "killed by SIGSEGV", []),
        ("srun: error: node-a: task 0: Exited with exit code 137", "killed by SIGKILL", []),
        ("pdsh@head: node-a: ssh exited with exit code 247", "killed by SIGKILL", []),
        ("mpirun noticed that process rank 3 with PID 9 on node a exited on signal 11 (Segv).", "SIGSEGV", [3]),
        ("node-a: rank 5 exited with code 2\nnode-a: rank 4 died from signal 15", "status 2", [5]),
        ("[rank: 1] Child process with PID 9 terminated with code -9. Forcefully terminating", "SIGKILL", [1]),
        (traceback("subprocess.CalledProcessError: Command '['/bin/python3', 't.py']' died with <Signals.SIGBUS: 7>."),
         "SIGBUS", []),
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", "Memory ran out", []),
    ],
)  # fmt: skip
def test_other_launchers_exit_lines(explain, line, says, ranks):
    report = explain(f"{STEPS}{line}\n")
    assert (report.verdict, report.findings[0].ranks) == ("crashed", ranks)
    assert says in report.findings[0].summary


RICH = """╭───────────── Traceback (most recent call last) ─────────────╮
│ /job/train.py:90 in <module>                                │
│ ❱ 90 │   fit()                                              │
│ /job/train.py:61 in fit                                     │
│   60 │   │   batch = next(loader)                           │
│ ❱ 61 │   │   loss = model(batch)                            │
╰─────────────────────────────────────────────────────────────╯
"""
CHAINED = "\nThe above exception was the direct cause of the following exception:\n\n"


@pytest.mark.parametrize(
    "text",
    [
        traceback(OOM, root="main"),
        traceback(OOM, root="main") + CHATTER + "srun: error: node-a: task 0: Exited with exit code 1\n",
        "Error executing job with overrides: []\n" + traceback(OOM, root="main") + CHATTER,
        traceback(OOM, prefix="ERROR 05-12 10:21:00 [core.py:387] "),
        traceback(OOM) + CHAINED + traceback("RuntimeError: the step failed"),
        traceback("RuntimeError: Caught RuntimeError in replica 0 on device 0.") + "Original " + traceback(OOM, "work"),
        RICH + OOM,
        "  + Exception Group "
        + traceback("ExceptionGroup: 1 failed", prefix="  | ")[4:]
        + traceback(OOM, prefix="    | "),
        traceback("").rstrip() + "\n" + traceback("RuntimeErrorRuntimeError: : CUDA out of memory. Tried to"),
    ],
    ids=["caught", "caught-then-exit", "hydra", "margin", "chained", "replica", "rich", "group", "run-together"],
)
def test_a_trimmed_or_wrapped_traceback_is_the_cause(explain, text):
    report = explain(STEPS + text)
    first = report.findings[0]
    assert (report.verdict, first.cause, first.locations[0].line) == ("crashed", "resource-exhausted", 61)


def test_a_native_exception(explain):
    text = "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: misaligned address\n"
    assert "c10::Error: CUDA error: misaligned address" in explain(STEPS + text).findings[0].summary


@pytest.mark.parametrize(
    "text",
    [
        STEPS + "Exception ignored in: <function Pool.__del__>\n" + traceback(root="close"),
        STEPS
        + "--- Logging error ---\n"
        + traceback(root="emit")
        + 'Call stack:\n  File "t.py", line 3, in <module>\n',
        STEPS + 'UserWarning: slow path\n  File "/job/train.py", line 3, in <module>\n    fit()\n',
        STEPS + "test error: 0.31\nval_error = 12.5%\n",
        traceback(root="load") + STEPS,
        traceback() + STEPS * 80,
        "ERROR: the cache is stale\n" + STEPS,
        STEPS + "ERROR: could not upload\nTraining complete\n",
    ],
    ids=["ignored", "logging", "stack", "metric", "caught", "long-ago", "stale", "finished"],
)
def test_what_healthy_jobs_print_is_no_failure(explain, text):
    report = explain(text)
    assert report.verdict in ("healthy", "inconclusive")
    assert [each.rule for each in report.findings] in ([], ["nothing-shown"])


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("ERROR: the licence server refused us\n", "crashed"),
        ("F0512 10:21:00.1 7 arena.cc:9] Check failed: the licence server refused us\n" + CHATTER, "crashed"),
        ("ERROR: the licence server refused us\n" + CHATTER, "inconclusive"),
    ],
)
def test_an_error_that_is_not_understood_is_quoted(explain, text, verdict):
    report = explain(STEPS + text)
    assert (report.verdict, report.findings[0].quotes[0].line) == (verdict, 8)
    assert "does not understand" in report.findings[0].summary


def test_and_the_command_exits_with_1():
    assert hangdog("explain", "-", input=f"{STEPS}ERROR: refused\n{CHATTER}").returncode == 1


@pytest.mark.parametrize("prefixed", [True, False])
@pytest.mark.parametrize(("raising", "who", "ranks"), [(3, "All 3 ranks", []), (1, "Rank 0", [0])])
def test_ranks_that_all_raise_alike_are_not_blamed(explain, prefixed, raising, who, ranks):
    errors = (traceback(f"{OOM} GPU {r}", prefix=f"[rank{r}]: " * prefixed) for r in range(raising))
    (first,) = explain("".join(errors) + closing(71, 72) + failed(0, 70)).findings
    assert (first.summary.startswith(f"{who} raised"), first.ranks) == (True, ranks)


def test_an_earlier_launch_is_mentioned_and_not_judged(explain):
    report = diagnose(read(LOGS["appended_runs"]))
    assert "2 launches" in report.unseen[0]
    assert "line 7: RuntimeError: The server socket" in report.unseen[0]
    greeting = "GPU available: True (cuda), used: True\n"
    assert explain(greeting + traceback() + greeting + STEPS + cancelled()).verdict == "healthy"
    assert explain(traceback() + greeting).verdict == "crashed"  # one rank failed before another had greeted


def test_a_new_launch_in_one_file_leaves_the_other_files_facts(tmp_path):
    (tmp_path / "a.log").write_text(traceback(prefix="[rank0]: "))
    relaunched = "Killed\nnohup: ignoring input\n"
    (tmp_path / "b.log").write_text(traceback(OOM, prefix="[rank0]: ") + relaunched)
    assert [each.cause for each in diagnose(read(tmp_path)).findings] == ["rank-exception"]


def test_ranks_that_each_wait_under_their_own_number_are_compared_a_bounded_number_of_times(explain, monkeypatch):
    monkeypatch.setattr(members, "MOST_COMPARED", 2000)
    calls, standing = [], members.Members.standing
    monkeypatch.setattr(members.Members, "standing", lambda *given: calls.append(1) or standing(*given))
    line = "[rank{0}]:[E x.cpp:1] [Rank {0}] WorkNCCL(SeqNum={1}, OpType=ALLREDUCE, Timeout(ms)=9) ran for 9\n"
    assert explain("".join(line.format(rank, rank + 1) for rank in range(300))).verdict == "crashed"
    assert 0 < len(calls) <= 2000


def barrier_timeout(rank):
    words = f"Timed out initializing process group in store based barrier on rank: {rank}, for key: barrier_key:1"
    return f"RuntimeError: {words} (world_size=3, worker_count=2, timeout=0:30:00)"


def test_a_labelled_traceback_goes_on_however_much_the_others_print(explain):
    lines = traceback(barrier_timeout(0), prefix="0: ").splitlines(keepends=True)
    chatter = "1: reading the next shard\n" * 500
    first = explain(chatter.join(lines) + traceback(barrier_timeout(1), prefix="1: ")).findings[0]
    assert (first.cause, first.ranks) == ("rendezvous-incomplete", [2])


def test_ranks_that_died_in_hydras_set_up_are_those_that_never_joined(explain):
    waits = traceback(barrier_timeout(0)) + traceback(barrier_timeout(2))
    first = explain(traceback("ConstructorError: duplicate key", root="run_and_report") + waits).findings[0]
    assert (first.cause, first.ranks) == ("rank-exception", [1])


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("RuntimeError: Ran out of memory in memory space hbm. Used 40G of 32G hbm.", "resource-exhausted"),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.", "resource-exhausted"),
        ("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.", "worker-died"),
        ("RuntimeError: One of the subprocesses has abruptly died during map operation.", "worker-died"),
        (
            "RuntimeError: One of the subprocesses has abruptly died during map operation.\n"
            "slurmstepd: error: Detected 4 oom_kill events in StepId=7.batch.",
            "resource-exhausted",
        ),
    ],
)
def test_an_exception_that_only_reports_a_death_or_a_lack_is_named_for_that(explain, ending, cause):
    assert explain(traceback(ending)).findings[0].cause == cause


def test_rays_greeting_begins_a_launch(explain):
    greeting = "2026-05-12 10:20:00,1 INFO worker.py:1927 -- Started a local Ray instance.\n"
    report = explain(greeting + traceback() + greeting + traceback(OOM))
    assert [each.cause for each in report.findings] == ["resource-exhausted"]


@pytest.mark.parametrize(
    "ending", ["Training time 6:57:19\n", "{'train_runtime': 49.0}\n100%|███| 900/900 [00:49<00:00, 1.5it/s]\n"]
)
def test_a_job_that_sums_up_has_finished(explain, ending):
    assert explain(STEPS + ending).ended_by == "finished"


@pytest.mark.parametrize(("seconds", "is_told"), [(40, False), (600, True)])
def test_growth_is_told_only_if_it_went_on_after_the_start(seconds, is_told):
    killed = Process(7, "node", rank=0, exit=Exit(-9))
    growth = Series("rss", tuple((float(at), 1e8 * (1 + at)) for at in range(0, seconds, 10)), "node", pid=7)
    evidence = Evidence(FORMAT, "run", (Snapshot(processes=(killed,)),), history=(growth,), exit_status=-9)
    assert ("had grown from" in " ".join(diagnose(evidence).findings[0].evidence)) == is_told
