"""Recognises the OpenMP runtimes of GCC, LLVM and Intel."""

from ..model.threads import Syscall
from .base import Library


def is_openmp(call: Syscall) -> bool:
    """Return whether an OpenMP runtime made this system call."""
    return (call.library or "").startswith(("libgomp", "libomp", "libiomp"))


LIBRARY = Library(name="OpenMP", checked="libgomp 1; the others by their names alone")
