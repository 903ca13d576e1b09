"""The rule engine: how candidates are ranked, and that no fault is left out, whatever the evidence came from."""

import gzip
import random
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace

import hangdog.diagnose
from hangdog.diagnose import diagnose
from hangdog.diagnose.job import Actor
from hangdog.diagnose.rank import MOST_FINDINGS, rank
from hangdog.diagnose.rules import RULES
from hangdog.diagnose.rules.base import Candidate, Tier
from hangdog.model.base import Frame, Source
from hangdog.model.events import OomKill
from hangdog.model.evidence import FORMAT, Evidence, Snapshot, decode_evidence
from hangdog.model.processes import Error, Exit, Process, Remedy
from hangdog.model.report import Finding, Location
from hangdog.model.threads import Thread, Work
from tests.support.cases import RECORDED, recorded
from tests.support.logs import LOGS, read, read_text

TESTS = Path(__file__).parent.parent
RECORDINGS = {f"run-{path.name}": path for path in sorted(RECORDED.iterdir())}
RECORDINGS |= {f"attach-{path.name}": path for path in sorted((TESTS / "attach/recorded").iterdir())}
HERE = (Frame("/job/planted.py", 7, "plant"),)


def offer(tier, line, about=None, explains=(), guesses=0, ranks=()):
    finding = Finding("busy-loop", str(line), list(ranks), locations=[Location("train.py", line)])
    return Candidate(tier, finding, about, explains, guesses)


def told(*candidates):
    return [each.finding.locations[0].line for each in rank(candidates)]


def test_tier_counts_before_guesses_and_guesses_before_the_order_of_the_rules():
    assert told(offer(Tier.LIKELY, 1), offer(Tier.FAULT, 2, guesses=3), offer(Tier.FAULT, 3), offer(Tier.FAULT, 4)) == [
        3,
        4,
        2,
        1,
    ]


def test_only_a_better_candidate_explains_another_away():
    assert told(offer(Tier.LIKELY, 1, about="x"), offer(Tier.FAULT, 2, explains=("x",))) == [2]
    assert told(offer(Tier.FAULT, 1, about="x"), offer(Tier.LIKELY, 2, explains=("x",))) == [1, 2]


def test_a_fallback_is_told_only_alone_and_an_aside_never():
    assert told(offer(Tier.POSITION, 1), offer(Tier.CIRCUMSTANCE, 2), offer(Tier.ASIDE, 3, "x")) == [2, 3]
    assert told(offer(Tier.DISAGREEMENT, 1), offer(Tier.POSSIBLE, 2)) == [2]
    assert told(offer(Tier.ASIDE, 1, "x")) == []


def test_a_fault_is_told_even_when_the_candidate_that_explains_it_finds_no_room():
    many = [offer(Tier.FAULT, line) for line in range(MOST_FINDINGS)]
    assert told(*many, offer(Tier.LIKELY, 50, explains=("x",)), offer(Tier.ASIDE, 60, "x"))[MOST_FINDINGS:] == [60]


def test_ranks_with_the_same_trouble_make_one_finding():
    roots = [Actor(Process(pid), Thread(pid)) for pid in range(3)]
    (only,) = rank(offer(Tier.POSITION, 9, root, ranks=[number]) for number, root in enumerate(roots))
    assert only.finding.ranks == [0, 1, 2]


@pytest.mark.parametrize(
    ("origin", "facts"),
    [("run", (True, True, True, False)), ("attach", (True, True, True, True)), ("logs", (False, False, False, False))],
)
def test_stored_evidence_gets_the_facts_that_its_origin_implied(origin, facts):
    stored = decode_evidence(b'{"format": 1, "edition": 2, "origin": "%s"}' % origin.encode(), "stored")
    assert (stored.has_clock, stored.lists_processes, stored.has_kernel_state, stored.sampled_only) == facts


def test_the_origin_changes_no_diagnosis():
    for evidence in [*map(read, LOGS.values()), recorded("ring-send-before-recv")]:
        assert diagnose(replace(evidence, origin="attach")) == diagnose(evidence)


def plant(evidence, rng):
    """Adds a fault to a random process, and returns the words that must then be in the report."""
    now = evidence.snapshots[-1]
    host = rng.choice([each for each in now.processes if not each.exit] or now.processes)
    when = {"time": now.time, "order": max((event.order for event in evidence.events), default=0) + 1}
    kind = rng.choice(["thread", "future", "feeder", "uncaught", "death"])
    if kind in ("uncaught", "death"):
        ending = Exit(1 if kind == "uncaught" else -signal.SIGILL, **when)
        host = Process(999_999, host.node, host.pid, multiprocessing=True, exit=ending)
        now.processes += (host,)
    if kind == "death":
        return "SIGILL"
    host.errors += (Error(kind, "PlantedError", "planted", HERE, **when),)
    return "PlantedError"


