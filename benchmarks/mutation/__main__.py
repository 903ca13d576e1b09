"""Plants faults in healthy training programs, runs the mutants, and scores hangdog's reports (docs/benchmarks.md)."""

import argparse
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.trainers import install

from . import traces, trial
from .catalogue import BY_NAME, PROGRAMS, TRAINERS
from .faults import FAULTS
from .mutator import draw, healthy, mutant
from .score import Score, summary

RESTING_PER_JOB = 4  # how many mutants may be held beside each that computes


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutation", description=__doc__)
    parser.add_argument("--trainers", action="store_true", help="install trainers from PyPI, and mutate those")
    parser.add_argument("--healthy", action="store_true", help="run each program once, with nothing planted")
    parser.add_argument("--gpu", action="store_true", help="with --healthy or --trace: on the stand-in GPUs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30, help="how many mutants to draw (default: 30)")
    parser.add_argument("--only", type=int, nargs="+", metavar="NUMBER", help="draw the mutants with these numbers")
    parser.add_argument("--program", choices=BY_NAME, nargs="+", default=BY_NAME, help="leave out the others")
    parser.add_argument("--fault", choices=FAULTS, nargs="+", default=FAULTS, help="leave out the others")
    parser.add_argument("--jobs", type=int, default=1, help="how many mutants may compute at once")
    parser.add_argument("--attach", action="store_true", help="start each mutant bare, and score `hangdog attach`")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--keep", type=Path, metavar="DIR", help="keep sources and evidence; run none that DIR has")
    mode.add_argument("--replay", type=Path, metavar="DIR", help="diagnose and score what was kept, running nothing")
    mode.add_argument("--table", type=Path, metavar="DIR", help="score the reports that were kept, running nothing")
    mode.add_argument("--trace", action="store_true", help="trace the healthy programs again, after changing one")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if args.gpu and not (args.trainers and (args.healthy or args.trace)):
        parser.error("--gpu needs --trainers, and --healthy or --trace. A mutant's seed says where it runs")
    if args.trainers and args.attach:
        parser.error("--attach cannot read the rank of a trainer's forked processes")
    args.programs = TRAINERS if args.trainers else PROGRAMS
    return args


def installed(args):
    for program in (each for name, each in args.programs.items() if name in args.program):
        if program.is_installed:
            yield program
        else:
            print(f"leaving out {program.name}: {program.needs} is not installed", file=sys.stderr)


def told(score):
    print(score, flush=True)
    return score


def replay(args):
    root = args.replay or args.table
    kept = {record.parent: trial.load(record.parent) for record in sorted(root.glob(f"*/{trial.RECORD}"))}
    if not kept:
        raise SystemExit(f"{root} holds no mutants: fill it with --keep")
    return [
        told(Score(each, trial.reports(each, folder, replay=bool(args.replay))))
        for folder, each in kept.items()
        if each.mutant.program in args.program and each.mutant.fault in (*args.fault, "none")
    ]


def chosen(args):
    programs = list(installed(args))
    if args.healthy:
        return [healthy(each, args.gpu) for each in programs]
    numbers = (each for each in args.only or range(args.count) if draw(args.seed, each, args.programs)[1] in programs)
    return [each for number in numbers if (each := mutant(args.seed, number, args.programs)).fault in args.fault]


def run_all(args, root):
    cores, cancelled = threading.Semaphore(args.jobs), threading.Event()

    def score(each):
        folder = root / f"{each.name}{'-attach' if args.attach else ''}"
        if not (folder / trial.RECORD).exists():
            trial.run(each, folder, trial.Turn(cores, cancelled), args.attach)
        result = trial.load(folder)
        return told(Score(result, trial.reports(result, folder)))

    root.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs * (1 + RESTING_PER_JOB)) as pool:
        try:
            return list(pool.map(score, chosen(args)))
        finally:
            cancelled.set()


def main():
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the mutants are ended too
    is_kept = args.replay or args.table
    if args.trainers and not is_kept:
        install()
    if args.trace:
        for program in installed(args):
            traces.store(program, args.gpu)
        return 0
    with tempfile.TemporaryDirectory(prefix="mutants-") as scratch:
        scores = replay(args) if is_kept else run_all(args, (args.keep or Path(scratch)).absolute())
    print(f"\n{summary(scores)}")
    return int(any(each.false_alarm for each in scores))


if __name__ == "__main__":
    sys.exit(main())
