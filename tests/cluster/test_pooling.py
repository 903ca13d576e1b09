import functools
import gzip
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hangdog.cluster.pooling import Pool, pack_for_leader
from hangdog.collect.logs import read_evidence
from hangdog.diagnose import diagnose
from hangdog.diagnose.trim_evidence import trim_evidence
from hangdog.model.base import Frame, UsageError
from hangdog.model.collectives import Group
from hangdog.model.evidence import FORMAT, Evidence, Snapshot, decode_evidence, joined
from hangdog.model.packing import EvidenceUnpacker, pack
from hangdog.model.processes import Error, Exit, Process, Progress
from hangdog.model.threads import Syscall
from hangdog.report import terminal
from hangdog.runfolder.folder import RunFolder
from tests.support.large_job import CAUSES, CULPRIT, PER_NODE, LargeJob

RECORDED = sorted((Path(__file__).parent.parent / "diagnose" / "recorded").glob("*.json.gz"))
replace = msgspec.structs.replace


def pooled(job, without=(), pool=None, shares=None):
    pool = pool or Pool(EvidenceUnpacker())
    for node in set(range(job.nodes)) - set(without):
        pool.add(f"node{node}", (shares or {}).get(node) or shared(job, node))
    return replace(pool.evidence(silent=[f"node{node}" for node in without]), quiet_s=200.0, overdue=True)


@functools.cache
def large(fault):
    return LargeJob(544, fault)


@functools.cache
def shared(job, node):
    return sealed(job.look(node), job.nodes)


def sealed(look, nodes):
    evidence, digest = trim_evidence(look)
    return pack_for_leader(evidence, nodes, True, digest)


def in_full(job):
    return {
        node: pack_for_leader(trim_evidence(job.look(node))[0], job.nodes, history=True) for node in range(job.nodes)
    }


def two_passes(job, first=(), second=(), **shares):
    """`first` and `second` are the nodes that miss each. `shares` replace some of the second's."""
    earlier = Pool(unpacker := EvidenceUnpacker())
    return joined(pooled(job, first, earlier), pooled(job, second, Pool(unpacker, earlier), **shares))


def gist(report):
    return report.verdict, [(each.cause, each.ranks, each.locations[:1]) for each in report.findings[:1]]


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.name.partition(".")[0])
@pytest.mark.sampled
def test_what_a_node_of_a_large_job_leaves_out_changes_no_diagnosis(path):
    whole = decode_evidence(gzip.decompress(path.read_bytes()), path.name)
    assert EvidenceUnpacker().unpack(pack(whole)) == whole
    looks = (trim_evidence(replace(whole, snapshots=(snapshot,)))[0] for snapshot in whole.snapshots)
    sent = functools.reduce(
        joined, (EvidenceUnpacker().unpack(pack_for_leader(look, 1000, history=True)) for look in looks)
    )
    report, expected = diagnose(sent), gist(diagnose(whole))
    if expected[0] == "hung" and len({bool(look.processes[0].left_out) for look in sent.snapshots}) > 1:
        # The threads that only one look left out cannot be compared, so nothing shows that they slept.
        assert report.likely_hung
        expected = ("stalled", expected[1])
    assert gist(report) == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 40), max_size=30))
def test_any_group_survives_packing(ranks):
    evidence = Evidence(FORMAT, "run", (Snapshot(groups={"g": Group(tuple(ranks))}),))
    assert EvidenceUnpacker().unpack(pack(evidence)) == evidence


