"""What `hangdog attach` saw of each case after its fault. Record one with `benchmarks.cases --attach --record`."""

import gzip
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from hangdog.diagnose import diagnose
from hangdog.model.evidence import decode_evidence
from tests.support.cases import case_named

RECORDED = {path.name.removesuffix(".json.gz"): path for path in sorted(Path(__file__).parent.glob("recorded/*"))}
# The cause is right in these too, but only a probe has seen the history that names the rank or the line.
OUT_OF_SIGHT = {
    "lightning-bucket-sampler": "lines",
    "queue-feeder-blocks-exit": "lines",
    "two-groups-swapped-order": "ranks",
    "unused-head-one-rank": "ranks",
}


def report_on(name):
    return diagnose(decode_evidence(gzip.decompress(RECORDED[name].read_bytes()), name))


@pytest.mark.parametrize("name", RECORDED)
def test_the_diagnosis_is_the_known_answer(name):
    case, report = case_named(name), report_on(name)
    assert case.healthy or report.verdict in ("hung", "stalled")
    if case.truth.get("provable"):  # without a probe, it may only be stalled
        case = replace(case, truth=case.truth | {"provable": None})
    faults = [fault.split()[0] for fault in case.faults(msgspec.to_builtins(report))]
    assert faults == ([OUT_OF_SIGHT[name]] if name in OUT_OF_SIGHT else [])


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("healthy-rank0-long-eval", "healthy"),
        ("healthy-pipeline-slow-stage", "healthy"),
        ("healthy-shard-download-trickles", "healthy"),
        ("healthy-lock-released-by-timer", "inconclusive"),
    ],
)
def test_a_short_watch_does_not_make_a_stall_of_slow_work(name, verdict):
    assert report_on(name).verdict == verdict
