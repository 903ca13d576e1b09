"""Runs scenarios from programs/ as real processes under the probe, and plays the supervisor's part by hand."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from hangdog.collect.look import JobReader
from hangdog.collect.probe_client.injection import injecting, probe_folder
from hangdog.model.evidence import FORMAT, Evidence
from hangdog.supervise.recover import healing
from hangdog.supervise.recover.paused_trainers import PausedTrainers
from tests.support.jobs import wait_for

PROGRAMS = Path(__file__).with_name("programs")


@contextlib.contextmanager
def host(wanted, variables=(), imports=()):
    with probe_folder(wanted) as probes:
        command = [sys.executable, PROGRAMS / "host.py", *imports]
        environment = injecting(probes, os.environ | dict(variables))
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield probes, process


class Lab:
    def __init__(self, hosted, folder):
        self.probes, self._host = hosted
        self.folder = folder
        self.pids = []

    def start(self, scenario, **options):
        self.probes.refresh()  # as a supervisor would have, so that pages depart in the order of their processes
        request = {"scenario": scenario, "options": options, "folder": str(self.folder)}
        self._host.stdin.write(json.dumps(request).encode() + b"\n")
        self._host.stdin.flush()
        self.pids.append(int(self._host.stdout.readline()))
        return self.pids[-1]

    def ended(self, pid):
        path = self.folder / f"{pid}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def result(self, pid):
        outcome = wait_for(lambda: self.ended(pid) or ((why := self.all_notes(pid).get("halted")) and {"error": why}))
        assert "error" not in outcome, outcome["error"]
        return outcome["result"]

    def all_notes(self, pid):
        self.probes.refresh()
        pages = (*self.probes.departed, *self.probes.pages.values())
        return next((page.notes for page in pages if page.pid == pid), {})

    def run(self, scenario, **options):
        return self.result(self.start(scenario, **options))

    def output(self, pid):
        return (self.folder / f"{pid}.log").read_text()

    def await_file(self, name):
        def appeared():
            errors = [outcome["error"] for pid in self.pids if "error" in (outcome := self.ended(pid) or {})]
            assert not errors, errors[0]
            return (self.folder / name).exists()

        wait_for(appeared)

    def evidence(self):
        """A look at a job that has been quiet for too long."""
        pids = []
        for pid in self.pids:
            with contextlib.suppress(psutil.NoSuchProcess):
                pids += [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
        reader = JobReader("node", self.probes, time.time(), ())
        snapshots = (reader.look(pids),)
        return Evidence(FORMAT, "run", snapshots, sources=reader.sources(snapshots), overdue=True)

    def heal(self):
        return wait_for(lambda: healing.heal(self.probes, self.evidence()))

    def rescue(self, is_moving=False, has_time=True):
        """Have the ranks save their state, and leave them alive. Without time, frozen weights are left out."""
        paths = self.folder / "state", self.folder / "rescued.pt"
        outcome = PausedTrainers(self.probes).save(*paths, is_moving=is_moving, wake_suspended=False)
        if has_time:
            assert not outcome.finish()
        return outcome.action

    def save(self, is_moving=False, has_time=True):
        """Have the ranks save their state, and then end them all."""
        action = self.rescue(is_moving, has_time)
        self.close()
        return action

    def said(self, pid):
        self.probes.refresh()
        pages = (*self.probes.departed, *self.probes.pages.values())
        notes = next(page.notes for page in pages if page.pid == pid)
        return " ".join(text for text, _ in notes.get("said", ()))

    def notes(self, pid):
        self.probes.refresh()
        return self.probes.pages[pid].notes.get("remedies", [])

    def close(self):
        for pid in self.pids:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        wait_for(lambda: not any(map(psutil.pid_exists, self.pids)))
