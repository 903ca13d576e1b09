"""Sample logs, and short ways to read them."""

import gzip
import re
from pathlib import Path

import msgspec

from hangdog.collect.logs import read_logs

FOLDER = Path(__file__).parent.parent / "logs"
LOGS = {path.stem: path for path in sorted(FOLDER.glob("*/*.txt"))}
PLACES = ("quotes", "last_line", "order", "seen", "at_the_end")


def read(*paths):
    return read_logs([str(path) for path in paths], lambda done, total: None)


def read_text(folder, text, name="job.log"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read(folder / name)


def ranks(evidence):
    return {process.rank: process for process in evidence.snapshots[-1].processes if process.rank is not None}


def events(evidence, kind):
    return [event for event in evidence.events if isinstance(event, kind)]


def functions(stack):
    return [frame.function for frame in stack]


def facts(evidence, without=()):
    """The evidence without where in the file each fact stood."""

    def strip(value):
        if isinstance(value, dict):
            return {key: strip(inner) for key, inner in value.items() if key not in (*PLACES, *without)}
        return [strip(inner) for inner in value] if isinstance(value, list | tuple) else value

    return strip(msgspec.to_builtins(evidence))


def answer(name):
    """The known answer. Its file is TOML of the kind whose values are also JSON."""
    pairs = (line.split(" = ", 1) for line in next(FOLDER.glob(f"*/{name}.toml")).read_text().splitlines())
    return {key: msgspec.json.decode(value) for key, value in pairs}


def each_line(form):
    return lambda text: "".join(form.format(line) + "\n" for line in text.splitlines()).encode()


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-break-spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip-unfinished": lambda text: gzip.compress(text.encode())[:-8],
    "fenced": lambda text: f"My job froze, any idea?\n\n```text\n{text}```\nThanks".encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "stray-bytes": lambda text: b"\xff\x00\x00\x9c" + text.encode().replace(b"\n", b"\xe9\x00\n"),
    "colour": each_line("\x1b[1;31m{}\x1b[0m"),
    "quoted": each_line("> {}"),
    "srun": each_line(" 3: {}"),
    "ray": each_line("\x1b[36m(RayTrainWorker pid=4954, ip=10.7.35.246)\x1b[0m {}"),
    "kubectl": each_line("[pod/train-0/pytorch] 2026-01-05T10:00:00.123456789Z {}"),
    "compose": each_line("trainer-1  | {}"),
    "stamped": each_line("[2026-01-05 10:00:00,123] {}"),
    "bar": each_line("Loading:  50%|█████     | 1/2 [00:01<00:01,  1.00s/it]\r{}"),
    "bar-glued": each_line("Loading:  50%|█████     | 1/2 [00:01<00:01,  1.00s/it]{}"),
}


def mutate(rng, lines):
    lines = list(lines)
    for _ in range(rng.randint(1, 12)):
        at, other = rng.randrange(len(lines)), rng.choice(lines)
        cut = rng.randint(0, len(lines[at]))
        lines[at] = rng.choice(
            [
                lines[at][:cut],
                lines[at][cut:],
                lines[at][:cut] + other,
                other,
                lines[at][:cut] + rng.randbytes(3) + lines[at][cut:],
                re.sub(rb"\d+", rng.choice([b"0", b"-1", b"9" * 7, b"9" * 30, b"", "٣".encode()]), lines[at], count=3),
            ]
        )
    return lines[rng.randrange(len(lines)) :] if rng.random() < 0.3 else lines
