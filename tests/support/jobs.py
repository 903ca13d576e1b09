"""Runs real jobs under the real `hangdog` command."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
HANGDOG = str(BIN / "hangdog")
PATIENCE_S = 120  # for a loaded machine; a passing test never waits this long


def wait_for(condition, what="the condition", seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, script="train.py", python=sys.executable):
    port = f"--master-port={free_port()}"
    return [
        str(Path(python).with_name("torchrun")),
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        port,
        script,
    ]


def deepspeed(ranks, script="train.py", python=sys.executable):
    options = [f"--num_gpus={ranks}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    on_cpu = ["env", f"LOCAL_SIZE={ranks}", "DS_ACCELERATOR=cpu"]
    return [*on_cpu, str(Path(python).with_name("deepspeed")), *options, script]


def write_script(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source).lstrip("\n"))
    return name


def script_command(folder, source, ranks=0, python=sys.executable, launcher=torchrun):
    """Writes train.py, and returns `python train.py`, or the launcher with so many ranks."""
    script = write_script(folder, source)
    return launcher(ranks, python=python) if ranks else [python, script]


def hangdog(*args, **options):
    """Run a command that ends by itself."""
    return subprocess.run([HANGDOG, *map(str, args)], capture_output=True, text=True, timeout=PATIENCE_S, **options)


class Job:
    """A command running in `folder`. Leaving the `with` block kills whatever it started."""

    def __init__(self, folder, command, env=None, **popen):
        self.folder = folder
        self._mark = f"{folder}-{time.monotonic_ns()}"
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        environment = os.environ | loopback | {"TEST_JOB": self._mark} | (env or {})
        with open(folder / "stdout.txt", "w") as out, open(folder / "stderr.txt", "w") as err:
            options = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err, "start_new_session": True} | popen
            self.process = subprocess.Popen(command, cwd=folder, env=environment, **options)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        while survivors := self.survivors():
            for process in survivors:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()
        if failure:
            print(self.stdout[-3000:], self.stderr[-6000:], sep="\n")

    @property
    def stdout(self):
        return (self.folder / "stdout.txt").read_text(errors="replace")

    @property
    def stderr(self):
        return (self.folder / "stderr.txt").read_text(errors="replace")

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def wait_for_output(self, text):
        wait_for(lambda: text in self.stdout + self.stderr, repr(text))

    def incidents(self):
        reports = self.folder.glob("watch/incidents/*/report.json")
        return sorted((path.parent for path in reports), key=lambda path: int(path.name))

    def reports(self):
        return [json.loads((incident / "report.json").read_text()) for incident in self.incidents()]

    def wait_for_report(self, verdict):
        def found():
            ended = self.process.poll() is not None
            report = next((each for each in self.reports() if each["verdict"] == verdict), None)
            assert report or not ended, f"the job ended without a {verdict} report"
            return report

        return wait_for(found, f"a {verdict} report")

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self._mark:
                    found.append(process)
        return found


def watched(folder, source, *flags, ranks=0, python=sys.executable, prefix=(), launcher=torchrun, **options):
    """The script under `hangdog run FLAGS`. Incidents go to folder/watch."""
    command = script_command(folder, source, ranks, python, launcher)
    return Job(folder, [*prefix, HANGDOG, "run", "--dir", "watch", *flags, "--", *command], **options)
