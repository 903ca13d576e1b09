"""Describes the calls in the source that would end a wait. They are found by name, so they prove nothing."""

import msgspec

Line = tuple[str, int]  # file and number


class Release(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Locates a call that would end a wait on a queue, event or lock, such as `put`, `set` or `release`."""

    file: str
    line: int
    function: str
    run_by: tuple[str, ...]  # that function, and those whose calls lead to it
    skipped_at: tuple[Line, ...] = ()  # the branches that can keep it from being made, the likeliest first
