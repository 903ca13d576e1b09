"""Small programs that wait, and looks at them."""

import contextlib
import os
import textwrap
import time

from hangdog.collect.kernel import procfs
from hangdog.collect.look import JobReader
from hangdog.collect.probe_client.injection import injecting, probe_folder
from hangdog.diagnose import diagnose
from hangdog.model.evidence import FORMAT, Evidence
from tests.support.jobs import Job, write_script

PRELUDE = """\
import asyncio, concurrent.futures as futures, fcntl, multiprocessing, os, queue, re, signal, socket, struct
import subprocess, sys, threading, time
mp = multiprocessing.get_context("fork")
def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread
def heartbeat():
    while True:
        time.sleep(0.05)
def ready():
    os.write(1, b"ready")
"""


@contextlib.contextmanager
def examined(folder, interpreter, source, prelude="start(heartbeat)\n", describe_calls=False):
    """Yields a function that takes two looks at the program and diagnoses them."""
    script = write_script(folder, PRELUDE + prelude + textwrap.dedent(source))
    with probe_folder() as probes, Job(folder, [interpreter, script], injecting(probes, {})) as job:
        reader = JobReader("node", probes, time.time(), outside=procfs.channels(os.getpid()))

        def examine():
            assert job.process.poll() is None, job.stderr
            pids = [job.process.pid, *procfs.descendants(job.process.pid)]
            looks = (reader.look(pids), reader.look(pids, thorough=True))
            for look in looks if describe_calls else ():
                reader.describe_calls(look, thorough=look is looks[-1])
            return diagnose(Evidence(FORMAT, "run", looks, sources=reader.sources(looks), quiet_s=5, overdue=True))

        job.wait_for_output("ready")
        yield examine


def settled(examine):
    """The report once two in a row agree, so that the program has come to rest."""
    report = examine()
    for _ in range(10):
        before, report = report, examine()
        if (before.verdict, before.likely_hung, before.positions) == (
            report.verdict,
            report.likely_hung,
            report.positions,
        ):
            break
    return report
