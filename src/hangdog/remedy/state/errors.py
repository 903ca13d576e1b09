"""Defines the errors of saving and loading a training's state."""

from __future__ import annotations

from ...probe import stacks


class CannotResume(RuntimeError):
    """Raised into the job when there is a saved state, but it does not fit this job or is damaged."""


class CannotSave(Exception):
    """Raised when this process's training state cannot be saved correctly. The message says why, for the user."""


class NotFinite(CannotSave):
    """Raised when trained weights or optimizer state that are being written turn out to hold NaN."""


class NotPlain(Exception):
    """Raised for a value that only an unrestricted unpickler could read. The message is the value's type."""


def reason_of(error: BaseException) -> str:
    """Return one line that tells the user why this error kept a rank from saving."""
    if isinstance(error, NotPlain):
        return f"its state holds a {error}, and only plain data is saved"
    if isinstance(error, OSError) and error.strerror:
        return f"it could not write: {error.strerror}"
    text = str(error) if isinstance(error, CannotSave) else f"{type(error).__name__}: {error}"
    return stacks.text(text).partition("\n")[0][:300]
