"""Secrets stay out of what is stored and printed, and what is not secret stays readable."""

import random
import string
import sys
import time

import pytest

from hangdog.collect.secrets import scrub, scrub_source
from hangdog.collect.source.reader import SourceReader
from hangdog.model.base import Frame
from tests.support.jobs import watched, write_script
from tests.support.probed import run


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Command '['curl', '-x', 'a b']' returned non-zero", "Command '['curl', ***]' returned non-zero"),
        ("Command 'login bob sword' timed out after 3 seconds", "Command 'login ***' timed out after 3 seconds"),
        ("ran ['curl', '-u', 'bob:sword', 'host']", "ran ['curl', '-u', 'bob:***', 'host']"),
        ("ran ['x', '--password', 'S3 cret!', 'y']", "ran ['x', '--password', '***', 'y']"),
        ("x --wandb-api-key abc --lr 3", "x --wandb-api-key *** --lr 3"),
        ("mysql -u root -psword db", "mysql -u root -p*** db"),
        ("X-Api-Key: Zq8fk2LmNop4 was refused", "X-Api-Key: *** was refused"),
        ("{'Authorization': 'Basic Ym9i', 'a': 1}", "{'Authorization': 'Basic ***', 'a': 1}"),
        ("{'Cookie': 'a=b; session=c'}", "{'Cookie': '***'}"),
        ("{'password': 'correct horse', 'user': 'bob'}", "{'password': '***', 'user': 'bob'}"),
        ('{"client_secret": "open sesame"}', '{"client_secret": "***"}'),
        ("host=db PWD=a&b user=bob", "host=db PWD=*** user=bob"),
        ("db_pass: sword", "db_pass: ***"),
        ("wrong password 'sword' for bob", "wrong password '***' for bob"),
        ("the password is hunter2", "the password is ***"),
        ("redis://:sw@rd@host:6379/0", "redis://:***@host:6379/0"),
        ("GET /a?X-Amz-Signature=abcdefgh&b=1", "GET /a?X-Amz-Signature=***&b=1"),
        ("POST https://hooks.slack.com/services/T0/B0/abc failed", "POST https://hooks.slack.com/*** failed"),
        ("bad " + "eyJ" + "hbGciOiJI.eyJzdWIiOiIx.c2ln", "bad ***"),
        ("no such key " + "0123456789abcdef" * 2 + "01234567", "no such key ***"),
        ("-----BEGIN RSA " + "PRIVATE KEY-----\nMIIE\nabc", "-----BEGIN RSA " + "PRIVATE KEY-----***"),
    ],
)
def test_a_secret_in_a_message_is_hidden(text, shown):
    assert scrub(text) == shown


def test_nearly_every_random_key_is_hidden_without_a_label():
    draw = random.Random(0)
    keys = ["".join(draw.choices(string.ascii_letters + string.digits, k=40)) for _ in range(1000)]
    assert sum(key in scrub(f"refused {key}") for key in keys) <= 10


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'input_ids'",
        "password authentication failed for user bob",
        "Expected to have finished reduction in the prior iteration; forward pass: 3",
        "Asking to pad but the tokenizer does not have a padding token. max_tokens=4096",
        "'Qwen2VLForConditionalGeneration' object has no attribute 'Wav2Vec2ForPreTrainingOutput'",
        "No such file: '/cache/snapshots/0123456789abcdef0123456789abcdef01234567/config.json'",
        "GPU-5c1f0a7e-93b2-4c1d-8e55-0a1b2c3d4e5f commId 0x8f3a9c0d12e45b67 _ZN4c10d16ProcessGroupNCCL8WorkNCCL4waitE",
        "WorkNCCL(SeqNum=46, OpType=ALLREDUCE, NumelIn=1, Timeout(ms)=600000)",
        "tcp://node7:29500 refused shard_000123_of_004096_v2",
        "ThreadPoolExecutor-0_1",
    ],
)
def test_an_ordinary_message_is_kept(text):
    assert scrub(text) == text


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ('Client("robert", "swordfish").get()', 'Client("***", "***").get()'),
        ("login(pwd='abc', pin=1234, password=args.password)", "login(pwd='***', pin=***, password=args.password)"),
        ('get(f"https://bob:sword@{host}/x?n={n.item()}")', 'get(f"***{host}***{n.item()}")'),
        ('post(headers={"X-Key": b"sw\\"ord", "a": "#sword"})', 'post(headers={"X-Key": b"***", "a": "***"})'),
        ('os.environ.get("TOKEN", "swordfish")', 'os.environ.get("TOKEN", "***")'),
        ('run(["swordfish"])', 'run(["***"])'),
        ('if word == "swordfish": wait()', 'if word == "***": wait()'),
        ("q.get()  # the code is swordfish", "q.get()"),
        ('query("""swordfish', 'query("""***'),
        ('raise ValueError("bad password=sword here")', 'raise ValueError("bad password=*** here")'),
    ],
)
def test_a_string_in_source_is_hidden(line, shown):
    assert scrub_source(line) == shown


