"""Run by `hangdog.pth` in a Ray worker whose driver is watched: finds this node's agent, or starts it.

The workers of a job meet at an abstract Unix socket that is named after the job's key. The first to bind it hands it
to the agent, which tells each caller where the probe is.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys

from ._boot import sitecustomize

VARIABLE = "HANGDOG_OUTPOST"
START_S = 20  # Ray gives a worker a minute to register


def join() -> None:
    """Set this Ray worker up to be watched by its node's hangdog agent, started if need be. It never raises."""
    inherited = os.environ.get(sitecustomize.FOLDER_VARIABLE, "")
    is_watched = os.path.isdir(inherited) and sitecustomize.is_private(os.path.dirname(inherited))
    if is_watched or os.environ.get("HANGDOG_DISABLE") or sys.flags.ignore_environment:
        return
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        key = os.environ[VARIABLE]
        address = f"\0hangdog-ray-{key}"
        _start_unless_there(address, key)
        if folder := _ask(address):
            os.environ[sitecustomize.FOLDER_VARIABLE] = folder
            sys.path.insert(0, sitecustomize.HERE)


def _start_unless_there(address: str, key: str) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:
            return
        listener.listen(socket.SOMAXCONN)
        subprocess.run(
            [sys.executable, "-c", _AGENT, key],
            env={name: value for name, value in os.environ.items() if name != VARIABLE},
            cwd="/",
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            timeout=START_S,
        )


# It forks first, so that it is no child of the worker, which Ray would end with it.
_AGENT = "import os; os.fork() and os._exit(0); from hangdog.supervise.ray.agent import main; main()"


def _ask(address: str) -> str:
    """Ask this node's hangdog agent for the folder of its monitoring code; "" if another user has the socket."""
    with socket.socket(socket.AF_UNIX) as caller:
        caller.settimeout(START_S)
        caller.connect(address)
        _, user, _ = struct.unpack("3i", caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return os.fsdecode(caller.recv(4096)) if user == os.geteuid() else ""
