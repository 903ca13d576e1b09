import gzip
from pathlib import Path

import msgspec

from hangdog.diagnose import diagnose
from hangdog.model.evidence import Evidence


def test_a_worker_that_dies_while_it_hands_over_a_batch_is_named_with_why_it_was_not_healed():
    """The loader then raises ConnectionResetError, which elsewhere means that a peer has gone."""
    recording = Path(__file__).with_name("cases") / "worker-killed-in-handover.json.gz"
    report = diagnose(msgspec.json.decode(gzip.decompress(recording.read_bytes()), type=Evidence))
    assert (report.findings[0].cause, report.findings[0].processes[0].pid) == ("worker-died", 22181)
    assert [(action.kind, action.done, "`torchdata`" in action.text) for action in report.actions] == [
        ("heal", False, True)
    ]
