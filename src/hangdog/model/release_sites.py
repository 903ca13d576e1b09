"""What the source says would end a wait for a queue, an event or a lock. It goes by names, so it proves nothing."""

import msgspec

Line = tuple[str, int]  # file and number


class Release(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A call such as `put`, `set` or `release`."""

    file: str
    line: int
    function: str
    run_by: tuple[str, ...]  # that function, and those whose calls lead to it
    skipped_at: tuple[Line, ...] = ()  # the branches that can keep it from being made, the likeliest first
