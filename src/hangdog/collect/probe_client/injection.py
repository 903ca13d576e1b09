"""Gets the probe into the job: a private folder with its code, and the variables that lead each Python there.

A job's variables outlive it, in a process that it leaves behind or a job that it submits to another machine. There,
anybody could create a path under /dev/shm or /tmp. Python runs what it finds on PYTHONPATH unchecked, so that names
only a folder that no other user can create. The `sitecustomize` in it checks the owner of the private folder.
"""

import compileall
import contextlib
import fcntl
import os
import shutil
import socket
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import psutil

from ..._boot import sitecustomize
from ...deadline import within
from ...probe import wire
from ..kernel import procfs
from .probes import Probes

BOOT_VARIABLE = "HANGDOG_PROBE"  # the folder on PYTHONPATH, for a launch script that overwrites that
ABANDONED_AFTER_S = 3600
HOME_S = 5.0


@contextlib.contextmanager
def probe_folder(remedies: Sequence[str] = ()) -> Iterator[Probes]:
    """Create a temporary folder with a copy of the code injected into the job, so that an upgrade cannot change it."""
    folder = Path(tempfile.mkdtemp(prefix="hangdog-probe-", dir=_users_folder()))
    _clear_abandoned(folder.parent)
    probes = Probes(folder, owner=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(probes.close)
        guard = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, guard)
        fcntl.flock(guard, fcntl.LOCK_SH)  # systemd-tmpfiles leaves a locked folder alone
        _copy_probe(folder, remedies)
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(str(folder / wire.SUPERVISOR))
        yield probes


def _users_folder() -> str:
    """Return this user's private folder for injected code. It is never removed, so nobody can reuse a path in it."""
    # In memory if possible: a counter on a busy disk stalls its writer at each write-back.
    roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 8 << 20
    base, prefix = Path("/dev/shm" if roomy else "/tmp"), f"hangdog-user{os.geteuid()}-"
    existing = filter(sitecustomize.is_private, map(str, base.glob(f"{prefix}*")))
    return next(existing, None) or tempfile.mkdtemp(prefix=prefix, dir=base)


def _clear_abandoned(parent: Path) -> None:
    """Remove the temporary folders under `parent` that killed `hangdog run` processes have left behind."""
    for folder in parent.glob("hangdog-probe-*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            guard = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, guard)
            fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
            in_use = any(procfs.exists(page.stem) for page in folder.glob(f"*{wire.PAGE}"))
            if time.time() - os.fstat(guard).st_mtime > ABANDONED_AFTER_S and not in_use:
                shutil.rmtree(folder)


def _copy_probe(folder: Path, remedies: Sequence[str]) -> None:
    ours = Path(wire.__file__).parent.parent
    files = [*ours.glob("probe/**/*.py"), *(ours.glob("remedy/**/*.py") if remedies else ())]
    sources = {f"_hangdog/{file.relative_to(ours)}": file.read_bytes() for file in files}
    sources[sitecustomize.PACKAGE_FILE] = sources.pop("_hangdog/probe/importer.py")
    (folder / sitecustomize.SOURCES).write_bytes(wire.encode(sources))
    sitecustomize.compiled_code(str(folder))  # a job on another Python version compiles its own, once
    (folder / wire.REMEDIES).write_text(" ".join(remedies))
    (folder / wire.RUN_BEGAN).write_text(str(psutil.Process().create_time()))


def probe_variables(probes: Probes, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to `environment` so that every Python process loads hangdog's monitoring probe."""
    variables = {sitecustomize.FOLDER_VARIABLE: str(probes.folder)}
    if boot := boot_folder():
        variables[BOOT_VARIABLE] = boot
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (boot, environment.get("PYTHONPATH"))))
    return variables


def injecting(probes: Probes, environment: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of `environment` in which every Python process loads hangdog's monitoring probe."""
    return {**environment, **probe_variables(probes, environment)}


@cache
def boot_folder() -> str | None:
    """Return a folder with our `sitecustomize` that is safe on PYTHONPATH. Without one, only `hangdog.pth` serves.

    Whoever may write to the installed package controls hangdog already, so that will do, unless it is in a place
    such as /tmp.
    """
    installed = Path(sitecustomize.__file__).resolve()
    is_public = any(folder.stat().st_mode & stat.S_IWOTH for folder in installed.parents)
    if not is_public and os.pathsep not in str(installed):
        compileall.compile_file(installed, quiet=2)  # under PYTHONDONTWRITEBYTECODE, each process would compile it
        return str(installed.parent)
    with contextlib.suppress(OSError, RuntimeError):  # the latter for a user who has no home
        return within(HOME_S, _copy_to_home, installed.read_bytes())
    return None


def _copy_to_home(source: bytes) -> str | None:
    """Write `source` as sitecustomize.py under ~/.cache and return its folder, or None if others could replace it."""
    folder = Path.home().joinpath(".cache", "hangdog", f"boot-{zlib.crc32(source):08x}").resolve()
    for each in (*reversed(folder.parents), folder):
        each.mkdir(0o700, exist_ok=True)
        status = each.stat()
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return None
    descriptor, partial = tempfile.mkstemp(dir=folder)
    with open(descriptor, "wb") as file:
        file.write(source)
    os.replace(partial, folder / "sitecustomize.py")
    return str(folder)
