"""Declares the calls in which JAX's processes wait for each other."""

import re

from ..model.base import Stack
from .base import Code, Library, Meaning, Message

MODULE = "jax"
COMPUTATION = "a compiled computation"  # which may hold any collective, or none

_JAX = (Code("jax/"), Code("jaxlib/"))
_MULTIHOST = Code(
    "jax/experimental/multihost_utils.py",
    *("process_allgather", "sync_global_devices", "broadcast_one_to_all", "assert_equal"),
)
_DISTRIBUTED = Code("jax/_src/distributed.py", "initialize", "shutdown")
_COMPILING = Code("jax/_src/compiler.py")
_CLIENT_CALL = re.compile(r"\.(wait_at_barrier|blocking_key_value_get\w*)\(")


def collective_on(inside: Stack, line: str) -> str | None:
    """Return the JAX call that a thread is blocked in, from its library frames `inside` and source `line`, or None."""
    if client := _CLIENT_CALL.search(line):
        return client[1]
    if _COMPILING.on(inside) or (inside and not any(inside[0] in code for code in _JAX)):
        return None
    if outermost := _MULTIHOST.on(inside[::-1]):
        return outermost.function
    joining = _DISTRIBUTED.on(inside)
    return f"jax.distributed.{joining.function}" if joining else COMPUTATION


LIBRARY = Library(
    name="JAX",
    checked="0.10",
    packages=("jax", "jaxlib"),
    is_plumbing=True,
    modules=(MODULE,),
    messages=(
        Message(  # XLA's words, under torch too
            r"Ran out of memory in memory space|RESOURCE_EXHAUSTED: .{0,80}(?:memory|allocat)",
            Meaning.EXHAUSTED,
            "device memory",
            "use a smaller batch, rematerialise activations, or shard the model further.",
        ),
    ),
)
