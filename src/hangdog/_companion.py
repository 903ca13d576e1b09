"""The job's side of `hangdog.watch()`: starts the supervisor, and then the probe that it offers."""

import json
import os
import subprocess
import sys
import threading
import traceback

from ._boot import sitecustomize

START_S = 60
BAD_OPTION, READY = "bad option: ", "ready: "

# The standard library comes before the job's own folders, which may hold a `random.py`.
_SUPERVISOR = "import sys; sys.path[:] = sys.path[1:] + sys.argv[4:]; from hangdog.cli.beside import main; main()"


def is_watched() -> bool:
    return bool(getattr(sys.modules.get("_hangdog.probe.lifecycle"), "_folder", ""))


def start(options: dict[str, str]) -> None:
    """Start a supervisor process that watches this one. Only a bad option raises: an unwatched job still runs."""
    try:
        answer = _ask_for_supervisor(options)
    except (OSError, subprocess.TimeoutExpired) as error:
        answer = getattr(error, "strerror", None) or f"its supervisor did not start within {START_S} s"
    if answer.startswith(BAD_OPTION):
        raise ValueError(answer.removeprefix(BAD_OPTION))
    if answer.startswith(READY):
        _start_probe(json.loads(answer.removeprefix(READY)))
    else:
        print(f"hangdog: this process is not watched: {answer or 'its supervisor failed'}", file=sys.stderr)


def _ask_for_supervisor(options: dict[str, str]) -> str:
    in_cell = any(frame.f_code.co_name == "run_code" for frame, _ in traceback.walk_stack(None))
    mode = "interactive" if in_cell or hasattr(sys, "ps1") or sys.flags.inspect else "batch"
    path = [os.path.dirname(os.path.dirname(os.path.abspath(__file__))), *filter(None, sys.path)]
    done = subprocess.run(
        [sys.executable, "-c", _SUPERVISOR, str(os.getpid()), mode, options.get("HANGDOG_DIR", ""), *path],
        env={**os.environ, **_place_in_group(), **options, "PYTHONINSPECT": "", "PYTHONSAFEPATH": ""},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        start_new_session=True,  # out of reach of Ctrl-C, and of a notebook's interrupt
        timeout=START_S,
    )
    return os.fsdecode(done.stdout).strip().rpartition("\n")[2]


def _place_in_group() -> dict[str, str]:
    """Return RANK and WORLD_SIZE, by which the ranks' supervisors find each other. mp.spawn does not set them."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return {}
    return {"RANK": str(distributed.get_rank()), "WORLD_SIZE": str(distributed.get_world_size())}


def _start_probe(variables: dict[str, str]) -> None:
    sitecustomize.start_probe(variables[sitecustomize.FOLDER_VARIABLE])
    vars(sys.modules["_hangdog.probe.look"])["main_ident"] = threading.main_thread().ident  # we may be on another
    os.environ.update(variables)