@pytest.mark.parametrize(
    "line",
    [
        'dist.init_process_group("nccl", init_method="env://")',
        'loss = model(batch["input_ids"].to("cuda:0"), mode="train")',
        'with open("runs/metrics.jsonl", "a") as log, locks["index"]:',
        'torch.save({"model": state}, f"{folder}/last.pt")',
        'print(f"step {step} loss {loss.item():.4f}", flush=True)',
        'answer = input("Overwrite the checkpoint? ")',
    ],
)
def test_an_ordinary_line_is_kept(line):
    assert scrub_source(line) == line


def test_a_line_that_begins_inside_a_string_and_a_locks_key_are_hidden(tmp_path):
    file = tmp_path / "train.py"
    file.write_text('with locks["sword fish"]:\n    run("""login\n    swordfish""", q.get())\n')
    frame = Frame(str(file), 3)
    source = SourceReader(time.time()).read([frame])[frame].source
    assert (source.text, source.within) == ('"***", q.get())', ("locks['***']",))


def test_what_the_job_puts_in_its_environment_or_gets_as_an_option_is_hidden(probes, tmp_path):
    source = """
        import os, sys
        os.environ["DB_PASSWORD"] = "swordfish"
        raise ValueError(" ".join([os.environ["DB_PASSWORD"], sys.argv[2], sys.argv[3][10:], sys.argv[5]]))
    """
    options = ["--api-key", "opensesame", "hub.token=abracadabra", "--name", "first-trial"]
    run(probes, [sys.executable, write_script(tmp_path, source), *options], cwd=tmp_path)
    probes.refresh()
    assert probes.departed[0].notes["errors"][0]["message"] == "*** *** *** first-trial"


def test_no_secret_reaches_an_incident_or_the_terminal(tmp_path):
    source = r"""
        import queue, threading
        threading.excepthook = lambda _: None
        results = queue.Queue()
        def produce():
            raise RuntimeError("\x1b[2J ['-u', 'bob:Sword1', 'X-Api-Key: Zq8fk2Sword2', '--password', 'Sword3!']")
        threading.Thread(target=produce, name="upload password=Sword4 \udc80").start()
        login = lambda *args, **named: None
        login("0123456789abcdefSword5", pwd="Sword6", password="correct horse Sword7"); results.get()  # Sword8
    """
    with watched(tmp_path, source, "--on-hang", "kill") as job:
        assert job.wait() == 124
    stored = {file.name: file.read_text() for file in (tmp_path / "watch").rglob("*") if file.is_file()}
    assert [name for name, text in (stored | {"terminal": job.stderr}).items() if "Sword" in text] == []
    assert "RuntimeError" in job.stderr and "results.get()" in job.stderr
