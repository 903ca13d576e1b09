"""What a stack says of the process that it belongs to, whichever tool printed it."""

import re
from itertools import takewhile

from ...libraries import is_users
from ...libraries.cpython import is_multiprocessing
from ...model.base import Frame, Quote, Stack
from .lines import Line

_LAUNCHER = re.compile(r"distributed/(?:run\.py|launch\.py|elastic/agent/|launcher/)")
_DISTRIBUTED = re.compile(r"distributed_c10d\.py|parallel/distributed\.py|distributed/fsdp/")


def frame_quotes(frames: list[tuple[Frame, Line]], title: Line | None) -> tuple[Quote, ...]:
    """Of a stack, innermost first: its title, where it stands, and the innermost line of the user's own."""
    own = next((line for frame, line in frames if is_users(frame.file)), None)
    lines = (title, frames[0][1] if frames else None, own)
    return tuple({line.number: line.quote() for line in lines if line}.values())


def is_launcher(stack: Stack) -> bool:
    return any(_LAUNCHER.search(frame.file) for frame in stack)


def is_worker(stack: Stack) -> bool:
    """Whether multiprocessing started the process as a helper, rather than torch's `spawn` as a rank."""
    inner = tuple(takewhile(lambda frame: not (frame.function == "_wrap" and frame.file.endswith("spawn.py")), stack))
    return is_multiprocessing(inner) or any(frame.function == "_worker_loop" for frame in inner)


def is_distributed(stack: Stack) -> bool:
    return not is_worker(stack) and any(_DISTRIBUTED.search(frame.file) for frame in stack)
