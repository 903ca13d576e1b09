"""Reads what a printed stack says of its process, whichever tool printed it."""

from ...libraries import c10d, is_users, runs_helper
from ...model.base import Frame, Quote, Stack
from .lines import LogLine


def frame_quotes(frames: list[tuple[Frame, LogLine]], title: LogLine | None) -> tuple[Quote, ...]:
    """Return the log lines to quote for a stack: its title, its innermost frame and its innermost user frame."""
    own = next((line for frame, line in frames if is_users(frame.file)), None)
    lines = (title, frames[0][1] if frames else None, own)
    return tuple({line.number: line.quote() for line in lines if line}.values())


def is_distributed(stack: Stack) -> bool:
    return not runs_helper(stack) and c10d.shows_a_rank(stack)
