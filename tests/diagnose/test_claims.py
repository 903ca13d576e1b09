"""What a report says, checked against its evidence without the code that wrote it, for every recording and log."""

import gzip
import random
import re
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace

from hangdog.diagnose import diagnose
from hangdog.model.base import Frame, Repetition, Source
from hangdog.model.events import KernelStall, OomKill, TaskExit, Xid
from hangdog.model.evidence import FORMAT, Evidence, Snapshot, decode_evidence
from hangdog.model.processes import Descriptor, Error, Exit, Process, Progress
from hangdog.model.threads import LockFile, Syscall, Thread
from tests.support.cases import recorded
from tests.support.logs import LOGS, read, read_text

RECORDINGS = {
    f"{path.parts[-3]}-{path.name}": path for path in sorted(Path(__file__).parents[1].glob("*/recorded/*.gz"))
}
NEEDS_A_LIVE_JOB = re.compile(r"hangdog attach|py-spy")


def load(name):
    return read(LOGS[name]) if name in LOGS else decode_evidence(gzip.decompress(RECORDINGS[name].read_bytes()), name)


class Facts:
    """Plain views of the evidence."""

    def __init__(self, evidence):
        self.evidence = evidence
        self.processes = [each for snapshot in evidence.snapshots for each in snapshot.processes]
        self.ranks = {each.rank: each for each in reversed(evidence.snapshots[-1].processes) if each.rank is not None}
        self.errors = [error for each in self.processes for error in each.errors]
        self.threads = [thread for each in self.processes for thread in each.threads]
        self.codes = {each.exit.code for each in self.processes if each.exit} | {
            each.code for each in self.of(TaskExit)
        }

    def of(self, *kinds):
        return [event for event in self.evidence.events if isinstance(event, kinds)]

    def loaders(self, rank):
        progress = self.ranks[int(rank)].progress
        return progress.loaders if progress else ()

    def ran_out(self, rank):
        """Whether a loader of the rank gave all that it had, and the same loader has more on another rank."""
        for mine in self.loaders(rank):
            size = mine.served if mine.state == "exhausted" else mine.length
            same = [each for other in self.ranks for each in self.loaders(other) if each.iterated == mine.iterated]
            counts = [max(each.length or 0, each.served, each.served_before or 0) for each in same]
            if size is not None and size <= mine.total and size < max(counts):
                return True
        return False

    def pending(self, rank):
        memberships = self.ranks[int(rank)].memberships if int(rank) in self.ranks else ()
        return [operation for membership in memberships for operation in membership.pending]

    def stacks(self):
        for process in self.processes:
            yield process.last_stack
            yield from (stack for thread in process.threads for stack in (thread.stack, thread.origin))
            for membership in process.memberships:
                yield from (operation.stack for operation in membership.pending)
                yield from (site.stack for site in (membership.history.sites if membership.history else ()))

    def has_peers(self):
        sizes = [each.world_size or 0 for each in self.processes]
        return max([len(self.ranks), *sizes]) > 1 or any("peer" in error.message for error in self.errors)


