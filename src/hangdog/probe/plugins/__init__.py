"""What the probe knows of other stacks than torch. A plugin is loaded only once the job has imported its package.

That happens on the thread that imports the package, never on the probe's thread. A plugin has `install(module)`, and
adds to the lists below.
"""

from __future__ import annotations

from .. import hooks, page, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..subjects import Frames

_BY_MODULE = {
    "ray": "ray",
    "jax": "jax",
    "deepspeed.runtime.engine": "deepspeed",
    "tqdm._monitor": "tqdm",
    "mpi4py.MPI": "mpi",
    "_pytest.runner": "pytest",
    "IPython.core.interactiveshell": "ipython",
}

facts: dict[str, Callable[[wire.Request], Any]] = {}  # from a survey's request to the field of `Process` so named
subjects: list[Callable[[Frames], list[dict[str, Any]]]] = []  # from a thread's frames to what it waits on


def install() -> None:
    for module, plugin in _BY_MODULE.items():
        hooks.after_import(module, _loader(plugin))


def _loader(plugin: str) -> Callable[[Any], None]:
    return lambda module: __import__(f"{__name__}.{plugin}", fromlist=["install"]).install(module)


def survey(request: wire.Request) -> dict[str, Any]:
    return {field: hooks.quietly(read, request) for field, read in list(facts.items())}


def waits(frames: Frames) -> list[dict[str, Any]]:
    return [subject for read in subjects for subject in hooks.quietly(read, frames) or ()]


def note_rank(rank: int, world_size: int) -> None:
    """Record the rank and world size as if a launcher had set them, for a process without a torch process group."""
    names = wire.RANK_VARIABLES[0]
    page.note(environment={**page.notes.get("environment", {}), names[0]: int(rank), names[1]: int(world_size)})


def waits_wake() -> None:
    """Record that this process uses CPU even while it waits, so that the supervisor examines it though never idle."""
    page.note(restless=True)
