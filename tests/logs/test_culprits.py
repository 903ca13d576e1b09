"""Whom a log blames and what it advises, where the loudest line is not the one that matters."""

import pytest

from hangdog.diagnose import diagnose
from tests.logs.test_endings import CHAINED, STEPS, closing, failed, traceback
from tests.support.logs import LOGS, read, read_text

LIB = "/env/lib/python3.11"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
IN_A_BARRIER = f'  File "{LIB}/site-packages/torch/distributed/distributed_c10d.py", line 9, in barrier\n'
GLOO_TIMEOUT = IN_A_BARRIER + "RuntimeError: Timed out waiting 1800000ms for recv operation to complete"
TOO_FEW = traceback(
    "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 2/4 clients joined."
)


@pytest.fixture
def first(tmp_path):
    return lambda text: diagnose(read_text(tmp_path, text)).findings[0]


def timeouts(*ranks, seconds=1800):
    work = f"WorkNCCL(SeqNum=2, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)={seconds}000) ran for {seconds}328"
    return "".join(f"[E ProcessGroupNCCL.cpp:475] [Rank {rank}] Watchdog caught timeout: {work}\n" for rank in ranks)


def bar(title, elapsed, done=280):
    return f"{title}  9%|██▊   | {done}/2969 [{elapsed}<4:48:08, 155.57 examples/s]"


@pytest.mark.parametrize(
    ("text", "is_at_work"),
    [
        (bar("Running tokenizer on dataset (num_proc=16):", "29:55") + timeouts(1, 2, 3), True),
        (bar("Map:", "29:55") + timeouts(2) + bar("Map:", "00:00", 0) + timeouts(1, 3), True),
        (bar("Filter:", "20:00", 2969) + "\n" + bar("Map:", "09:50") + timeouts(1, 2, 3), True),
        (STEPS + bar("Evaluating:", "09:58") + timeouts(1, 2, 3, seconds=600), True),
        (bar("Map:", "29:55") + "\n" + traceback(GLOO_TIMEOUT, prefix="[rank1]: "), True),
        (bar("Map:", "00:40") + timeouts(1, 2, 3), False),
        (bar("Map:", "29:55", 2969) + timeouts(1, 2, 3), False),
        (bar("Map:", "29:55") + "\n" + STEPS + timeouts(1, 2, 3), False),
        (bar("Epoch 3:", "29:55") + timeouts(1, 2, 3), False),
        (bar("", "2:10:00") + timeouts(1, 2, 3), False),
    ],
)
def test_a_rank_is_at_work_only_if_its_bar_ran_for_as_long_as_the_others_waited(first, text, is_at_work):
    assert ("was still at work" in first(text).summary) == is_at_work


NEW = "GPU 0 has a total capacity of 40.00 GiB of which 30.00 MiB is free. {} Of the allocated memory {} GiB is "
NEW += "allocated by PyTorch, and {} GiB is reserved by PyTorch but unallocated."
OLD = (
    "(GPU 0; 11.00 GiB total capacity; {0} GiB already allocated; 12.00 MiB free; {0} GiB reserved in total by PyTorch)"
)
OWN = "Including non-PyTorch memory, this process has {} GiB memory in use."


