"""Runs a command on stand-in GPUs, with this Python's programs first on its PATH."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from . import build, environment


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.standin_gpu", description=__doc__)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    command = parser.parse_args().command
    if not command:
        parser.error("give a command")
    if not build.has_cuda_torch():
        parser.error(f"{sys.executable} has no CUDA build of torch; `make newest` installs one")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(command, env=os.environ | environment(folder) | {"PATH": path})
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