def says(report, words):
    return any(words in text for each in report.findings for text in (each.summary, *each.evidence))


@pytest.mark.parametrize("name", RECORDINGS)
def test_no_fault_is_left_out_of_a_report(name):
    rng, data = random.Random(name), gzip.decompress(RECORDINGS[name].read_bytes())
    for _ in range(2):
        evidence = replace(decode_evidence(data, name), overdue=True)
        processes = evidence.snapshots[-1].processes
        own = [
            error.type for each in processes for error in each.errors if error.kind in ("thread", "future", "feeder")
        ]
        planted = plant(evidence, rng)
        report = diagnose(evidence)
        assert [words for words in (planted, *own) if not says(report, words)] == []
        assert {each.rule for each in report.findings} <= RULES.keys()


@pytest.mark.parametrize("name", LOGS)
def test_no_fault_that_a_log_ends_with_is_left_out_of_its_report(name):
    """Unless a time-out or the job's own last word came first: what follows those is only an echo."""
    evidence = read(LOGS[name])
    now = evidence.snapshots[-1]
    if not now.processes:
        now.processes = (Process(-1),)
    planted = plant(evidence, random.Random(name))
    report = diagnose(evidence)
    _, ending = hangdog.diagnose.rewind(evidence)
    assert says(report, planted) or ending.timed_out or ending.cancellation or ending.finished


def crash(*processes, **fields):
    return diagnose(Evidence(FORMAT, "run", (Snapshot(10.0, processes),), exit_status=1, **fields))


def raising(number, message, when=1.0, kind="RuntimeError"):
    error = Error("uncaught", kind, message, (Frame("/job/train.py", 10 + number),), when)
    return Process(100 + number, rank=number, errors=(error,), exit=Exit(1, when))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("DDP expects same model across all ranks, but Rank 0 has 4 params", "collective-mismatch"),
        ("The server socket has failed to listen on any local network address", "rendezvous-incomplete"),
        ("CUDA error: uncorrectable ECC error encountered", "gpu-fault"),
        ("Detected a disagreement on list length between rank0 and rank1", "collective-mismatch"),
    ],
)
def test_a_librarys_message_means_the_same_to_run_as_in_a_log(tmp_path, message, cause):
    log = f'Traceback (most recent call last):\n  File "/job/train.py", line 10, in <module>\nRuntimeError: {message}\n'
    for report in (crash(raising(0, message)), diagnose(read_text(tmp_path, log))):
        assert [(each.cause, each.rule) for each in report.findings] == [(cause, "library-message")]


def test_a_second_failure_is_told_beside_the_first_and_an_echo_is_not():
    ranks = (
        raising(0, "bad label", 2.0, "ValueError"),
        raising(1, "x", 1.0),
        raising(2, "Connection reset by peer", 3.0),
    )
    found = [(each.rule, each.ranks) for each in crash(*ranks).findings]
    assert found == [("first-failure", [1]), ("other-fault", [0])]


def test_a_kill_for_memory_is_told_once_and_does_not_displace_a_proved_cause():
    killed = Process(100, rank=0, exit=Exit(-signal.SIGKILL, 1.0))
    assert [each.cause for each in crash(killed, events=(OomKill(),)).findings] == ["resource-exhausted"]
    evidence = replace(recorded("ring-send-before-recv"), events=(OomKill(),))
    assert [each.cause for each in diagnose(evidence).findings] == ["collective-mismatch", "resource-exhausted"]


def test_an_exception_that_is_printed_only_after_the_time_out_is_still_the_cause(tmp_path):
    late = '[rank0]: Traceback (most recent call last):\n[rank0]:   File "/job/train.py", line 61, in <module>\n'
    text = LOGS["watchdog_old_silent_rank"].read_text() + late + "[rank0]: ValueError: bad label\n"
    first = diagnose(read_text(tmp_path, text)).findings[0]
    assert (first.cause, first.ranks) == ("rank-exception", [0])