@pytest.mark.parametrize(
    ("sizes", "advice"),
    [
        (NEW.format("Process 7 has 5.00 GiB memory in use. " * 7 + OWN.format(4.9), 4.0, 0.1), "held elsewhere"),
        (NEW.format("Process 7 has 414.00 MiB memory in use. " + OWN.format(39.5), 38.0, 0.3), "use a smaller batch"),
        (NEW.format("Process 7 has 39.90 GiB memory in use.", 39.0, 0.1), "use a smaller batch"),  # in a container
        (NEW.format(OWN.format(39.9), 25.0, 14.0), "expandable_segments"),
        (OLD.format(0.5), "held elsewhere"),
        (OLD.format(10.1), "use a smaller batch"),
    ],
)
def test_the_advice_for_a_full_gpu_follows_from_who_filled_it(first, sizes, advice):
    fix = first(traceback(f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 80.00 MiB. {sizes}")).fix
    assert advice in fix
    assert fix.startswith("use a smaller") == advice.startswith("use a smaller")


@pytest.mark.parametrize("link", [CHAINED, HANDLING])
def test_the_root_of_a_long_chain_is_in_the_headline(first, link):
    chain = [traceback("PermissionError: no access", root="fetch")] + [traceback("OSError: retry", root="get")] * 8
    found = first(link.join([*chain, traceback("ValueError: no data set")]))
    assert "ValueError: no data set" in found.summary
    assert "PermissionError: no access" in found.summary


def test_a_time_out_in_the_clean_up_does_not_hide_the_exception_before_it(first):
    rank_1 = traceback(root="main") + HANDLING + traceback(GLOO_TIMEOUT)
    found = first(traceback(GLOO_TIMEOUT, prefix="[rank0]: ") + "".join(f"[rank1]: {x}\n" for x in rank_1.split("\n")))
    assert (found.cause, found.ranks, "KeyError" in found.summary) == ("rank-exception", [1], True)


def test_a_wrapped_time_out_is_a_victims(first):
    assert (
        first(traceback(GLOO_TIMEOUT, root="main") + CHAINED + traceback("RuntimeError: step failed")).cause
        == "unknown"
    )


def srun(node, tasks, how):
    return f"srun: error: {node}: {tasks}: {how}\n"


@pytest.mark.parametrize(
    ("text", "ranks", "says"),
    [
        (srun("a", "task 2", "Killed") + timeouts(0, 1, 3), [2], "Rank 2 was killed by SIGKILL"),
        (srun("a", "task 5", "Segmentation fault") + srun("a", "tasks 4,6-7", "Terminated"), [5], "Rank 5 was killed"),
        (traceback() + srun("a", "task 1", "Exited with exit code 1") + srun("a", "task 0", "Terminated"), [1], "Key"),
        (srun("b", "task 1", "Killed"), [], "task 1 on b was killed"),
        (closing(71) + srun("b", "task 1", "Killed") + srun("a", "task 0", "Terminated"), [], "task 1 on b"),
    ],
)
def test_sruns_task_is_a_rank_where_the_log_shows_that(first, text, ranks, says):
    found = first(STEPS + text)
    assert (found.ranks, says in found.summary) == (ranks, True)


KILLED = "job.sh: line 12:  4711 Killed                  python train.py\n"
JOINING = "".join(f"Initializing distributed: GLOBAL_RANK: {rank}, MEMBER: {rank + 1}/4\n" for rank in range(2))


@pytest.mark.parametrize(
    ("text", "cause"),
    [(KILLED + TOO_FEW, "rank-exited"), (JOINING + KILLED, "rank-exited"), (TOO_FEW + KILLED, "rendezvous-incomplete")],
)
def test_a_kill_explains_a_short_rendezvous_unless_it_came_after(first, text, cause):
    found = first(text)
    assert (found.cause, "before all the ranks had joined" in found.summary) == (cause, cause == "rank-exited")


def test_more_ranks_than_the_world_size_are_not_too_few(first):
    line = "Waiting in store based barrier to initialize process group for rank: 0 (world_size=4, worker_count=8, t)\n"
    raised = line.replace("Waiting in", "RuntimeError: Timed out in").replace("to initialize process group for", "on")
    for text in (line, raised + failed(0, 70)):
        assert first(text).summary == "8 processes joined a group that has 4 ranks."


def test_a_pin_memory_thread_that_lost_its_worker_tells_of_the_workers_death(first):
    thread = LOGS["pin_thread_echo_outranks_absent_rank"].read_text().partition("2026")[0]
    found = first(thread + traceback("RuntimeError: Pin memory thread exited unexpectedly"))
    assert (found.cause, found.locations[0].line) == ("worker-died", 61)


SPAWNED = "".join(LOGS["spawned_workers_die_and_job_waits"].read_text().splitlines(keepends=True)[3:10])


@pytest.mark.parametrize(
    ("parent", "cause", "ranks"),
    [
        ("RuntimeError: DataLoader worker (pid(s) 81) exited unexpectedly", "worker-died", []),
        (
            "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with exit code 1",
            "rank-exception",
            [1],
        ),
    ],
)
def test_the_exception_of_a_child_that_could_not_start_leads(first, parent, cause, ranks):
    found = first(SPAWNED + traceback(parent))
    assert (found.cause, found.ranks, "ModuleNotFoundError" in found.summary) == (cause, ranks, True)


def test_a_second_ctrl_c_does_not_hide_where_the_first_found_the_job(first):
    again = (
        f'Traceback (most recent call last):\n  File "{LIB}/threading.py", line 9, in _shutdown\nKeyboardInterrupt:\n'
    )
    assert first(again).cause == "exit-blocked"
    assert first(LOGS["ctrlc_in_download"].read_text() + again).cause == "blocked-io"


def test_a_source_line_is_never_given_to_another_frame():
    lines = {
        key.rpartition("/")[2]: each.text for key, each in read(LOGS["interleaved_alike_blames_one"]).sources.items()
    }
    assert [lines["train.py:21"], lines["train.py:17"], lines["hub.py:543"]] == [
        "main()",
        "tokenizer = load_tokenizer(args)",
        "raise OSError(",
    ]


@pytest.mark.parametrize(
    ("line", "ended_by"), [("max_steps: 7", "finished"), ("Total optimization steps = 7,000", None)]
)
def test_the_last_step_is_the_one_that_the_job_announced(tmp_path, line, ended_by):
    assert diagnose(read_text(tmp_path, f"{line}\n{STEPS.replace('/900', '')}")).ended_by == ended_by