# Each pattern is searched for in a finding's summary and evidence, and its groups are passed to the check.
SENTENCES = {
    r"Rank (\d+) came to the end of its data\.": Facts.ran_out,
    r"Rank (\d+) left the \w+ loop after (\d+) batches": lambda facts, rank, count: any(
        int(count) in (each.served, each.served - 1, each.served_before) for each in facts.loaders(rank)
    ),
    r"(?:has|and) (\d+)(?: batches)? on rank (\d+)": lambda facts, length, rank: (
        int(length) in [each.length for each in facts.loaders(rank)]
    ),
    r"[Rr]ank (\d+) waits in \w+ #(\d+)": lambda facts, rank, number: (
        int(number) in [each.seq for each in facts.pending(rank)] or facts.ranks[int(rank)].exchanges
    ),
    r"killed by (SIG[A-Z]+)": lambda facts, name: -signal.Signals[name] in facts.codes or facts.of(OomKill),
    r"raised (\w+(?:Error|Exception))": lambda facts, name: name in [each.type for each in facts.errors],
    r"other ranks (?:still|went)": Facts.has_peers,
    r"when memory ran out|kill for lack of memory": lambda facts: facts.of(OomKill),
    r"holds the GIL": lambda facts: (
        any(each.probe == "silent" for each in facts.processes) or any(each.holds_gil for each in facts.threads)
    ),
    r"is fetching sample (\d+)": lambda facts, index: int(index) in [each.sample for each in facts.threads],
    r"running a finalizer": lambda facts: re.search(
        "__del__|weakref|dealloc|gc_collect", str([(each.stack, each.native_stack) for each in facts.threads])
    ),
    r"has run out of file descriptors": lambda facts: any(each.descriptor_limit for each in facts.processes),
    r"is using the CPU": lambda facts: any(each.state == "R" for each in facts.threads),
    r"Every rank is waiting|All ranks are in": lambda facts: any(each.world_size for each in facts.processes),
}
# Likewise for the fix, whose premise the evidence must show.
PREMISES = {
    r"dmesg": lambda facts: (
        facts.codes & {-signal.SIGKILL, None}
        or facts.of(Xid, KernelStall)
        or any(each.state == "D" for each in facts.threads)
        or any(snapshot.gpus for snapshot in facts.evidence.snapshots)
        or any(re.search("peer|remote process", each.message) for each in facts.errors)
    ),
    r"`while` on line (\d+)": lambda facts, line: int(line) in [x.while_line for x in facts.evidence.sources.values()],
    r"check the server": lambda facts: (
        any("socket" in str(each.stack) or "ssl" in str(each.stack) for each in facts.threads)
        or any(each.kind == "tcp" for process in facts.processes for each in (process.descriptors or {}).values())
    ),
    r"input is finite": lambda facts: "blas" in str([each.native_stack for each in facts.threads]),
    r"TOKENIZERS_PARALLELISM": lambda facts: any("tokenizers" in each.versions for each in facts.processes),
    r"gives nothing": lambda facts: any(
        x.repeats and x.repeats.kind == "restarts" for x in facts.evidence.sources.values()
    ),
    r"delete the lock file": lambda facts: (
        not any(each.opened_by for thread in facts.threads for each in thread.subjects if isinstance(each, LockFile))
    ),
    r"/dev/shm more room": lambda facts: (
        -signal.SIGBUS in facts.codes
        or re.search("(?i)shm|shared.memory|/torch_", str([facts.errors, facts.evidence.events]))
    ),
    r"can be pickled": lambda facts: any("pickle" in each.message for each in facts.errors),
    r"`src` or `dst`": lambda facts: any(
        each.name in ("broadcast", "reduce", "gather", "scatter")
        for rank in facts.ranks
        for each in facts.pending(rank)
    ),
    r"other ranks": Facts.has_peers,
}


def false_claims(evidence):
    facts = Facts(evidence)
    for finding in diagnose(evidence).findings:
        for text, checks in ((" ".join([finding.summary, *finding.evidence]), SENTENCES), (finding.fix, PREMISES)):
            for pattern, holds in checks.items():
                yield from (found[0] for found in re.finditer(pattern, text) if not holds(facts, *found.groups()))
        if finding.diverged_at:
            yield from false_routes(facts, finding.diverged_at)


def false_routes(facts, at):
    branch = facts.evidence.sources[f"{at.file}:{at.line}"].branch
    in_reach = any(frame.file == at.file and branch.side(frame.line) for stack in facts.stacks() for frame in stack)
    is_read = any(at.line in each.fed_by for each in facts.evidence.sources.values())
    calls = [frame for each in facts.ranks.values() if each.exit for frame in each.exit.called_at]
    in_reach |= any(frame.file == at.file and branch.side(frame.line) for frame in calls)
    if not (branch.effect == "collective" or branch.exit == "raise" or in_reach or is_read):
        yield f"line {at.line} governs no collective"
    for route, rank in ((each, rank) for each in at.routes for rank in each.ranks):
        ways = [each for each in facts.ranks[rank].ways.get(at.file, ()) if each.line == at.line]
        counts = [count for each in ways for count in (each.entered, each.passed)]
        times = {"once": 1, "twice": 2, "did": 0}.get(route.did.split()[-1])
        if (times is not None and times not in counts) or ("ran out" in route.did and not facts.ran_out(rank)):
            yield f"rank {rank} {route.did}"


@pytest.mark.parametrize("name", [*RECORDINGS, *LOGS])
def test_the_evidence_bears_out_what_the_report_says(name):
    assert list(false_claims(load(name))) == []


@pytest.mark.parametrize("name", ["train-vs-eval-iteration-cap", "wrapped-loader-early-stop", "iterable-shards-uneven"])
def test_whatever_the_loaders_have_counted_the_report_is_true_to_it(name):
    rng, evidence = random.Random(name), recorded(name)
    loaders = [
        each for process in evidence.snapshots[-1].processes if process.progress for each in process.progress.loaders
    ]
    for _ in range(100):
        has_length = rng.random() < 0.7
        for loader in loaders:
            size, loader.passes = rng.choice([8, 8, 9]), rng.choice([1, 2])
            loader.state, loader.length = rng.choice(["active", "exhausted", "left"]), size if has_length else None
            loader.served = size if loader.state == "exhausted" else rng.randint(1, size)
            loader.served_before = rng.choice([size, 5]) if loader.passes > 1 else None
            loader.total = loader.served + (loader.served_before or 0)
        assert list(false_claims(evidence)) == []


