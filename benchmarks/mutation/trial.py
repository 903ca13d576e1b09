"""Runs one mutant, and keeps what hangdog said of it."""

import json
import shutil
import time

import msgspec

from hangdog.diagnose import diagnose
from hangdog.model.evidence import decode_evidence
from tests.support.jobs import HANGDOG, Job, hangdog

from .catalogue import BY_NAME
from .mutator import Mutant
from .outcome import HELD_S, RESTING_S, Motion, outcome_of

STALL_AFTER_S = 10
REPORT_WITHIN_S = 30  # after the job is known to hang
TICK_S = 0.5
RECORD = "mutant.json"


class Trial(msgspec.Struct):
    mutant: Mutant
    outcome: str  # finished, crashed or hung
    attached: bool
    looks: list[str]  # the folders that hold evidence.json and report.json, in order
    seconds: float | None = None  # that the last `attach` took
    replicas_differ: bool | None = None  # known if it finished, under DDP on CPUs
    notices: list[str] = []  # their kinds


class Cancelled(Exception):
    pass


class Turn:
    """A mutant's claim on one of the `cores`, a semaphore. One that rests gives it up, so holding it costs no time."""

    def __init__(self, cores, cancelled):
        self.cores, self.cancelled, self.held = cores, cancelled, False

    def __enter__(self):
        while not self.cores.acquire(blocking=False):
            self.pause()
        self.held = True
        return self

    def __exit__(self, *_):
        self.give_up()

    def give_up(self):
        if self.held:
            self.held = False
            self.cores.release()

    def pause(self):
        if self.cancelled.wait(TICK_S):
            raise Cancelled


def follow(job, motion, turn, enough):
    """Returns when the job ends, or when `enough()`."""
    while job.process.poll() is None:
        motion.sample()
        if enough():
            return
        if motion.rests_for(RESTING_S):
            turn.give_up()
        turn.pause()


def run_watched(mutant, folder, turn, command, environment):
    flags = ["--dir", "watch", "--stall-after", f"{STALL_AFTER_S}s", "--on-hang", "report"]
    with Job(folder, [HANGDOG, "run", *flags, "--", *command], environment) as job:
        motion = Motion(job, ignored=job.process.pid)
        follow(job, motion, turn, lambda: motion.hangs)
        seen_at = time.time()

        def has_had_its_say():
            written = [(each / "report.json").stat().st_mtime for each in job.incidents()]
            return max(written, default=0) > seen_at - HELD_S or time.time() > seen_at + REPORT_WITHIN_S

        follow(job, motion, turn, lambda: motion.hangs and has_had_its_say())
        looks = [str(each.relative_to(folder)) for each in job.incidents()]
        return Trial(mutant, outcome_of(job.process.poll()), False, looks)


def attach(job, name):
    """The seconds that the command took."""
    look, started = job.folder / name, time.monotonic()
    look.mkdir()
    report = hangdog("attach", "--json", "--save", look / "evidence.json", job.process.pid).stdout
    if report:  # there is none if the job has just ended
        (look / "report.json").write_text(report)
    return time.monotonic() - started


def run_bare(mutant, folder, turn, command, environment):
    """Attaches when the job first prints, to see that it is not called hung too soon, and again if it hangs."""
    with Job(folder, command, environment) as job:
        motion = Motion(job)
        follow(job, motion, turn, lambda: job.stdout or motion.hangs)
        if job.process.poll() is None:
            attach(job, "early")
        follow(job, motion, turn, lambda: motion.hangs)
        seconds = attach(job, "late") if job.process.poll() is None else None
        looks = [name for name in ("early", "late") if (folder / name / "report.json").exists()]
        return Trial(mutant, outcome_of(job.process.poll()), True, looks, seconds)


def run(mutant, folder, turn, attached=False):
    """Runs the mutant in `folder`. The answer is written there only after the job is gone."""
    with turn:
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
        folder.mkdir()
        program = BY_NAME[mutant.program]
        root, arguments = program.lay_out(folder, mutant.installed)
        (root / mutant.file).write_text(mutant.source)
        command, environment = [*program.launcher(), *arguments], program.environment(folder, mutant.gpu)
        trial = (run_bare if attached else run_watched)(mutant, folder, turn, command, environment)
    statuses = (json.loads(each.read_text()) for each in folder.glob("watch/status/*.json"))
    trial.notices = [notice["kind"] for status in statuses for notice in status["notices"]]
    digests = [each.read_text() for each in folder.glob("replica-*.txt")]
    if trial.outcome == "finished" and len(digests) == program.ranks > 1:
        trial.replicas_differ = len(set(digests)) > 1
    for each in (folder / "out", *folder.glob("gpus-*")):
        shutil.rmtree(each, ignore_errors=True)
    (folder / RECORD).write_bytes(msgspec.json.encode(trial))
    return trial


def load(folder):
    return msgspec.json.decode((folder / RECORD).read_bytes(), type=Trial)


def reports(trial, folder, replay=False):
    """What hangdog said at each look; with `replay`, what it says today of the evidence that was kept."""

    def report(look):
        if replay:
            evidence = look / "evidence.json"
            return msgspec.to_builtins(diagnose(decode_evidence(evidence.read_bytes(), str(evidence))))
        return json.loads((look / "report.json").read_text())

    return [report(folder / look) for look in trial.looks]
