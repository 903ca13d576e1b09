"""Runs CPython's own tests of concurrency bare and watched, and prints those whose results differ.

python -m benchmarks.cpython [--python PYTHON] [MODULE...]

That Python needs its `test` package. hangdog is told that a second of quiet is a stall, so it looks at the tests all
the time. A test that differs is run twice more on each side, and counts as flaky if the two sides ever agree.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from tests.support.jobs import HANGDOG

MODULES = [
    *("test_thread", "test_threading", "test_threading_local", "test_threadsignals", "test_queue"),
    *("test_subprocess", "test_fork1", "test_signal", "test_faulthandler", "test_concurrent_futures"),
    *(f"test_multiprocessing_{each}" for each in ("fork", "forkserver", "spawn", "main_handling")),
]
WATCHED = [HANGDOG, "run", "--dir", "watch", "--stall-after", "1s", "--"]
RETRIES = 2
MODULE_S = 1200


def run(python, module, prefix=(), only=()):
    """Each test's outcome by its id, and the reports that hangdog made meanwhile."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        matches = [f"--match={name}" for name in only]
        command = [*prefix, python, "-m", "test", f"--timeout={MODULE_S}", f"--junit-xml={folder}/out.xml", *matches]
        subprocess.run(
            [*command, module],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
        )
        cases = ElementTree.parse(folder / "out.xml").iter("testcase") if (folder / "out.xml").exists() else ()
        reports = [json.loads(file.read_text()) for file in folder.glob("watch/incidents/*/report.json")]
        outcomes = {}
        for case in cases:
            name = case.get("name").partition(" ")[0]  # without a subtest's parameters
            if outcomes.get(name) != "failed":
                outcomes[name] = outcome(case)
        return outcomes, reports


def outcome(case):
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def differing(bare, watched):
    return sorted(name for name in bare.keys() | watched.keys() if bare.get(name) != watched.get(name))


def compare(python, module):
    """Prints what differs in one module, and gives the counts."""
    bare, _ = run(python, module)
    if not any(name.startswith("test.") for name in bare):
        print(f"{module}: this Python does not have it", flush=True)
        return Counter(missing=1)
    watched, reports = run(python, module, WATCHED)
    first = lasting = differing(bare, watched)
    for _ in range(RETRIES):
        if lasting and watched:  # without any result, the watched run died, which no retry may hide
            again = run(python, module, only=lasting)[0], run(python, module, WATCHED, lasting)[0]
            lasting = [name for name in lasting if name not in again[0] or again[0][name] != again[1].get(name)]
    hangs = [report for report in reports if report["verdict"] == "hung" or report.get("likely_hung")]
    print(f"{module}: {len(bare)} tests, {len(lasting)} differ, {len(reports)} incidents", flush=True)
    for name in first:
        sides = f"{bare.get(name, 'not run')} bare, {watched.get(name, 'not run')} watched"
        print(f"  {'differs' if name in lasting else 'flaky':8} {name}: {sides}", flush=True)
    for report in hangs:
        finding = report["findings"][0]
        print(f"  {'hung' if report['verdict'] == 'hung' else 'likely':8} {finding['summary']} {finding['locations']}")
    hung = sum(report["verdict"] == "hung" for report in hangs)
    return Counter(
        tests=len(bare), differ=len(lasting), flaky=len(first) - len(lasting), hung=hung, likely=len(hangs) - hung
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument("--python", default=sys.executable, help="the Python whose tests are run")
    args = parser.parse_args()
    totals = sum((compare(args.python, module) for module in args.modules), Counter())
    print(
        f"{totals['tests']} tests: {totals['differ']} differ, {totals['flaky']} flaky; {totals['hung']} reports of "
        f"hung, {totals['likely']} of likely hung; {totals['missing']} modules missing"
    )
    return int(any(totals[each] for each in ("differ", "hung", "missing")))


if __name__ == "__main__":
    sys.exit(main())
