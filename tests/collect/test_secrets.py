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
        ("ran ['curl', '-u', 'bob:sword', 'host']", "ran ['curl', ***]"),
        ("ran ['x', '--password', 'S3 cret!', 'y']", "ran ['x', ***]"),
        ("x --wandb-api-key abc --lr 3", "x --wandb-api-key *** --lr 3"),
        ("mysql -u root -psword db", "mysql ***"),
        ("X-Api-Key: Zq8fk2LmNop4 was refused", "X-Api-Key: *** was refused"),
        ("{'Authorization': 'Basic Ym9i', 'a': 1}", "{'Authorization': '***', 'a': 1}"),
        ("{'Cookie': 'a=b; session=c'}", "{'Cookie': '***'}"),
        ("{'password': 'correct horse', 'user': 'bob'}", "{'password': '***', 'user': 'bob'}"),
        ('{"client_secret": "open sesame"}', '{"client_secret": "***"}'),
        ("host=db PWD=a&b user=bob", "host=db PWD=*** user=bob"),
        ("db_pass: sword", "db_pass: ***"),
        ("wrong password 'sword' for bob", "wrong password '***' for bob"),
        ("the password is hunter2", "the password is ***"),
        ("redis://:sw@rd@host:6379/0", "redis://***@host:6379/***"),
        ("GET /a?X-Amz-Signature=abcdefgh&b=1", "GET /***"),
        ("POST https://hooks.slack.com/services/T0/B0/abc failed", "POST https://hooks.slack.com/*** failed"),
        ("bad " + "eyJ" + "hbGciOiJI.eyJzdWIiOiIx.c2ln", "bad ***"),
        ("no such key " + "0123456789abcdef" * 2 + "01234567", "no such key ***"),
        ("Command '[PosixPath('/bin/false'), 'bob', 'sword']' died", "Command '[PosixPath('/bin/false'), ***]' died"),
        ("Command '('login', 'bob')' returned 1", "Command '('login', ***)' returned 1"),
        ("Command '['login', 'bob', 'sw", "Command '['login', ***"),
        ("Command 'PIN=sword login' returned 1", "Command 'PIN=***' returned 1"),
        ("<Popen: returncode: 1 args: ['login', 'bob', 'sword']>", "<Popen: returncode: 1 args: ['login', ***]>"),
        ("ran sbatch --export=ALL,PIN=sword --pin Sw0rd job.sh", "ran sbatch --export=*** --pin *** job.sh"),
        ("Namespace(lr=0.1, hf_token='sword')", "Namespace(lr=0.1, hf_token='***')"),
        ("password for bob: sword", "password for bob: ***"),
        (r'{"url": "https:\/\/host\/sword"}', r'{"url": "https:\/\/host***"}'),
        ("no such id: AKIA" + "IOSFODNN7EXAMPLE", "no such id: ***"),
        ("bad arguments ['--db', 'sword']", "bad arguments [***]"),
        ("Max retries with url: /services/T0/B0/abc (Caused by", "Max retries with url: /*** (Caused by"),
        ("no route to postgresql://bob:Tr0ub/3x@db:5432/runs", "no route to postgresql://***@db:5432/***"),
        ("cannot clone https://sword@git.example/a.git.", "cannot clone https://***@git.example/***."),
        ("403 for (https://[::1]:8443?code=sword)", "403 for (https://[::1]:8443?***)"),
        ("404 for 'https://example.net#sword'", "404 for 'https://example.net***'"),
        ("cut short: amqp://bob:swordfi", "cut short: amqp://bob:***"),
        ("s3://bucket/sword/shard.tar is gone", "s3://bucket/*** is gone"),
        ("hooks.example.com/sword refused", "hooks.example.com/*** refused"),
        ("cannot open shard.tar?sv=2&se=sword", "cannot open shard.tar?***"),
        ("bad DSN bob:sword@tcp(db:3306)/runs", "bad DSN bob:***@tcp(db:3306)/runs"),
        ("Invalid API key: 3f2b8c1e-9d4a-4c7e-8b1f-2a6d5e9c0b7a", "Invalid API key: ***"),
        ("lease 3f2b8c1e-9d4a-4c7e-8b1f-2a6d5e9c0b7a expired", "lease *** expired"),
        ("Incorrect API key provided: sword.", "Incorrect API key provided: ***"),
        ("Invalid header value b'Basic Ym9iOng=\\n'", "Invalid header value b'Basic ***"),
        ("sent Bearer a1b2c3d4 twice", "sent Bearer *** twice"),
        ("HUB_TOKEN=swordfish WANDB_KEY=swordfish LR=3", "HUB_TOKEN=*** WANDB_KEY=*** LR=3"),
        ("sessionid=swordfish; credentials: sword", "sessionid=*** credentials: ***"),
        ("auth: 'swordfish', sig=swordfish", "auth: '***', sig=***"),
        ("refused hf_" + "abcdefghijklmnopqrstuvwxyz012345.", "refused ***."),
        ("refused wJalrXUtnFEMI/K7MDENG/bPxRfiCY" + "EXAMPLEKEY", "refused ***"),
        ("refused /api/hooks/" + "0123456789abcdef" * 2, "refused /api/hooks/***"),
        ("no file /tmp/a8Kd92LmQp4Zx7Rt1VwB3nYc/train.py", "no file /tmp/***/train.py"),
        ("-----BEGIN RSA " + "PRIVATE KEY-----\nMIIE\nabc", "-----BEGIN RSA " + "PRIVATE KEY-----***"),
    ],
)
def test_a_secret_in_a_message_is_hidden(text, shown):
    assert scrub(text) == shown


