"""Runs a script with the probe but no supervisor, so that a test decides when to look at it."""

import contextlib
import os
import subprocess
import time

import pytest

from hangdog.collect.kernel import procfs
from hangdog.collect.look import JobReader
from hangdog.collect.probe_client.injection import injecting
from tests.support.jobs import PATIENCE_S, write_script
from tests.support.pythons import SUPPORTED, python

every_python = pytest.mark.parametrize("version", SUPPORTED)
may_trace = pytest.mark.skipif(
    os.getuid() and (procfs.read("/proc/sys/kernel/yama/ptrace_scope") or "0").strip() != "0",
    reason="Yama lets only root read another process",
)


def run(probes, command, variables=None, **options):
    environment = injecting(probes, os.environ | (variables or {}))
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S, **options)


def compare(probes, version, source, tmp_path, *flags):
    """The same script, bare and probed."""
    command = [python(version), *flags, write_script(tmp_path, source)]
    bare = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S)
    probed = run(probes, command, cwd=tmp_path)
    assert (probed.returncode, probed.stdout, probed.stderr) == (bare.returncode, bare.stdout, bare.stderr)
    return probed


@contextlib.contextmanager
def started(probes, folder, source, version="3.11", interpreter=None):
    """The running script, once it has printed an empty line. It has pipes for its input and output."""
    command = [interpreter or python(version), "-u", write_script(folder, source)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=injecting(probes, os.environ), **pipes) as process:
        try:
            assert process.stdout.readline() == "\n"
            yield process
        finally:
            process.kill()


def look(probes, *pids):
    return JobReader("node", probes, time.time(), outside=()).look(pids, thorough=True)
