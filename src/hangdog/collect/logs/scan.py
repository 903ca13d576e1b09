"""Finds the lines that are worth parsing without visiting the others.

Python takes microseconds for a line and a gigabyte has twenty million, so whole blocks are searched for each
parser's trigger words. Even that is too slow for sixty words. But without its digits a block has few distinct lines,
and a search of those tells which words to look for. Where it has many, only the most important words are looked for.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from .budget import ReadBudget
from .inputs import NotALog
from .job import LoggedJob, Parser
from .launches import GREETINGS, Launches
from .lines import LineSplitter

LONGEST_LINE = 2000  # of a longer one, the part around the trigger is read
FOLLOWED_LINES = 8  # how far a parser that is inside a message reads on without a line of its own
LINES_BACK = 30
HEAD_BYTES = 2**15  # where a job says which rank is which process
TAIL_BLOCKS = 4
SMALL_SEARCH = 2**17  # bytes
_BYTES_PER_LINE = 200  # a longer line is charged as several
_DIGITS = b"0123456789"
_FOLLOWING = b""
_GREETED = -1  # in place of a parser's index
_ESCAPES = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_CONTROLS = bytes({*range(32), 127} - {*b"\0\a\b\t\n\f\r\x1b"})
_FOLD = bytes.maketrans(b"\rABCDEFGHIJKLMNOPQRSTUVWXYZ", b"\nabcdefghijklmnopqrstuvwxyz")


class Scanner:
    def __init__(self, job: LoggedJob, kinds: Sequence[type[Parser]], files: int) -> None:
        self._job, self._kinds, self._files = job, kinds, files
        self._triggers: dict[bytes, set[int]] = defaultdict(set)
        for index, kind in enumerate(kinds):
            for trigger in (*kind.PRIORITY_TRIGGERS, *kind.TRIGGERS):
                self._triggers[trigger].add(index)
        for greeting in GREETINGS:
            self._triggers[greeting].add(_GREETED)
        self._looking_back = {index for index, kind in enumerate(kinds) if kind.LOOKS_BACK}
        self._priority = list(dict.fromkeys(trigger for kind in kinds for trigger in kind.PRIORITY_TRIGGERS))
        self._routine = {
            trigger
            for trigger, readers in self._triggers.items()
            if all(index != _GREETED and kinds[index].ROUTINE for index in readers)
        }

    def read(self, name: str, blocks: Iterator[bytes]) -> None:
        self._name, self._number, self._cleaner = name, 1, LineSplitter(name)
        self._job.begin_file(name)
        self._launches = Launches(self._job)
        self._begin()
        self._budget = ReadBudget([*self._triggers, _FOLLOWING], self._routine, self._files)
        blocks = _whole_lines(name, blocks)
        first = next(blocks, b"")
        cut = first.rfind(b"\n", 0, HEAD_BYTES) + 1
        self._budget.fill()
        self._read_block(first[:cut], thorough=True)
        tail = deque([first[cut:]])
        for block in blocks:
            tail.append(block)
            if len(tail) > TAIL_BLOCKS:
                self._budget.trickle()
                self._read_block(tail.popleft(), thorough=self._budget.search_bytes > 0)
        for block in tail:
            self._budget.fill()
            self._read_block(block, thorough=True)
        self._close()
        self._job.file.lines = self._number

    def _begin(self) -> None:
        self._parsers = [kind(self._job) for kind in self._kinds]
        self._following: dict[int, int] = {}

    def _close(self) -> None:
        for parser in self._parsers:
            parser.close()

    def _read_block(self, block: bytes, thorough: bool) -> None:
        folded = block.translate(_FOLD)
        wanted = self._search(folded, self._likely(folded, thorough))
        self._look_back(folded, wanted)
        starts = sorted(wanted, reverse=True)
        counted = position = 0
        while position < len(block):
            if starts and (not self._following or starts[-1] <= position):
                position = starts.pop()
            elif not self._following:
                break
            elif not self._budget.spend(_FOLLOWING, 1):
                self._following.clear()
                continue
            self._number += block.count(b"\n", counted, position)
            counted = position
            end = folded.find(b"\n", position, position + LONGEST_LINE)
            end = position + LONGEST_LINE if end < 0 else end
            self._read_line(block[position:end], wanted.get(position, set()))
            position = end + 1
        self._number += block.count(b"\n", counted)

    def _likely(self, folded: bytes, thorough: bool) -> list[bytes]:
        """Return the parsers' keywords that may occur in a lower-cased block of a log, so are worth searching for."""
        distinct = b"\n".join(set(folded.translate(None, _DIGITS).split(b"\n")))
        if len(distinct) > SMALL_SEARCH:
            if not thorough:
                self._job.gap(f"The middle of {self._name} was searched only for the most important messages.")
                return self._priority
            self._budget.search_bytes -= len(distinct)
        return [trigger for trigger in self._triggers if trigger.translate(None, _DIGITS) in distinct]

    def _search(self, folded: bytes, triggers: list[bytes]) -> dict[int, set[int]]:
        """Map the offset of each log line that has one of `triggers` to the indices of the parsers that want it."""
        wanted: dict[int, set[int]] = defaultdict(set)
        for trigger in triggers:
            first, start, routine = folded.find(trigger), len(folded), trigger in self._routine
            while first >= 0 and (hit := folded.rfind(trigger, first, start)) >= 0:
                reach = max(0, hit - LONGEST_LINE // 2)
                start = folded.rfind(b"\n", reach, hit) + 1 or reach
                cost = max(1, (hit - start) * 2 // _BYTES_PER_LINE)
                if (routine or start not in wanted) and not self._budget.spend(trigger, cost):
                    if not routine:
                        self._job.gap(
                            f"{self._name} repeats some messages so often that only a sample was read.", "lines-missing"
                        )
                    break
                wanted[start] |= self._triggers[trigger]
        return wanted

    def _look_back(self, folded: bytes, wanted: dict[int, set[int]]) -> None:
        """Add to `wanted` the offsets of the last few log lines before a cancellation and before the block's end."""
        first = min((start for start, readers in wanted.items() if readers & self._looking_back), default=0)
        for end in (first, len(folded)):
            start = end
            for _ in range(LINES_BACK):
                reach = max(0, start - LONGEST_LINE)
                if not start or (not (start := folded.rfind(b"\n", reach, start - 1) + 1) and reach):
                    break
                wanted[start] |= self._looking_back

    def _read_line(self, raw: bytes, triggered: set[int]) -> None:
        greeted, triggered = _GREETED in triggered, triggered - {_GREETED}
        for line in self._cleaner.split(self._number, raw):
            if greeted and self._launches.begin_at(line):
                self._close()
                self._launches.turn_over(line)
                self._begin()
            self._job.see(line)
            readers = triggered
            if not line.bar:  # a bar that is redrawn in the middle of a message is no part of it
                readers = triggered.union(self._following)
                self._following = {index: left - 1 for index, left in self._following.items() if left > 1}
            for index in sorted(readers):
                if self._parsers[index].feed(line):
                    self._following[index] = FOLLOWED_LINES


def _whole_lines(name: str, blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the blocks cut at line ends, without colour codes, NULs or CRLF. Refuse a binary or empty file."""
    rest, blank, only_cr = b"", True, False
    for block in blocks:
        block = rest + block.replace(b"\0", b"")
        if blank and block.strip():
            blank, sample = False, block[: 2**16]
            if len(sample) - len(sample.translate(None, _CONTROLS)) > len(sample) / 20:
                raise NotALog(f"{name} is binary: hangdog reads text, gzip and Flight Recorder dumps")
            only_cr = b"\n" not in block.rstrip()  # elsewhere a CR redraws a progress bar within its line
        if only_cr:
            block = block.replace(b"\r", b"\n")
        near_end = max(0, len(block) - LONGEST_LINE)
        cut = block.rfind(b"\n", near_end) + 1 or block.rfind(b"\r", near_end, -1) + 1
        # Inside an enormous line the blocks overlap, so that no message is cut in two.
        rest = block[cut or near_end :]
        if cut or near_end:
            yield _plain(block[: cut or None])
    if blank:
        raise NotALog(f"{name} is empty", empty=True)
    if rest:
        yield _plain(rest)


def _plain(block: bytes) -> bytes:
    if not block.isascii():
        block = block.replace(b"\xc2\xa0", b" ").replace(b"\xe2\x80\xaf", b" ")  # a pasted page's no-break spaces
    if b"\x1b" in block:
        block = _ESCAPES.sub(b"", block)
    return block.replace(b"\r\n", b"\n").replace(b"\r\n", b"\n") if b"\r" in block else block