def test_a_share_holds_each_stack_once_and_does_not_grow_with_the_job():
    small, big = (
        bytes(pack_for_leader(LargeJob(n, "loader").look(0), n // PER_NODE, history=True)) for n in (1024, 65_536)
    )
    assert big.count(b'"_worker_loop"') == 2  # the workers' own, and the one that started their feeders
    assert len(big) < len(small) * 1.01


@pytest.mark.parametrize("fault", CAUSES)
def test_the_planted_fault_is_found_and_fits_one_screen(fault, capsys):
    report = diagnose(two_passes(large(fault)))
    assert (report.findings[0].cause, report.findings[0].ranks) == (CAUSES[fault], [CULPRIT])
    assert report.verdict == ("stalled" if fault == "rendezvous" else "hung")
    terminal.print_report(report, sys.stdout)
    assert len(capsys.readouterr().out.splitlines()) <= terminal.SCREEN_LINES + 1


@pytest.mark.parametrize("fault", ["loader", "mismatch"])
@pytest.mark.parametrize("silent_in", [(0,), (1,), (0, 1)])
def test_a_node_that_misses_either_pass_is_in_no_proof(fault, silent_in):
    report = diagnose(two_passes(large(fault), *([CULPRIT // PER_NODE] * (index in silent_in) for index in (0, 1))))
    assert report.verdict == "stalled"
    assert report.faulty_nodes == ["node51"] * (1 in silent_in)


@pytest.mark.parametrize("fault", CAUSES)
def test_leaving_twins_out_changes_nothing_that_is_said_of_the_ranks(fault):
    job = large(fault)
    folded, whole = two_passes(job), pooled(job, shares=in_full(job))
    ours, theirs = diagnose(folded), diagnose(joined(whole, whole))
    assert (ours.verdict, ours.findings, ours.positions) == (theirs.verdict, theirs.findings, theirs.positions)
    nodes_read = len({process.node for process in folded.snapshots[-1].processes})
    assert nodes_read == job.nodes if fault == "rendezvous" else nodes_read < 10


def test_a_twin_that_could_end_the_job_or_has_moved_is_read():
    job, node = large("loader"), 7
    for change, is_likely in (({"alarm": True}, False), ({"progress": Progress(901)}, True)):
        look = job.look(node)
        look.snapshots[0].processes = tuple(replace(each, **change) for each in look.snapshots[0].processes)
        evidence = two_passes(job, shares={node: sealed(look, job.nodes)})
        assert all(f"node{node}" in {each.node for each in look.processes} for look in evidence.snapshots)
        report = diagnose(evidence)
        assert (report.verdict, report.likely_hung) == ("stalled", is_likely)


@pytest.mark.parametrize("change", [{"switches": 1}, {"syscall": Syscall("sleep", timed=True)}])
def test_a_thread_that_a_twin_leaves_out_must_be_still_too(change):
    job, node = large("mismatch"), 7
    look = job.look(node)
    rank = look.snapshots[0].processes[0]
    rank.threads = tuple(replace(each, **change) if each.name == "pt_autograd_0" else each for each in rank.threads)
    report = diagnose(two_passes(job, shares={node: sealed(look, job.nodes)}))
    assert (report.verdict, report.likely_hung) == ("stalled", True)


def test_a_silent_node_is_blamed_rather_than_the_groups_that_it_holds_up():
    evidence = pooled(large("loader"), [CULPRIT // PER_NODE])
    finding = diagnose(joined(evidence, evidence)).findings[0]
    assert (finding.ranks, [each.host for each in finding.processes]) == (list(range(408, 416)), ["node51"])


def test_a_large_incident_is_stored_packed_and_replays(tmp_path):
    evidence = pooled(job := large("loader"), shares=in_full(job))
    stored = RunFolder(tmp_path).open_incident(evidence) / "evidence.json"
    assert stored.stat().st_size < len(msgspec.json.encode(evidence)) / 2
    assert read_evidence(stored) == evidence
    stored.write_bytes(stored.read_bytes().replace(b'"uses":[', b'"uses":[0,'))
    with pytest.raises(UsageError, match="is not hangdog evidence"):
        read_evidence(stored)


def test_the_first_failure_is_found_on_a_node_whose_clock_is_ahead():
    pool = Pool(EvidenceUnpacker())
    for rank, when, ahead_s in ((0, 1002.0, 0.0), (1, 1000.0, 3600.0)):
        error = Error(
            "uncaught", ("KeyError", "OSError")[rank], stack=(Frame("/src/train.py", 5),), time=when + ahead_s
        )
        process = Process(7, f"n{rank}", rank=rank, errors=(error,), exit=Exit(1, when + ahead_s))
        pool.add(
            f"n{rank}", pack_for_leader(Evidence(FORMAT, "run", (Snapshot(processes=(process,)),)), 2, False), ahead_s
        )
    assert diagnose(replace(pool.evidence(), exit_status=1)).findings[0].ranks == [1]


def test_a_share_that_cannot_be_read_counts_as_no_answer():
    pool = Pool(EvidenceUnpacker())
    pool.add("n0", msgspec.Raw(b'{"format": 1}'))
    assert pool.nodes == set()
