"""Time and peak memory of one verdict on a large job: python -m benchmarks.scale [--fault NAME] [RANKS...]

Every node's answers to both passes are generated and written as a supervisor writes them. A fresh process then does
what the node that leads does: it reads each pass, pools it and diagnoses it.
"""

import argparse
import functools
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import msgspec

from hangdog.cluster.messages import Answer
from hangdog.cluster.pooling import Pool, pack_for_leader
from hangdog.diagnose import diagnose
from hangdog.diagnose.trim_evidence import trim_evidence
from hangdog.model import packing
from hangdog.model.evidence import joined
from tests.support.large_job import CAUSES, CULPRIT, PER_NODE, LargeJob

PASSES = ("first", "second")


def write_answers(folder, job):
    """Returns the most seconds that any node needed. Real nodes work side by side."""
    slowest_s = 0.0
    with mock.patch.object(packing, "_runs", functools.cache(packing._runs)):  # it is the same on every node
        for node in range(job.nodes):
            look, began = job.look(node), time.process_time()
            look, digest = trim_evidence(look)
            for name in PASSES:
                answer = Answer(pack_for_leader(look, job.nodes, name == "second", digest))
                (folder / f"{name}-{node}").write_bytes(msgspec.json.encode(answer))
            slowest_s = max(slowest_s, time.process_time() - began)
    return slowest_s


def judge(folder, nodes):
    unpacker, decode = packing.EvidenceUnpacker(), msgspec.json.Decoder(Answer).decode
    reading_s, pool = 0.0, None

    def read(name):
        nonlocal reading_s, pool
        began, pool = time.process_time(), Pool(unpacker, pool)
        for node in range(nodes):
            pool.add(f"node{node}", decode((folder / f"{name}-{node}").read_bytes()).evidence)
        evidence = pool.evidence()
        evidence.quiet_s, evidence.overdue = 20.0, True
        reading_s += time.process_time() - began
        return evidence

    began, began_cpu = time.perf_counter(), time.process_time()
    first = read("first")
    diagnose(first, two_looks=False)
    report = diagnose(joined(first, read("second")))
    figures = (time.perf_counter() - began, time.process_time() - began_cpu, reading_s)
    return report.verdict, report.findings[0], *figures, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=CAUSES, default="loader")
    parser.add_argument("ranks", nargs="*", type=int, default=[16_384, 131_072])
    args = parser.parse_args()
    for ranks in args.ranks:
        with (
            tempfile.TemporaryDirectory() as name,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            folder, job = Path(name), LargeJob(ranks, args.fault)
            answer_s = write_answers(folder, job)
            shared = sum(path.stat().st_size for path in folder.iterdir()) / len(PASSES) / job.nodes
            verdict, finding, wall_s, cpu_s, reading_s, megabytes = fresh.submit(judge, folder, job.nodes).result()
        assert (finding.cause, finding.ranks) == (CAUSES[args.fault], [CULPRIT]), finding.summary
        print(
            f"{ranks:>7,} ranks on {ranks // PER_NODE:,} nodes: {verdict} [{finding.cause}] in {wall_s:.1f} s "
            f"({cpu_s:.1f} s of CPU, {reading_s:.1f} s of it reading), {megabytes:,.0f} MB; "
            f"{shared / 1000:.0f} kB and at most {answer_s:.2f} s an answer"
        )


if __name__ == "__main__":
    main()
