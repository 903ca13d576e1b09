"""How many ordinary training programs come back from a fault as they would have been.

python -m benchmarks.resumes [PROGRAM_OR_FOLDER...] [--at-least SHARE]

Each program is run bare, and then under `hangdog run` with each fault of its line `strikes: KIND@PLACE...`. After a
signal the command is run again with the same --dir, as a requeue would. The lines `RESULT {json}` are compared:

    exact    the same results, from a saved state, and hangdog did not call the resume inexact
    told     hangdog ended the job, or `resumes` in its status has `exact: false`
    afresh   the same results, but only because all the work was done again
    SILENT   other results, status 0, and nothing in the status says so
"""

import argparse
import collections
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import HANGDOG

LOOPS = Path(__file__).parents[1] / "tests" / "remedy" / "cases" / "loops"
NIGHT = ["run", "--dir", "hd", "--heal", "--resume", "--on-hang", "restart", "--stall-after", "20s"]
RUN_AGAIN = {"term", "termjob", "ctrlc"}


def strikes_of(program):
    found = re.search(r"^strikes: (.*)", program.read_text(), re.M)
    return found[1].split() if found else []


def run(command, folder, strike=""):
    folder.mkdir(exist_ok=True)
    variables = {"STRIKE": strike, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(LOOPS), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with (folder / "log").open("a") as log:
        job = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell ignores it.
        )
        (folder / "group").write_text(str(job.pid))
        try:
            return job.wait(300)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGKILL)
            return job.wait()


def results(folder):
    lines = re.findall(r"^RESULT (.*)", (folder / "log").read_text(errors="replace"), re.M)
    return {key: value for line in lines for key, value in json.loads(line).items()}


def outcome(program, strike, expected, folder):
    """Return how one fault has ended, and what differs."""
    command = [HANGDOG, *NIGHT, sys.executable, str(program)]
    for _ in range(1 + sum(each.partition("@")[0] in RUN_AGAIN for each in strike.split("+"))):
        status = run(command, folder, strike)
    assert any(folder.glob("struck-*")), f"{program.name} was never struck"
    said = subprocess.run([HANGDOG, "status", "--json", "hd"], cwd=folder, capture_output=True, text=True)
    resumes, got = json.loads(said.stdout)["resumes"], results(folder)
    differing = [f"{key} is {got.get(key)}, not {each}"[:100] for key, each in expected.items() if got.get(key) != each]
    if status or not all(each["exact"] for each in resumes):
        return "told", [text for each in resumes for text in each["differences"]] or [f"exit {status}"]
    return ("SILENT" if differing else "exact" if resumes else "afresh"), differing


def outcomes(program, folder):
    """Yield each of a program's faults, with how it has ended and what differs."""
    assert not run([sys.executable, str(program)], folder / "bare"), (folder / "bare" / "log").read_text()
    for number, strike in enumerate(strikes_of(program)):
        yield strike, *outcome(program, strike, results(folder / "bare"), folder / str(number))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", default=[LOOPS], type=lambda text: Path(text).resolve())
    parser.add_argument("--at-least", type=float, default=0.0, help="share of the faults that must be exact")
    options, counts = parser.parse_args(), collections.Counter()
    programs = [file for path in options.paths for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])]
    for program in filter(strikes_of, programs):
        with tempfile.TemporaryDirectory() as folder:
            for strike, kind, notes in outcomes(program, Path(folder)):
                counts[kind] += 1
                print(f"{kind:7} {program.stem:28} {strike:24} {'; '.join(notes)}", flush=True)
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("exact", "told", "afresh", "SILENT")))
    return 1 if not counts or counts["SILENT"] or counts["exact"] < options.at_least * counts.total() else 0


if __name__ == "__main__":
    sys.exit(main())