@pytest.mark.parametrize("name", LOGS)
def test_a_log_of_a_job_that_has_ended_gets_no_advice_to_attach(tmp_path, name):
    text = LOGS[name].read_text() + "\n=>> PBS: job killed: walltime 3620 exceeded limit 3600\n"
    assert not any(NEEDS_A_LIVE_JOB.search(each.fix) for each in diagnose(read_text(tmp_path, text)).findings)


@pytest.mark.parametrize("name", RECORDINGS)
def test_nor_does_a_job_that_a_time_out_has_aborted(name):
    evidence = load(name)
    aborted = replace(evidence, snapshots=(evidence.snapshots[-1], Snapshot()), exit_status=1, timed_out=True)
    assert not any(NEEDS_A_LIVE_JOB.search(each.fix) for each in diagnose(aborted).findings)


HERE = Frame("/job/train.py", 7, "fetch")


def first_finding(main, *others, sources=None):
    look = Snapshot(100.0, (main, *others))
    return diagnose(Evidence(FORMAT, "run", (look, look), sources=sources or {}, quiet_s=20, overdue=True)).findings[0]


@pytest.mark.parametrize(
    ("stack", "probe", "while_line", "advice"),
    [
        ((HERE,), "answered", 6, "`while` on line 6"),
        ((HERE,), "answered", None, "py-spy top"),
        ((HERE, *[Frame(HERE.file, 9, "fetch")] * 3), "answered", None, "`fetch` keeps calling itself"),
        ((Frame("/venv/site-packages/numpy/linalg.py", 1, "svd"), HERE), "silent", 6, "check its input"),
    ],
)
def test_a_loop_is_blamed_only_where_one_is_seen(stack, probe, while_line, advice):
    main = Process(1, probe=probe, threads=(Thread(1, state="R", stack=stack),))
    assert advice in first_finding(main, sources={HERE.key: Source("", while_line=while_line)}).fix


@pytest.mark.parametrize(("when", "causes"), [(81.0, ["worker-died", "producer-gone"]), (5.0, ["unknown", "unknown"])])
def test_a_helper_or_a_task_that_failed_as_the_job_went_quiet_leads_where_nothing_else_explains_it(when, causes):
    waiting = Thread(1, state="S", stack=(HERE,), syscall=Syscall("poll", False))
    main = Process(1, probe="answered", threads=(waiting,), progress=Progress(steps=3))
    helper = Process(2, parent=1, exit=Exit(-signal.SIGSEGV, when))
    unread = Error("future", "KeyError", stack=(HERE,), time=when, steps=3)
    assert [first_finding(main, helper).cause, first_finding(replace(main, errors=(unread,))).cause] == causes


@pytest.mark.parametrize(("remote", "advice"), [("10.0.0.9:443", "check the server"), ("10.0.0.1:80", "`ss -p`")])
def test_a_server_is_blamed_only_where_a_socket_leads_out_of_the_job(remote, advice):
    reading = (Frame("/usr/lib/python3.11/socket.py", 1, "readinto"), HERE)
    client = Descriptor("tcp", "socket:[1]", local="10.0.0.1:5000", remote=remote, state="established")
    server = Descriptor("tcp", "socket:[2]", local="10.0.0.1:80", state="listen")
    waiting = Thread(1, state="S", stack=reading, syscall=Syscall("poll", True))
    assert (
        advice
        in first_finding(Process(1, probe="answered", threads=(waiting,), descriptors={3: client, 4: server})).fix
    )


@pytest.mark.parametrize(
    ("lines", "repeats", "advice"),
    [
        ((1, 1), None, "either `simplify` does not return"),
        ((1, None), None, "see why the `while` on line 6"),
        ((1, 1), Repetition("restarts", "loader"), "py-spy top"),
        ((1, None), Repetition("restarts", "loader"), "`loader` gives nothing"),
    ],
)
def test_a_loop_is_not_blamed_for_one_call_that_holds_every_sample(lines, repeats, advice):
    stacks = [(Frame(HERE.file, line, "simplify"), HERE) if line else (HERE,) for line in lines]
    main = Process(1, probe="answered", threads=(Thread(1, state="R", stack=stacks[0], visited=tuple(stacks)),))
    source = Source("", loops=((6, 9),), while_line=6, repeats=repeats)
    assert advice in first_finding(main, sources={HERE.key: source}).fix


def test_a_lock_file_is_not_called_stale_where_another_node_could_hold_it():
    evidence = recorded("soft-lock-left-by-killed-downloader")
    for snapshot in evidence.snapshots:
        snapshot.processes += (Process(1, "node2"),)
    assert not any("delete" in each.fix for each in diagnose(evidence).findings)
