"""Declares what is known of MPI, as used through mpi4py. Its launchers are in `launchers`."""

from .base import Library

_NEEDS_EVERYONE = ("barrier", "allreduce", "allgather", "alltoall", "reduce_scatter", "split", "dup", "clone")


def needs_everyone(name: str) -> bool:
    """Return whether no rank can finish this MPI collective before all have begun it. False for the `v` variants."""
    return name.lower().removesuffix("_type").removesuffix("_block") in _NEEDS_EVERYONE


LIBRARY = Library(name="mpi4py", checked="4.1 on Open MPI 4.1", packages=("mpi4py",), is_plumbing=True)
