"""Runs our hooks where torch.compile does not see them, and tells when torch is tracing and must be left alone."""

from __future__ import annotations

import sys

from . import hooks, progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_dynamo: list[Any] = []


def install() -> None:
    hooks.after_import("torch._dynamo.eval_frame", lambda m: _dynamo.append(m.torch._C._dynamo.eval_frame))
    progress.never_compile(quietly.__code__)


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(*args)` as `hooks.quietly` does. Inside a compiled function, Dynamo would trace each frame."""
    prior = _dynamo[0].set_eval_frame(None) if _dynamo else None
    try:
        return hooks.quietly(function, *args)
    finally:
        if prior is not None:
            _dynamo[0].set_eval_frame(prior)


def before(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Patch a small function of torch's to first call `hook` with its caller's frame and its arguments."""
    original = getattr(owner, name)

    def observed(*args: Any, **kwargs: Any) -> Any:
        quietly(hook, sys._getframe(1), *args)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise

    progress.never_compile(observed.__code__)
    hooks.replace(owner, name, observed)


def is_tracing() -> bool:
    """Return whether a tracer or a dispatch mode would record an operation on a tensor."""
    native = sys.modules["torch"]._C
    return bool(native._len_torch_dispatch_stack() or native._is_tracing())
