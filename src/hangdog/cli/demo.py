"""Implements `hangdog demo`, which runs a job that really hangs."""

import argparse
import importlib.util
import os
import shlex
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from ..model.base import UsageError
from ..runfolder.stored import incidents_in
from ..supervise.options import Options
from ..supervise.process.job import ChildJob, end_like
from ..supervise.supervisor import WE_ENDED_IT, Supervisor

# name: the number of ranks under torchrun, and whether it needs torch
DEMOS = {
    "uneven-data": (3, True),
    "rank-zero-only": (2, True),
    "forked-lock": (0, True),
    "dead-worker": (0, False),
}


def configure(parser: argparse.ArgumentParser) -> None:
    text = f"{', '.join(DEMOS)} (default: the first; without torch, the last)"
    parser.add_argument("name", nargs="?", choices=DEMOS, metavar="NAME", help=text)


def execute(args: argparse.Namespace) -> int:
    have_torch = importlib.util.find_spec("torch") is not None
    name = args.name or next(name for name, (_, needs_torch) in DEMOS.items() if have_torch or not needs_torch)
    ranks, needs_torch = DEMOS[name]
    if needs_torch and not have_torch:
        raise UsageError(f"the {name} demo needs torch installed beside hangdog; `hangdog demo dead-worker` does not")

    folder = Path(tempfile.mkdtemp(prefix="hangdog-demo-"))
    script = shutil.copy(Path(__file__).with_name("demos") / f"{name.replace('-', '_')}.py", folder / "train.py")
    shown = ["torchrun", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    print("$ hangdog run --on-hang kill --", shlex.join([*shown, str(script)]), flush=True)
    launcher = ["-m", "torch.distributed.run", *shown[1:], f"--master-port={_free_port()}"] if ranks else []
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or torchrun prints a notice that it has set this
    status = Supervisor(Options(dir=folder, on_hang="kill"), ChildJob([sys.executable, *launcher, str(script)])).run()
    if status != WE_ENDED_IT:
        return end_like(status)
    print("\nThe job was ended. To read the diagnosis again: hangdog explain", incidents_in(folder)[-1])
    return 0


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
