"""Splits a log into lines, and takes off the prefixes that launchers and log collectors add."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ...model.base import Quote
from ..secrets import scrub

LONGEST_QUOTE = 300

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_PREFIX = re.compile(
    rf"""\ {{0,8}}(?:
        \[rank(?P<rank>\d{{1,7}})\]:\ ?
      | (?P<label>\[(?:[a-z_]{{1,20}}|\d{{1,5}},)(?P<local>\d{{1,7}})\](?:<std\w\w\w>)?):\ ?    # torchrun --tee, mpirun
      | (?: (?P<stamp>\[?(?:\d{{4}}[-/]\d\d[-/]\d\d[T\ _]|(?:\w{{3}}\ )?[A-Z][a-z]{{2}}\ [\ \d]?\d\ )?{_CLOCK}
                (?:Z|\ ?[+-]\d\d:?\d\d|\ UTC|\ \d{{4}})?\]?)(?:\ (?P<host>[\w.-]{{1,64}})\ kernel:)?
          | \[\ *(?P<uptime>\d{{1,9}}\.\d{{6}})\]
          | (?P<task>\d{{1,7}}):                                       # srun --label
          | (?P<source>\([^\s()]{{0,80}}\ ?pid=\d+[^()]{{0,120}}\)       # Ray
              | \[pod/[^\]\s]{{1,200}}\]                                # kubectl --prefix
              | [a-z][\w.-]{{0,60}}\d\ {{1,20}}\|                        # docker compose
              | (?:[a-z][a-z.-]{{0,40}})?\d[a-z\d.-]{{0,40}}:            # pdsh
              | \[\d{{1,7}}\])                                          # mpiexec -l
          | std(?:out|err)\ [FP] | >
        )(?:\ |\t|$)
      | (?:\^C)+
    )""",
    re.VERBOSE,
)
# Where another writer's message starts in the middle of a line: after a progress bar, or at torch's own prefix.
_BAR = re.compile(r"\d(?: ?[A-Za-z]{1,12})? \[[\d:]{4,9}[<,][^\]]{0,300}\]")
_RANK = re.compile(r"\[rank\d{1,7}\]:")
_STRAY = re.compile("[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffd]")
_FILE_RANK = re.compile(r"(?:(?<![a-z])rank[-_.]?|attempt_\d+/)(\d{1,7})(?!\d)[^/]*(?:/std\w+\.log)?$", re.IGNORECASE)


class Stream(NamedTuple):
    """Identifies a source of log lines by file and line prefix, such as srun's `3:`. It may be a rank or a node."""

    file: str
    label: str = ""
    hint: int | None = None  # the rank that its name suggests


@dataclass(slots=True)
class LogLine:
    number: int
    text: str  # without prefixes
    whole: str
    stream: Stream
    rank: int | None = None  # from torch's own prefix
    stamp: str = ""  # the innermost one
    host: str = ""
    uptime: float | None = None
    bar: bool = False  # it ends in a progress bar
    claimed: bool = False  # it is part of a tool's message, so not the job's own words
    mentioned: bool = False  # it is part of a traceback, though other parsers may find more in it

    @property
    def indent(self) -> int:
        return len(self.text) - len(self.text.lstrip())

    def quote(self, text: str | None = None) -> Quote:
        return Quote(self.stream.file, self.number, shorten(self.whole if text is None else text))


@lru_cache(4096)
def shorten(text: str, longest: int = LONGEST_QUOTE) -> str:
    text = scrub(text.strip())
    return text if len(text) <= longest else text[: longest - 1] + "…"


class LineSplitter:
    def __init__(self, file: str) -> None:
        named = _FILE_RANK.search(file)
        self._plain = Stream(file, "", int(named[1]) if named else None)
        self._previous = LogLine(0, "", "", self._plain)

    def split(self, number: int, raw: bytes) -> Iterator[LogLine]:
        text = _STRAY.sub("", raw.decode(errors="replace")).rstrip()
        while True:
            line = self._strip(number, text)
            start = len(text) - len(line.text)
            bar, rank = _BAR.search(text, start), _RANK.search(text, start + 1)
            cut = min(bar.end() if bar else len(text), rank.start() if rank else len(text))
            line.text, line.whole, text = text[start:cut], text[:cut], text[cut:]
            line.bar = bar is not None and cut == bar.end()
            yield line
            if not text:
                return

    def _strip(self, number: int, text: str) -> LogLine:
        stream = self._previous.stream if self._previous.number == number else self._plain
        line = LogLine(number, text, text, stream)
        position, labels, hint = 0, [], self._plain.hint
        while prefix := _PREFIX.match(text, position):
            position = prefix.end()
            if prefix["rank"]:
                line.rank = int(prefix["rank"])
            elif prefix["stamp"]:
                line.stamp, line.host = prefix["stamp"], prefix["host"] or line.host
            elif prefix["uptime"]:
                line.uptime = float(prefix["uptime"])
            elif label := prefix["task"] or prefix["source"] or prefix["label"]:
                labels.append(label.strip(" |:"))
                hint = int(prefix["local"]) if prefix["local"] else hint
        if labels:
            line.stream = Stream(stream.file, " ".join(labels), hint)
        line.text = text[position:]
        self._previous = line
        return line
