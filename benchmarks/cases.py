"""Runs the jobs in tests/cases under hangdog and scores the reports. It lists their notices too.

python -m benchmarks.cases [--record] [--attach | --unprivileged] [--gpu] [--jobs N] [--python PYTHON] [PATH...]
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import cases
from tests.support.standin_gpu import porting

RECORDING_STALL_S = 4  # a healthy job leaves evidence only if its pause is called a stall


def chosen(paths):
    return [cases.load(file) for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]


def score(case, record=False, run=cases.run, gpu=False, **options):
    folder = Path(tempfile.mkdtemp(prefix="case-"))
    if gpu:
        options["env"] = porting.environment(case, folder, options["python"])
    if record and case.healthy and run is not cases.attach:
        options["stall_after_s"] = RECORDING_STALL_S
    outcome = run(case, folder, **options)
    if record and outcome.incident:
        into = cases.RECORDED_BY_ATTACH if run is cases.attach else cases.RECORDED
        cases.record(case, folder, outcome.incident, options["python"], into)
    verdict = outcome.report["verdict"] if outcome.report else "-"
    verdict = "likely" if outcome.report and outcome.report["likely_hung"] else verdict
    took = "" if outcome.seconds is None else f"{outcome.seconds:.1f} s"
    detail = f"{'; '.join(outcome.faults)} (kept in {folder})" if outcome.faults else ""
    print(f"{'FAIL' if outcome.faults else 'ok':4} {case.name:52} {verdict:8} {took:>7}  {detail}", flush=True)
    for status in folder.glob("*/status/*.json"):
        for notice in json.loads(status.read_text())["notices"]:
            print(f"     {case.name} got the notice {notice['kind']}: {notice['summary']}", flush=True)
    if not outcome.faults:
        shutil.rmtree(folder)
    return outcome


def summarise(results):
    """Faulty cases right, of how many; healthy cases wrong, of how many; the median seconds to a proof."""
    faulty = [outcome for case, outcome in results if not case.healthy]
    healthy = [outcome for case, outcome in results if case.healthy]
    proofs = [each.seconds for each in faulty if each.seconds and each.report["verdict"] == "hung"]
    right, wrong = sum(not each.faults for each in faulty), sum(bool(each.faults) for each in healthy)
    return right, len(faulty), wrong, len(healthy), statistics.median(proofs) if proofs else float("nan")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[cases.CASES])
    mode = parser.add_mutually_exclusive_group()
    parser.add_argument("--record", action="store_true", help="store each job's evidence for the tests to replay")
    mode.add_argument("--attach", action="store_true", help="start each job bare, and attach to it")
    parser.add_argument("--jobs", type=int, default=1, help="how many to run at once")
    parser.add_argument("--python", default=sys.executable, help="the jobs' Python, which may have another torch")
    mode.add_argument("--unprivileged", action="store_true", help="deny ptrace, and run as an ordinary user")
    parser.add_argument("--gpu", action="store_true", help="run the jobs that have ranks, under NCCL on stand-in GPUs")
    args = parser.parse_args()
    options = {"python": args.python, "run": cases.attach if args.attach else cases.run, "gpu": args.gpu}
    options |= {"prefix": cases.UNPRIVILEGED} if args.unprivileged else {}
    work = chosen(args.paths)
    if args.gpu:
        work = [porting.ported(case) for case in work if porting.can_port(case)]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(zip(work, pool.map(lambda case: score(case, args.record, **options), work), strict=True))
    right, faulty, wrong, healthy, median = summarise(results)
    speed = "" if args.attach else f", median proof {median:.1f} s"
    print(f"{right}/{faulty} faulty cases right, {wrong}/{healthy} healthy cases wrong{speed}")
    return int(right < faulty or wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
