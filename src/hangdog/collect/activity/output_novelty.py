"""Tells output that shows progress from output that only repeats itself.

A line shows progress if its words are new, or if a whole number in it counts up. Clocks and durations rise in any loop,
so they are left out. A retry counts up too, and is known by its words, or by a complaint between each two of its
lines. A number that has ever fallen may be a gauge or a random draw, so it needs a long run.
"""

import re
from dataclasses import dataclass

LONGEST_LINE = 300
MOST_KINDS = 512
LONG_RUN = 8

_COMPLAINT = re.compile(
    r"(?i:\b(?:re-?(?:try|tri|conn|send|start|sampl)\w*|attempt\w*|tr(?:y|ies|ying)|again|wait\w*|sleep\w*|poll\w*"
    r"|back\w* ?off|fail\w*|errno|timed? ?out|refused|unavailable|unreachable|unable|cannot|could ?n.?t|can't"
    r"|not (?:yet|ready|found)|no such|still|pending|heartbeat|alive|idle|error|exception|traceback)\b(?![:=] ?\d))"
    r"|[a-z](?:Error|Exception)\b"
)
_NOISE = re.compile(
    r"\x1b\[[\d;]*\w"  # colours
    r"|\d{4}[-/]\d\d[-/]\d\dT?|\b[IWEF]\d{4}\b|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\b1\d{9}(?:\d{3})?\b"  # dates and clocks
    r"|(?i:\d[\d.]* ?(?:[mun]?s|sec\w*|min\w*|h|hours?)\b|\b(?:elapsed|uptime|time|eta|t)\W{1,3}[\d.]+)"
    r"|\b(?:0x)?(?=[a-f]*\d)(?=\d*[a-f])[\da-f]{6,}(?:-[\da-f]{4,})*\b"  # ids
    r"|(?<![\w.])\d*\.\d+(?:e[-+]?\d+)?(?![\d%]|\.\d)"  # measurements
)
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+|\d+")
_WORD = re.compile(r"[^\W\d_]+")


def complains(line: str) -> bool:
    """Return whether a line tells of a failure, a retry or a wait."""
    return _COMPLAINT.search(line[:LONGEST_LINE]) is not None


@dataclass
class _Count:
    """Tracks one integer in a repeated line of output, such as `step 12`, to tell whether it counts up."""

    value: int
    highest: int
    run: int = 0  # rises in a row
    has_fallen: bool = False

    def advances_to(self, value: int, after_failure: bool) -> bool:
        rises, is_record = value > self.value, value > self.highest
        self.run = 0 if value < self.value else self.run + 1 if rises else self.run
        self.has_fallen |= value < self.value
        self.value, self.highest = value, max(value, self.highest)
        return rises and (not self.has_fallen or (self.run >= LONG_RUN and (is_record or not after_failure)))


@dataclass
class _Kind:
    """Tracks the printed lines that differ only in their numbers, and when one of them last showed progress."""

    counts: list[_Count]
    complaints: int  # that had been seen at its last line
    novel_at: float | None
    repeated: bool = False


class OutputNovelty:
    """Tracks whether one thread's printed lines show progress or only repeat. Their text is kept only in memory."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, str], _Kind] = {}
        self._complaints = 0

    @property
    def last(self) -> float | None:
        """Return the time of the latest line that showed progress, or None."""
        return max((kind.novel_at for kind in self._kinds.values() if kind.novel_at is not None), default=None)

    def read(self, text: str, now: float) -> None:
        for line in text.splitlines():
            if complains(line):
                self._complaints += 1
            elif plain := _NOISE.sub(" ", line[:LONGEST_LINE]).strip():
                self._note(_WORD.findall(plain), [int(n.replace(",", "")) for n in _NUMBER.findall(plain)], now)

    def _note(self, words: list[str], numbers: list[int], now: float) -> None:
        key = (len(numbers), " ".join(words))
        kind = self._kinds.pop(key, None)
        if kind is None:
            kind = _Kind([_Count(each, each) for each in numbers], self._complaints, now if words else None)
        else:
            pairs = zip(kind.counts, numbers, strict=True)
            advances = sum(count.advances_to(number, self._complaints > 0) for count, number in pairs)
            if advances and kind.complaints == self._complaints:
                kind.novel_at = now
            elif not kind.repeated:
                kind.novel_at = None  # its first line was only the first that we saw
            kind.complaints, kind.repeated = self._complaints, True
        self._kinds[key] = kind
        if len(self._kinds) > MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