ALPHABETS = {
    "letters and digits": string.ascii_letters + string.digits,
    "letters": string.ascii_letters,
    "lower case": string.ascii_lowercase,
    "hex": "0123456789abcdef",
    "base32": string.ascii_uppercase + "234567",
    "base64": string.ascii_letters + string.digits + "+/",
    "base64 for URLs": string.ascii_letters + string.digits + "-_",
    "with symbols": string.ascii_letters + string.digits + "!#$%^&*",
}
ANYWHERE = ("{}", "refused {}.", "b'{}'", "id={}&x=1", "(x_{})", "[{}]", "{{'a': '{}'}}", "键{}无效")
PRIVATE_PLACES = (
    "https://bob:{}@host/",
    "https://host/a/{}",
    "ftp://host:21/?q={}",
    "with url: /a/{} (Caused by",
    "Command '['tool', '{}']' returned non-zero exit status 1.",
    "['tool', '-k', '{}']",
    "password={}",
    '"api_key": "{}"',
    "Authorization: Token {}",
    "--hub-token {}",
)
WORDS = ("model", "layer", "norm", "attention", "weight", "bias", "rank", "shard", "optimizer", "checkpoint", "epoch")


@pytest.mark.parametrize("alphabet", ALPHABETS)
def test_a_long_random_key_is_hidden_wherever_it_stands(alphabet):
    draw = random.Random(alphabet)
    for _ in range(300):
        key = "".join(draw.choices(ALPHABETS[alphabet], k=draw.randint(36, 90)))
        shown = scrub(draw.choice(ANYWHERE).format(key))
        assert not any(key[start : start + 10] in shown for start in range(len(key) - 9)), key


@pytest.mark.parametrize("place", PRIVATE_PLACES)
def test_even_a_plain_word_is_hidden_in_a_private_place(place):
    draw = random.Random(place)
    for _ in range(100):
        secret = "fish" + "".join(draw.choices(string.ascii_letters + string.digits + "/+_.-%", k=draw.randrange(9)))
        assert "fish" not in scrub(f"{draw.choice(WORDS)} failed: {place.format(secret)}")


