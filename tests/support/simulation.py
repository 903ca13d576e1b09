"""The real supervisor and its real threads, with a scripted job, node and diagnosis, on a clock that jumps."""

import heapq
import itertools
import json
import shutil
import signal
import threading
from math import inf
from pathlib import Path
from types import SimpleNamespace

from hangdog.deadline import BackgroundCall, is_cancelled
from hangdog.model.collectives import Group, Membership, Operation
from hangdog.model.evidence import FORMAT, Evidence, Snapshot
from hangdog.model.processes import Process
from hangdog.model.report import SCHEMA, Action, Finding, Report
from hangdog.report import html
from hangdog.supervise.detect import examiner, member
from hangdog.supervise.node import Pulse, TickResult
from hangdog.supervise.options import Options
from hangdog.supervise.recover.endings import TrainingEndings
from hangdog.supervise.recover.paused_trainers import SaveTrigger
from hangdog.supervise.recover.save_round import SaveOutcome
from hangdog.supervise.supervisor import Supervisor

GRADES = {"hung": {}, "likely": {"likely_hung": True}, "way-out": {"way_out": "Its parent has a time limit."}}


class FakeClock:
    """Time moves only when every call has returned or is in `block`."""

    def __init__(self):
        self.time = 0.0
        self._events, self._order = [], itertools.count()
        self._busy, self._settled = 0, threading.Semaphore(0)

    def now(self):
        return self.time

    def at(self, when, action):
        heapq.heappush(self._events, (when, next(self._order), action))

    def start(self, function, *args):
        self._busy += 1
        return BackgroundCall(function, *args, on_done=self._settled.release)

    def block(self, seconds):
        def resume():
            self._busy += 1
            gate.set()

        gate = threading.Event()
        self.at(self.time + seconds, resume)
        self._settled.release()
        gate.wait()

    def pause(self, seconds):
        if self._busy:
            self._settled.acquire()
            self._busy -= 1
        elif self._events and self._events[0][0] <= self.time + min(seconds, 1):
            self.time, _, action = heapq.heappop(self._events)
            action()
        else:
            self.time += min(seconds, 1)
            assert self.time < 10_000, "the supervisor never returned"


class FakeJob:
    command, pid, interactive = ("job",), 1, False

    def __init__(self, clock):
        self._clock = clock
        self.status, self.ended, self.stop_signal, self.terminated = None, False, None, False
        self.attempts, self.ends = [], []

    def start(self, probes, variables):
        self.status, self.ended = None, False
        self.attempts.append(variables)

    def exit(self, status):
        self.status, self.ended = status, True

    def terminate(self):
        self.stop_signal, self.terminated = signal.SIGTERM, True

    def end(self, pids, grace_s, gently, hung=(), meanwhile=None):
        self.ends.append(SimpleNamespace(time=self._clock.time, gently=gently, hung=bool(hung)))
        self.exit(self.status if self.ended else -signal.SIGTERM)
        return []


class FakeTrainers:
    """No process holds its ending, and a save exports a stored file."""

    def __init__(self, take):
        self._take = take

    def endings(self):
        return TrainingEndings()

    def has_failure(self):
        return False

    def notices(self):
        return []

    def state_size(self):
        return None

    def trigger(self, root, is_quiet):
        return SaveTrigger.NONE

    def has_unsaved_work(self, root, wake_suspended):
        return False

    def checkpoint_since_save(self):
        return 0

    def save(self, root, export_file, is_moving, wake_suspended, lost):
        self._take("rescue")
        shutil.copy(Path(__file__).parents[1] / "formats" / "1" / "rescued.pt", export_file)
        return SaveOutcome(Action("rescue", True, "saved"), is_ours=True)

    def release(self, is_final, until_term=False):
        pass