def test_an_abort_at_the_time_out_is_explained_by_the_hang_before_it():
    evidence = recorded("iter-runner-eval-loader-stuck")
    before, hang = evidence.snapshots[-1], diagnose(evidence).findings[0]
    ends = {True: Exit(-signal.SIGSEGV), False: Exit(-signal.SIGABRT)}
    ranks = [each for each in before.processes if each.rank is not None]
    left = Snapshot(before.time + 600, tuple(replace(p, threads=(), exit=ends[p.rank in hang.ranks]) for p in ranks))
    report = diagnose(replace(evidence, snapshots=(before, left), exit_status=1, timed_out=True))
    assert (report.verdict, report.findings[0].cause, report.findings[0].ranks) == ("crashed", hang.cause, hang.ranks)
    assert says(report, "SIGSEGV") and not says(report, "SIGABRT")


def test_a_crash_that_only_a_victim_tells_of_blames_nobody():
    (only,) = crash(raising(0, "Timed out waiting 1800000ms for recv operation to complete")).findings
    assert (only.rule, only.cause, only.ranks, only.locations[0].line) == ("only-victims", "unknown", [], 10)


def test_a_healed_worker_is_told_with_its_remedy():
    main = Process(1, remedies=(Remedy("heal", True, "rebuilt the workers", 5.0, HERE, dead=(2,)),))
    worker = Process(2, parent=1, multiprocessing=True, exit=Exit(-signal.SIGSEGV, 4.0))
    report = diagnose(Evidence(FORMAT, "run", (Snapshot(6.0, (main, worker)),), healed=True))
    assert [(each.rule, each.cause, each.processes[0].pid) for each in report.findings] == [
        ("healed-worker", "worker-died", 2)
    ]
    assert [action.text for action in report.actions] == ["rebuilt the workers"]


def test_a_rank_that_has_finished_and_is_still_awaited_left_early():
    evidence = recorded("exception-kept-alive-by-thread")
    for process in (each for snapshot in evidence.snapshots for each in snapshot.processes):
        process.errors = ()
    found = [(each.cause, each.ranks) for each in diagnose(evidence).findings]
    assert found == [("rank-exited", [0]), ("exit-blocked", [0])]


@pytest.mark.parametrize(("path", "cause"), [("NET/Socket/0", "network-unreachable"), ("P2P/IPC", "gpu-stuck")])
def test_a_first_collective_that_never_finishes_is_put_down_to_its_path(tmp_path, path, cause):
    lines = [
        f"node1:{100 + n}:{200 + n} [{n}] NCCL INFO Channel 00/0 : {n}[{n}] -> {1 - n}[{1 - n}] via {path}"
        for n in (0, 1)
    ]
    work = "WorkNCCL(SeqNum=1, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600010 milliseconds before timing out."
    lines += [
        f"[E ProcessGroupNCCL.cpp:821] [Rank {n}] Watchdog caught collective operation timeout: {work}" for n in (0, 1)
    ]
    first = diagnose(read_text(tmp_path, "\n".join(lines))).findings[0]
    assert (first.rule, first.cause) == ("first-collective", cause)


def test_a_victim_whose_peer_has_gone_is_not_blamed_for_its_wait(tmp_path):
    log = '[rank1]: Traceback (most recent call last):\n[rank1]:   File "/job/train.py", line 61, in <module>\n'
    (only,) = diagnose(read_text(tmp_path, log + "[rank1]: RuntimeError: Connection closed by peer\n")).findings
    assert (only.rule, only.cause, only.ranks) == ("only-victims", "unknown", [])


def test_a_managers_lock_that_no_thread_is_inside_is_orphaned():
    stack = (Frame("/usr/lib/python3.11/multiprocessing/managers.py", 1, "__enter__"), *HERE)
    look = Snapshot(1.0, (Process(1, threads=(Thread(1, state="S", stack=stack),)),))
    evidence = Evidence(FORMAT, "attach", (look, look), sources={HERE[0].key: Source("with lock:")}, overdue=True)
    assert [(each.rule, each.cause) for each in diagnose(evidence).findings] == [("known-wait", "orphaned-lock")]
    evidence.sources[HERE[0].key].within = ("other_lock",)
    assert diagnose(evidence).findings[0].cause == "unknown"


def test_long_work_is_not_called_a_busy_loop():
    def cause(*work):
        look = Snapshot(1.0, (Process(1, threads=(Thread(1, state="R", stack=HERE, work=work),)),))
        return diagnose(Evidence(FORMAT, "run", (look, look), overdue=True)).findings[0].cause

    assert (cause(), cause(Work("writing", 1.0))) == ("busy-loop", "unknown")
