"""Jobs with a known answer (tests/cases/README.md): loading one, running it, and judging its report."""

import gzip
import io
import json
import os
import re
import sys
import sysconfig
import time
import tokenize
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hangdog.model.evidence import decode_evidence
from tests.support.jobs import Job, deepspeed, hangdog, script_command, torchrun, watched
from tests.support.stacks import OFFLINE, private_home

CASES = Path(__file__).parent.parent / "cases"
RECORDED = CASES.parent / "diagnose" / "recorded"
RECORDED_BY_ATTACH = CASES.parent / "attach" / "recorded"
UNPRIVILEGED = (sys.executable, str(Path(__file__).with_name("unprivileged.py")))
STALL_AFTER_S = 15
ONSET_WITHIN_S = 150
HEALTHY_WITHIN_S = 240
ATTACH_AFTER_S = 12


def is_called_hung(report):
    return report["verdict"] == "hung" or report.get("likely_hung", False)


def headline(report):
    return report["verdict"], is_called_hung(report), [each["cause"] for each in report["findings"][:1]]


@dataclass(frozen=True)
class Case:
    name: str
    truth: dict
    source: str  # without its comments, so that the answer is not in the file that runs
    blame_lines: frozenset
    split_lines: frozenset = frozenset()

    @property
    def healthy(self):
        return not self.truth.get("causes")

    @property
    def ranks(self):
        return self.truth.get("ranks", 0)

    @property
    def launcher(self):
        return {"torchrun": torchrun, "deepspeed": deepspeed}[self.truth.get("launcher", "torchrun")]

    def faults(self, report):
        """What is wrong with a report on this job."""
        if self.truth.get("fools_a_guess"):
            return ["false proof"] if report and report["verdict"] == "hung" else []
        if self.healthy:
            return ["false alarm"] if report and is_called_hung(report) else []
        if not report or not report["findings"]:
            return ["no finding"]
        first, provable = report["findings"][0], self.truth.get("provable")
        ranks, guilty = set(first["ranks"]), set(self.truth.get("blame_ranks", ()))
        lines = {place["line"] for place in first["locations"][:3] if place["file"].endswith("train.py")}
        split = (first["diverged_at"] or {}).get("line")
        said = " ".join([first["summary"], *first["evidence"], first["fix"]])
        checks = {
            **{f"does not say {each}": re.search(each, said, re.I) for each in self.truth.get("must_say", ())},
            **{f"says {each}": not re.search(each, said, re.I) for each in self.truth.get("must_not_say", ())},
            f"diverged at {split}": not self.split_lines or split in self.split_lines,
            f"the fix: {first['fix']}": not any(words in first["fix"] for words in self.truth.get("wrong_fix", ())),
            f"another fix: {first['fix']}": self.truth.get("fix_says", "") in first["fix"],
            f"verdict {report['verdict']}": provable is None or provable == is_called_hung(report),
            f"cause {first['cause']}": first["cause"] in self.truth["causes"],
            f"ranks {sorted(ranks)}": not guilty or (ranks and ranks <= guilty),
            f"lines {sorted(lines)}": not self.blame_lines or lines & self.blame_lines,
            "no evidence or no fix": first["evidence"] and first["fix"],
        }
        return [fault for fault, passed in checks.items() if not passed]


def load(path):
    text = path.read_text()
    header = re.search(r"^# /// case\n(.*?)^# ///$", text, re.M | re.S)[1]
    lines, marked = text.split("\n"), {"blame": set(), "split": set()}
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column].rstrip()
            if mark := re.search(r"# (blame|split)\s*$", token.string):
                marked[mark[1]].add(row)
    lines[0] = "#"  # or the leading blank lines would be stripped, and every line number with them
    truth, split = msgspec.toml.decode(re.sub(r"(?m)^# ?", "", header)), frozenset(marked["split"])
    return Case(path.stem, truth, "\n".join(lines), split | marked["blame"], split)


def all_cases(folder=""):
    return [load(path) for path in sorted((CASES / folder).rglob("*.py"))]


def case_named(name):
    return load(next(CASES.rglob(f"{name}.py")))


@dataclass
class Outcome:
    faults: list
    report: dict | None = None
    incident: Path | None = None
    seconds: float | None = None  # from the fault to the report