class FakeNode:
    def __init__(self, world):
        self._world, self._attempt, self._inside = world, len(world.job.attempts), False
        self._count, self._quiet_from = 0, world.clock.time
        self.paused_trainers = FakeTrainers(self._take)
        self.probes = SimpleNamespace(folder=world.folder / "probes", pages={}, departed=[])

    def _take(self, name):
        """As long as the script says. Notes the call, and whether it overlapped another or was called off."""
        world = self._world
        world.overlaps += [name] if self._inside else []
        self._inside, began = True, world.clock.time
        if seconds := world.slow.pop(name, 0):
            world.clock.block(seconds)
        world.calls.append(SimpleNamespace(name=name, attempt=self._attempt, began=began, cancelled=is_cancelled()))
        self._inside = False

    def poll(self):
        self._take("poll")
        if self._world.is_moving(self._attempt):
            self._count, self._quiet_from = self._count + 1, self._world.clock.time
        return Pulse(self._count, self._count, trainers=[1])

    def tick(self, sample):
        return self.poll(), TickResult()

    def watch_work(self, limit_s):
        pass

    def someone_sleeps(self):
        return not self._world.is_moving(self._attempt)

    def look(self, thorough, stalled):
        world, began = self._world, self._world.clock.time
        self._take("look")
        pending = (Operation(1, "all_reduce", on_gpu=world.on_gpu, age_s=began - self._quiet_from),)
        pending = () if world.job.ended else pending
        process = Process(1, "node", rank=0, memberships=(Membership("0", pending=pending),))
        snapshot = Snapshot(began, (process,), {"0": Group((0,), timeout_s=world.timeout_s)})
        return Evidence(FORMAT, "run", (snapshot,)), None

    def heal(self, evidence):
        self._take("heal")
        return [Action("heal", False, "no loader")]

    def interrupt_tests(self):
        return []

    def shared_memory(self):
        return set()

    def clear_leaks(self, used):
        self._take("clear_leaks")

    def close(self):
        self._take("close")

    def pids(self):
        return []


class World:
    """The first attempt steps until second 5, and is then quiet until `moves_again`. Later ones always step."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.clock = folder, FakeClock()
        self.job = FakeJob(self.clock)
        self.grade, self.timeout_s, self.moves_again = None, None, inf
        self.works_until, self.on_gpu = 0.0, False
        self.slow, self.calls, self.overlaps = {}, [], []
        monkeypatch.setattr(examiner, "diagnose", self.diagnose)
        monkeypatch.setattr(member, "diagnose", self.diagnose)
        monkeypatch.setattr(html, "render", lambda *_: "")

    def is_moving(self, attempt):
        return attempt > 0 or not 5 < self.clock.time < self.moves_again

    def diagnose(self, evidence, two_looks=True):
        worked_s = 0.0 if self.clock.time < self.works_until else None
        if not (self.grade or evidence.overdue or evidence.exit_status):
            return Report(SCHEMA, "healthy", worked_s=worked_s)
        verdict, findings = "hung" if self.grade == "hung" else "stalled", [Finding("lock-cycle", "It waits.")]
        fields = GRADES.get(self.grade, {})
        return Report(SCHEMA, verdict, findings, quiet_s=evidence.quiet_s, worked_s=worked_s, **fields)

    def at(self, when, action, *args):
        self.clock.at(when, lambda: action(*args))

    def run(self, **options):
        options = Options(dir=self.folder / "watch", **options)
        status = Supervisor(options, self.job, self.clock, lambda *_: FakeNode(self)).run()
        assert self.overlaps == []
        return status

    def stored(self, name="report.json"):
        files = sorted(self.folder.glob(f"watch/incidents/*/{name}"), key=lambda file: int(file.parent.name))
        return [json.loads(file.read_text()) for file in files]

    def story(self):
        """The verdict and the actions of each incident."""
        return [
            (report["verdict"], *(("" if each["done"] else "no ") + each["kind"] for each in report["actions"]))
            for report in self.stored()
        ]

    def called(self, name):
        return [call for call in self.calls if call.name == name]
