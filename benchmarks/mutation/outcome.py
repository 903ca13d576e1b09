"""Whether a job finished, crashed or hangs, by its exit status, its output and the kernel's accounts alone."""

import contextlib
import time
from pathlib import Path

# A thread is at work if it wants a core for the first share of the time, and has one for the second. On a crowded
# machine, one that only polls also queues a lot.
WANTS, HAS = 0.15, 0.01
EAGER = 0.5  # so is one that is found runnable, or waiting for the disk, for this share of the time
LISTED_EVERY = 4  # samples, since to list the processes of the machine is costly
NEW = (0, 0, 0)
RESTING_S = 3
HELD_S = 10  # no healthy program rests for more than a second
ENDLESS_CPU_S = 60  # no thread of a healthy program uses a third of this


class Motion:
    """Follows a job, leaving out the process `ignored`."""

    def __init__(self, job, ignored=None):
        self.job, self.ignored = job, ignored
        self.processes = []
        self.samples = []  # of the time, the size of the output, and by thread the seconds run, queued and eager

    def sample(self):
        threads, now = {}, time.monotonic()
        then, _, before = self.samples[-1] if self.samples else (now, 0, {})
        if len(self.samples) % LISTED_EVERY == 0:
            self.processes = self.job.survivors()
        for process in self.processes:
            with contextlib.suppress(OSError):  # it has just ended
                for thread in Path(f"/proc/{process.pid}/task").iterdir() if process.pid != self.ignored else ():
                    ran, queued = (int(ns) / 1e9 for ns in (thread / "schedstat").read_text().split()[:2])
                    is_eager = (thread / "stat").read_text().rpartition(") ")[2][0] in "RD"
                    threads[thread.name] = ran, queued, before.get(thread.name, NEW)[2] + is_eager * (now - then)
        self.samples.append((now, (self.job.folder / "stdout.txt").stat().st_size, threads))

    def rests_for(self, seconds):
        """Whether it has printed nothing and done next to nothing for so long. A starved job does not rest."""
        now, output, threads = self.samples[-1]
        for then, earlier_output, earlier in reversed(self.samples):
            if now - then >= seconds:
                work = [worked(earlier.get(thread, NEW), times, now - then) for thread, times in threads.items()]
                return bool(threads) and output == earlier_output and not any(work)
        return False

    @property
    def hangs(self):
        spins = any(ran > ENDLESS_CPU_S for ran, *_ in self.samples[-1][2].values())
        return spins or (self.rests_for(RESTING_S) and self.rests_for(HELD_S))


def worked(before, after, seconds):
    ran, queued, eager = (now - then for then, now in zip(before, after, strict=True))
    return eager > EAGER * seconds or (ran + queued > WANTS * seconds and ran > HAS * seconds)


def outcome_of(status):
    return {None: "hung", 0: "finished"}.get(status, "crashed")