def test_names_and_paths_made_of_words_and_numbers_are_kept():
    draw = random.Random(0)
    for _ in range(1000):
        parts = [draw.choice([*WORDS, str(draw.randrange(10**6))]) for _ in range(draw.randint(2, 9))]
        digest = draw.randbytes(20).hex()
        names = [joint.join(parts) for joint in "._-/"] + ["".join(map(str.title, parts[:4]))]
        names += [f"/tmp/{parts[0]}/{digest}", f"/lustre/{digest}/{parts[1]}.pt", f"runs/{digest}/{parts[1]}"]
        assert [scrub(f"no '{name}'") for name in names] == [f"no '{name}'" for name in names]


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
        "usage: train.py [--size SIZE]; try `--on-hang kill`.",
        "run --stall-after 2m --on-hang restart --dir out/run_7 --heal --local-rank=0 --config conf/a1.yaml",
        'File "/gpfs/XQZ7K/BTXK9w/LLaMA2-7B-hf/NVMe0n1p2/train.py", line 3',
        """state["loss"] is nan; key='val_loss', sort_key='sequence_length', pad_token='<pad>', eos_token=endoftext""",
        "einsum(): the number of subscripts in the equation (4) does not match: bhqd,bhkd->bhqk",
        "size mismatch for model.layers.31.self_attn.q_proj.weight: torch.Size([4096, 11008]) vs (32, 128x64x3)",
        "Missing key(s) in state_dict: ['fc.weight', 'fc.bias']",
        "Timed out in store based barrier on rank: 3, for key: store_based_barrier_key:1 (world_size=8)",
        "Connection closed by peer [10.0.3.17]:53412, [fe80::a00:27ff:fe4e:66a1]:29500, x3006c0s13b0n0.hsn.cm.example",
        "3f2b8c1e9d4a:77:91 [0] NCCL WARN llama-train-7d9f8b6c5d-x2x9z ip-10-0-1-23.ec2.internal 0000:3b:00.0",
        "segfault at 10 ip 00007f1a2c4411aa sp 00007ffc11aa0010 error 4 in libavcodec.so.58[7f1a2c000000+b00000]",
        "CUSOLVER_STATUS_INTERNAL_ERROR when calling cusolverDnSgesvdj_bufferSize(handle)",
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL and sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n",
        "see hangdog-runs/3f2b8c1e-9d4a-4c7e-8b1f-2a6d5e9c0b7a/incidents/1/report.html",
        "out/script-0a1b2c3d4e5f/state/20260105-100000-4711 and /dev/shm/hangdog-probe-k3j2h1x9/boot",
        "/tmp/torchinductor_bob/7x/c7xq2mzk4vbd5hj3wnr6ytl2pfg5s4ae7uicoq3xk2zmvb6dhjwn.py",
        "init_method file:///shared/job_7/store or env://; see https://pytorch.org/docs/stable/notes/cuda.html#a",
        "Please use --nproc_per_node instead, or set the token first. Invalid token 50257 in the backward pass: 2",
        "the signature forward(self, input_ids) has no token type_ids; Basic authentication failed",
        "/usr/lib/x86_64-linux-gnu/libcuda.so.535.104.05 torch-2.4.0+cu121-cp311-cp311-manylinux1_x86_64.whl",
        "=" * 40 + " Exception raised from c10_cuda_check_implementation at ../c10/cuda/CUDAException.cpp:43",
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
        ("""send(f"sword {env.get('A', 'fish')} {{pw: fish}}")""", """send(f"***{env.get('A', '***')}***")"""),
        ('get("/services/T0/sword", mode="open sesame")', 'get("***", mode="***")'),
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
        """bar.write(f"{state['loss']:.3f} {flags:#x}")""",
        'bar.write(f"{state["loss"]}")',
        'if "accuracy" in state and state["loss"] > 3: self.log("train/loss", loss, reduction="batchmean")',
        'scores = torch.einsum("bhqd,bhkd->bhqk", q, rearrange(k, "b n (h d) -> b h n d"))',
        'data = ImageFolder("/data/imagenet/train"); lock = FileLock("./cache/index")',
        'dist.init_process_group("gloo", init_method=f"tcp://{host}:{port}")',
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
