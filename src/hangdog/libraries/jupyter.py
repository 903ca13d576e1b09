"""Declares the threads of a notebook's kernel, which only pass on output and the user's commands."""

from ..model.base import Stack
from ..model.processes import Process
from ..model.threads import Thread
from .base import Code, Library, Role

KERNEL = "ipykernel"
_SERVICES = ("iostream", "heartbeat", "parentpoller", "control", "shellchannel")
_LOOP_THREAD = Code("ipykernel/thread.py", "run")
_AWAITS_MESSAGES = Code("selectors.py", "select")


def _awaits_messages(stack: Stack) -> bool:
    """Return whether a Jupyter kernel's thread waits for control messages, such as Ctrl-C, that only a user sends."""
    return bool(_AWAITS_MESSAGES.on(stack[:1]) and _LOOP_THREAD.on(stack))


def _is_the_kernels_zmq(process: Process, thread: Thread) -> bool:
    return KERNEL in process.frameworks and thread.name.startswith("ZMQbg/")


LIBRARY = Library(
    name="Jupyter",
    checked="ipykernel 7.4 and IPython 9",
    packages=(KERNEL, "ipykernel_launcher", "IPython", "traitlets"),
    is_plumbing=True,
    modules=(KERNEL,),
    # They may serve the job's own sockets too, but never end a process or join a collective.
    unnamed_threads={_is_the_kernels_zmq: Role.COMMUNICATION},
    threads={
        **{Code(f"ipykernel/{name}.py"): Role.HOUSEKEEPING for name in _SERVICES},
        Code("IPython/core/history.py"): Role.HOUSEKEEPING,
    },
    waiting_threads={_awaits_messages: Role.HOUSEKEEPING},
)
