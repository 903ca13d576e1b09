"""Says why PyTorch training froze.

Most jobs need none of this module: start them with `hangdog run`. Importing it loads nothing else of hangdog.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, Literal

__all__ = ["phase", "progress", "resume", "storage_reader", "watch"]

_phases: list[tuple[str, float, object]] = []  # that have begun and not ended, in any thread


def watch(
    *,
    dir: str | os.PathLike[str] | None = None,
    stall_after: str | float | None = None,
    give_up_after: str | float | None = None,
    on_hang: Literal["report", "kill"] | None = None,
    notify: str | None = None,
) -> None:
    """Watch this process and its children from a supervisor beside it, which ends when this process does.

    The options and their `HANGDOG_*` variables are those of `hangdog run`; a time is seconds, or text such as "5m".
    A bad option raises ValueError. If the process is watched already, nothing happens.
    """
    from . import _companion

    if not _companion.is_watched() and not os.environ.get("HANGDOG_DISABLE"):
        options = {"DIR": dir and os.fspath(dir), "STALL_AFTER": stall_after, "GIVE_UP_AFTER": give_up_after}
        options |= {"ON_HANG": on_hang, "NOTIFY": notify}
        _companion.start({f"HANGDOG_{name}": str(value) for name, value in options.items() if value is not None})


def resume(**objects: object) -> int:
    """Load the newest state saved by `hangdog run --resume` into the training's objects, and return the steps finished.

    Call it on every rank, just before the loop. Pass `model`, `optimizer`, `loader`, and anything else that has a state
    dict; what you leave out is looked for among your variables. The loop then goes on from the saved step, with its
    variables, its random generators and its position in the data. If the loop counts in the variable that takes the
    result, that count is returned. It gives 0 if there is nothing to resume, and does nothing when unwatched.
    A state that is damaged or does not fit raises RuntimeError.
    """
    remedy = sys.modules.get("_hangdog.remedy")
    return int(remedy.resume_loop(objects)) if remedy else 0


def storage_reader(path: str | os.PathLike[str]) -> Any:
    """Return a reader with which `torch.distributed.checkpoint.load` reads a saved state, at any world size.

    `path` is a run's folder, for its newest state, or the folder of one state. The reader's `step` is that state's.
    """
    from pathlib import Path

    from ._checkpoint import StateReader

    return StateReader(Path(path).absolute())


def progress() -> None:
    """Count one step of a loop that has no optimizer and no DataLoader. It does nothing when unwatched."""
    if counting := sys.modules.get("_hangdog.probe.progress"):
        counting.mark()


@contextlib.contextmanager
def phase(name: str, *, patience: str | float | None = None) -> Iterator[None]:
    """Name a block of code in reports, and let it go without progress for `patience` before that is called a stall.

    A proven hang is still reported at once. It does nothing when unwatched.
    """
    seconds = 0.0 if patience is None else _seconds(patience)
    entry = (str(name).encode(errors="replace").decode(), seconds, object())
    # The quiet of one phase is not held against the next. But a side thread's routine is only a heartbeat.
    counts = bool(seconds) or threading.current_thread() is threading.main_thread()
    _phases.append(entry)
    _announce(counts)
    try:
        yield
    finally:
        _phases.remove(entry)
        _announce(counts)


def _seconds(patience: str | float) -> float:
    from .model.base import UsageError
    from .model.units import parse_duration

    try:
        return parse_duration(patience if isinstance(patience, str) else f"{patience:f}")
    except UsageError as error:
        raise ValueError(f"patience: {error}") from None


def _announce(as_progress: bool) -> None:
    if as_progress:
        progress()
    if page := sys.modules.get("_hangdog.probe.page"):
        current = list(_phases)
        with contextlib.suppress(OSError):
            page.note(
                phase=current[-1][0] if current else None,
                patience_s=max((seconds for _, seconds, _ in current), default=None),
            )