def run(case, folder, stall_after_s=STALL_AFTER_S, **options):
    flags = ["--stall-after", f"{stall_after_s}s", "--on-hang", "report" if case.truth.get("fools_a_guess") else "kill"]
    if case.truth.get("offline"):
        options |= {"prefix": (*OFFLINE, *options.get("prefix", ())), "env": private_home(folder)}
    with watched(folder, case.source, *flags, ranks=case.ranks, launcher=case.launcher, **options) as job:
        if case.healthy:
            wait_until(job, lambda: False, HEALTHY_WITHIN_S)
            faults = [fault for report in job.reports() for fault in case.faults(report)]
            faults += [] if job.process.poll() == 0 else [f"exit {job.process.poll()}"]
            told = zip(job.reports(), job.incidents(), strict=True)
            return Outcome(faults, *max(told, key=lambda pair: worth(pair[1]), default=()))

        onset = folder / "onset"
        if not wait_until(job, onset.exists, ONSET_WITHIN_S):
            return Outcome(["the fault never came"])

        def took(index=-1):
            return (job.incidents()[index] / "report.json").stat().st_mtime - onset.stat().st_mtime

        if not wait_until(job, lambda: job.incidents() and took() >= 0, STALL_AFTER_S + 45):
            return Outcome(["no report"])
        wait_until(job, lambda: False, 3)  # a stall may be followed at once by its proof
        report = job.reports()[-1]
        alike = (took(index) for index, each in enumerate(job.reports()) if headline(each) == headline(report))
        seconds = min((each for each in alike if each >= 0), default=took())  # a likely hang is told again at its end
        outcome = Outcome(case.faults(report), report, job.incidents()[-1], seconds)
        if not is_called_hung(report):
            job.process.terminate()
        if job.wait() != 124 and is_called_hung(report):
            outcome.faults.append(f"exit {job.wait()}")
        outcome.faults += ["processes left behind"] if job.survivors() else []
        return outcome


def worth(incident):
    """How much a healthy job's incident shows. On a busy machine, the job's start and its exit are stalls too."""
    snapshot = decode_evidence((incident / "evidence.json").read_bytes(), incident.name).snapshots[-1]
    memberships = [each for process in snapshot.processes for each in process.memberships]
    trainers = [each.main for each in snapshot.processes if each.main and each.progress and each.progress.steps]
    waits = any(main.stack and main.state == "S" for main in trainers)
    return waits, any(each.pending for each in memberships), bool(memberships), int(incident.name)


def attach(case, folder, python=sys.executable, env=None):
    """Start the job without hangdog, and attach some time after its fault."""
    prefix, env = (OFFLINE, private_home(folder)) if case.truth.get("offline") else ((), env)
    with Job(folder, [*prefix, *script_command(folder, case.source, case.ranks, python, case.launcher)], env) as job:
        if not case.healthy and not wait_until(job, (folder / "onset").exists, ONSET_WITHIN_S):
            return Outcome(["the fault never came"])
        wait_until(job, lambda: False, ATTACH_AFTER_S)
        command = ("attach", "--json", "--save", folder / "evidence.json", job.process.pid)
        report = json.loads(hangdog(*command, env=os.environ | (env or {})).stdout or "null")
        # Without the probe, a proof is not expected.
        return Outcome([each for each in case.faults(report) if each != "verdict stalled"], report, folder)


def wait_until(job, condition, seconds):
    deadline = time.monotonic() + seconds
    while job.process.poll() is None and not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def record(case, folder, incident, python=sys.executable, into=RECORDED):
    """Keep an incident's evidence as a fast test, with nothing of the machine that it ran on."""
    evidence = decode_evidence((incident / "evidence.json").read_bytes(), case.name)
    text = msgspec.json.encode(msgspec.structs.replace(evidence, history=())).decode()
    places = {folder: "/job", sys.prefix: "/venv", sysconfig.get_path("stdlib"): "/usr/lib/python3"}
    places |= {Path(python).absolute().parent.parent: "/venv", CASES.parent.parent: "/hangdog"}
    places |= {Path.home(): "/home/user"}
    for real, neutral in places.items():
        text = text.replace(str(real), neutral)
    text = re.sub(r'"node":"[^"]*"', '"node":"node1"', text)
    (into / f"{case.name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def recorded(name):
    return decode_evidence(gzip.decompress((RECORDED / f"{name}.json.gz").read_bytes()), name)
