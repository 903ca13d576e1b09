"""A log gives the same evidence however it was saved, and no input makes the reader fail."""

import gzip
import io
import json
import pickle
import random
import sys

import msgspec
import pytest

from hangdog.collect.logs import inputs, read_evidence, read_logs
from hangdog.collect.secrets import scrub
from hangdog.diagnose import diagnose
from hangdog.model.base import Quote, UsageError
from hangdog.model.events import Step, Xid
from hangdog.model.evidence import decode_evidence
from hangdog.model.packing import pack
from hangdog.report import json as report_json
from tests.support.logs import FOLDER, FORMS, LOGS, events, facts, mutate, ranks, read, read_text


@pytest.fixture(scope="module")
def as_written():
    return {name: read(path) for name, path in LOGS.items()}


@pytest.mark.parametrize("form", FORMS)
def test_every_log_reads_the_same_in_every_form(tmp_path, form, as_written):
    # Added stamps are added knowledge of time, and a label hides which stream is which task.
    without = ("quiet_s", "overdue", "age_s") if form in ("kubectl", "stamped") else ()
    if form in ("kubectl", "stamped", "bar", "bar-glued"):
        without += ("silent_s", "long_silent")
    for name, path in LOGS.items():
        if form in ("srun", "ray", "kubectl", "compose") and name == "loader_2":
            without = (*without, "exit")
        saved = read_text(tmp_path, FORMS[form](path.read_text()))
        ignored = (*without, "gaps") if name == "appended_runs" else without  # a note there quotes a line
        assert facts(saved, ignored) == facts(as_written[name], ignored), name


def quotes(value):
    if isinstance(value, Quote):
        yield value
    elif isinstance(value, msgspec.Struct | tuple):
        for inner in value if isinstance(value, tuple) else msgspec.structs.astuple(value):
            yield from quotes(inner)


@pytest.mark.parametrize("name", LOGS)
def test_quotes_are_the_lines_that_they_number(name):
    lines, found = LOGS[name].read_text().split("\n"), list(quotes(read(LOGS[name])))
    assert found
    for quote in found:
        assert quote.text.startswith("Process ") or quote.text.rstrip("…") in scrub(lines[quote.line - 1])


@pytest.mark.parametrize("seed", range(4))
def test_damaged_logs_give_evidence_that_can_be_stored(tmp_path, seed):
    rng, logs = random.Random(seed), [path.read_bytes().split(b"\n") for path in LOGS.values()]
    for _ in range(60):
        lines = mutate(rng, rng.choice(logs) + rng.choice(logs))
        evidence = read_text(tmp_path, b"\n".join([*lines, b"the end of a log that has some text"]))
        assert decode_evidence(msgspec.json.encode(evidence), "stored") == evidence


