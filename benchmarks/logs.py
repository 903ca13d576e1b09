"""Time and peak memory of reading large logs: python benchmarks/logs.py [--megabytes N] [SHAPE...]"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLES = Path(__file__).parent.parent / "tests/logs/samples"
ENDING = (SAMPLES / "nccl_watchdog_2.txt").read_bytes()


def training(rng):
    line = "2026-03-04 02:10:41 [rank {}] step {} loss {:.4f} lr 3e-4 grad_norm {:.3f} 41.2k tok/s\n"
    return "".join(line.format(n % 4, n, rng.random(), rng.random()) for n in range(40_000)).encode()


def bars(rng):
    bar = "\r\x1b[32mTrain:  31%|███       | {}/99999 [2:12:36<4:55:06, 13.00it/s, loss={:.3f}]\x1b[0m"
    return "".join(bar.format(n, rng.random()) for n in range(40_000)).encode()


def every_format(_):
    return b"".join(path.read_bytes() for path in sorted(SAMPLES.glob("*.txt")))


SHAPES = {
    "training": training,
    "bars": bars,
    "watchdog": lambda _: ENDING,
    "every-format": every_format,
    "one-line": lambda rng: training(rng).replace(b"\n", b" "),
    "one-line-every-format": lambda rng: every_format(rng).replace(b"\n", b" "),
}


def read(path):
    from hangdog.collect.logs import read_logs

    start, cpu = time.perf_counter(), time.process_time()
    evidence = read_logs([path], lambda done, total: None)
    wall, cpu = time.perf_counter() - start, time.process_time() - cpu
    last = next(process for process in evidence.snapshots[-1].processes if process.rank == 4)
    assert last.memberships[0].issued == 329203, "the end of the log was not read"
    print(f"{wall:6.1f} s {cpu:6.1f} s of CPU {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:5.0f} MiB")


def scattered(ranks):
    """Times the diagnosis of a log in which each rank has timed out under a number of its own."""
    from hangdog.collect.logs import read_logs
    from hangdog.diagnose import diagnose

    line = (
        "[rank{0}]:[E ProcessGroupNCCL.cpp:1] [Rank {0}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        "{1}, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600011 milliseconds\n"
    )
    with tempfile.NamedTemporaryFile("w") as log:
        log.writelines(line.format(rank, 100 + rank) for rank in range(ranks))
        log.flush()
        start, cpu = time.perf_counter(), time.process_time()
        report = diagnose(read_logs([log.name], lambda done, total: None))
    assert report.verdict == "crashed"
    print(f"{ranks} ranks apart: {time.perf_counter() - start:.1f} s, {time.process_time() - cpu:.1f} s of CPU")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument(
        "--scattered", type=int, metavar="RANKS", help="time that many ranks in different calls instead"
    )
    parser.add_argument("--read", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.read:
        read(options.read)
        return
    if options.scattered:
        scattered(options.scattered)
        return
    for shape in options.shapes:
        piece = SHAPES[shape](random.Random(0))
        with tempfile.NamedTemporaryFile() as log:
            while log.tell() < options.megabytes * 10**6:
                log.write(piece)
            log.write(b"\n" + ENDING)
            log.flush()
            print(f"{shape:22}", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--read", log.name], check=True)


if __name__ == "__main__":
    main()
