"""JAX: the process's rank, and each call of a compiled function as progress."""

from __future__ import annotations

import sys

from .. import hooks, page, plugins, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install(_jax: Any) -> None:
    distributed = sys.modules["jax._src.distributed"]
    state = distributed.global_state
    hooks.observe(
        getattr(distributed, "_jax", None) or distributed.xla_extension,  # its name up to 0.6.0
        "get_distributed_runtime_client",
        lambda *_: plugins.note_rank(state.process_id, state.num_processes),
    )
    _count_calls(sys.modules["jax._src.api"])


def _count_calls(api: Any) -> None:
    """Count each call of a compiled JAX function as progress, through the hook that `jax_debug_nans` would use."""
    if not hasattr(api, "_post_hook_state"):  # up to 0.7
        state = api.jax_jit.global_state()
        state.post_hook = state.post_hook or _count
    elif api._post_hook_state.get_global() is None:
        api._post_hook_state.set_global(_count)


def _count(function: object, args: object, kwargs: object, output: object) -> None:
    page.counters[wire.MARKS] += 1