def test_damaged_dumps_are_read_or_refused(tmp_path):
    rng, dump = random.Random(0), (FOLDER / "recorded/flight_recorder/comm_lib_trace_rank_0").read_bytes()
    refused = 0
    for _ in range(100):
        at = rng.randrange(2, len(dump))
        try:
            evidence = read_text(tmp_path, dump[:at] + rng.randbytes(1) + dump[at + 1 :], "trace_0")
        except UsageError:
            refused += 1
        else:
            decode_evidence(msgspec.json.encode(evidence), "stored")
    assert 0 < refused < 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \r\n\n", "is empty"),
        (random.Random(0).randbytes(5000), "is binary"),
        (b"\x1f\x8b\x08" + b"\xff" * 50, "damaged gzip|is empty"),
        (pickle.dumps({"weights": [1]}), "not a Flight Recorder dump"),
        (pickle.dumps(print), "refers to builtins.print"),
        (b"\x80\x02}r\xff\xff\xff\x7f.", "damaged"),
        (b'{"pg_config": ' + b"[" * 100_000, "nested too deep"),
        (b'{"version":"2.4","entries":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deep"),
        (b'{"version":"2.4","entries":[{"pg_id', "not a Flight Recorder dump"),
        (b'{"format":1,"origin":"run","snapshots":[{"ti', "not hangdog evidence"),
        ('{"format":1,"origin":"run","snapshots":[]}'.encode("utf-16-le"), "not hangdog evidence"),
        (b'```json\n{"format":1,"origin":"run","snapshots":[]}\n```', "not hangdog evidence"),
        (b'{"version":"2.4","entries":[{}]}', "lacks the field"),
        (report_json.encode(diagnose(read(LOGS["loader_2"]))), "is a report"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_in_one_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read_text(tmp_path, content)
    assert "\n" not in str(refusal.value)


def test_missing_and_over_limit_input(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="No such file"):
        read(tmp_path / "gone.log")
    with pytest.raises(UsageError, match="no files"):
        read(tmp_path)
    monkeypatch.setattr(inputs, "MOST_BYTES", 1000)
    for content in (b"x" * 2000, gzip.compress(b"x" * 2000)):
        with pytest.raises(UsageError, match="limit"):
            read_text(tmp_path, content)


def test_standard_input_and_progress(monkeypatch):
    data, calls = gzip.compress(LOGS["smi_2"].read_bytes()), []
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert facts(read_logs(["-"], lambda *call: calls.append(call))) == facts(read(LOGS["smi_2"]))
    assert calls[-1] == (len(data), None)


def test_a_folder_is_one_job_whose_steps_come_before_its_errors(tmp_path):
    lines = LOGS["nccl_watchdog_2"].read_text().splitlines(keepends=True)
    (tmp_path / "job.err").write_text("".join(lines[3:]))
    (tmp_path / "job.out").write_text("".join(lines[:3] * 50))
    (tmp_path / "model.pt").write_bytes(random.Random(0).randbytes(5000))
    evidence = read(tmp_path)
    assert sorted(ranks(evidence)) == [0, 1, 2, 3, 4, 5]
    assert [type(event) for event in evidence.events[:3]] == [Step] * 3
    assert "model.pt is binary" in evidence.snapshots[-1].gaps[0]


@pytest.mark.parametrize("end", [b"\n", b"\r", b" "], ids=["lines", "bars", "one-line"])
def test_a_rare_message_and_the_end_are_found_in_a_flood(tmp_path, monkeypatch, end):
    monkeypatch.setattr(inputs, "BLOCK", 2**14)
    monkeypatch.setattr("hangdog.collect.logs.budget.POOL_LINES", 50)
    flood = (b"W socket.cpp:1] error, will try again" + end) * 5000
    xid = b"NVRM: Xid (PCI:0000:5e:00): 48, pid=7, name=python" + end
    evidence = read_text(tmp_path, flood + xid + flood + b"\n" + LOGS["nccl_watchdog_2"].read_bytes())
    (found,) = events(evidence, Xid)
    assert (found.code, found.quotes[0].line) == (48, 1 if end == b" " else 5001)
    assert ranks(evidence)[4].memberships[0].issued == 329203


def reordered(document, seed):
    keys = random.Random(seed).sample(list(document), len(document))
    return json.dumps({key: document[key] for key in keys}, indent=seed or None).encode(
        "utf-8-sig" if seed else "utf-8"
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_keys_of_a_json_dump_may_come_in_any_order(tmp_path, seed):
    dump = FOLDER / "recorded/flight_recorder/comm_lib_trace_rank_0"
    saved = reordered(pickle.loads(dump.read_bytes()), seed)
    assert facts(read_text(tmp_path, saved, dump.name)) == facts(read(dump))


@pytest.mark.parametrize("encode", [msgspec.json.encode, pack])
@pytest.mark.parametrize("seed", range(4))
def test_the_keys_of_stored_evidence_may_come_in_any_order(tmp_path, seed, encode):
    evidence = read(LOGS["pyspy_1"])
    (path := tmp_path / "saved.json").write_bytes(reordered(json.loads(encode(evidence)), seed))
    assert read(path) == evidence


@pytest.mark.parametrize("form", ["bom", "utf-16", "crlf", "gzip"])
@pytest.mark.parametrize("encode", [msgspec.json.encode, pack])
def test_stored_evidence_reads_the_same_however_it_was_saved_or_passed(tmp_path, monkeypatch, form, encode):
    evidence = read(LOGS["pyspy_1"])
    data = FORMS[form](msgspec.json.format(encode(evidence).decode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert read_text(tmp_path, data) == read_evidence(tmp_path / "job.log") == read("-") == evidence


def test_stored_evidence_among_logs_is_not_read_as_one(tmp_path):
    (tmp_path / "saved.json").write_bytes(msgspec.json.encode(read(LOGS["loader_2"])))
    (tmp_path / "job.log").write_text("step 7")
    assert "saved.json is stored evidence" in read(tmp_path).snapshots[-1].gaps[0]
    with pytest.raises(UsageError, match="by itself"):
        read(tmp_path / "job.log", tmp_path / "saved.json")


def test_evidence_that_is_nested_too_deep_is_refused(tmp_path):
    (path := tmp_path / "evidence.json").write_bytes(b'{"format": 1, "x": ' + b"[" * 200_000 + b"]" * 200_000 + b"}")
    with pytest.raises(UsageError, match="nested too deep"):
        read_evidence(path)


def test_a_log_of_json_lines_is_a_log(tmp_path):
    (path := tmp_path / "job.log").write_text('{"format": "text", "version": 1, "step": 7}\n{"entries": []}\n')
    assert events(read(path), Step)[0].count == 7
