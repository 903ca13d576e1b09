"""Adds up where each rank's time has gone over all attempts, and keeps the run's history in bounded space."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ...model.pace import PARTS, CostlyLine, Part, Span, Split, costliest_lines, mean_split, thin
from ...model.status import RankStatus, Status

SHORTEST_SPAN_S = 2.0
MOST_LINES, MOST_ENDED = 2048, 1024


class TimeLedger:
    """Sums the samples of each rank's processes, and books the time that they miss, so that the parts add up."""

    def __init__(self, now: float) -> None:
        self._began = now
        self._splits: dict[int | None, Split] = defaultdict(lambda: dict.fromkeys(PARTS, 0.0))
        self._booked: dict[int | None, float] = {}  # up to when, for each rank
        self._before: dict[tuple[int | None, int], RankStatus] = {}  # by rank and pid
        self._lines: dict[tuple[int, Part], CostlyLine] = {}
        self._spans: list[Span] = []
        self._span, self._split_at_span = Span(now, now, 0, 0, ()), mean_split([])

    def add(self, ranks: Sequence[RankStatus], now: float) -> None:
        gains: dict[int | None, Split] = defaultdict(lambda: defaultdict(float))
        steps = 0
        for each in ranks:
            before = self._before.pop((each.rank, each.pid), None)
            self._before[each.rank, each.pid] = each
            for part, seconds in each.time.items():
                gains[each.rank][part] += max(seconds - (before.time.get(part, 0.0) if before else 0.0), 0.0)
            if not before:  # What came before a process's first sample is start-up.
                gains[each.rank]["startup"] += max(self._unbooked_s(each.rank, now) - sum(each.time.values()), 0.0)
            elif before.steps:  # A count that leaves zero may do so by resuming.
                steps = max(steps, each.steps - before.steps)
            self._lines |= {(each.pid, part): line for part, line in each.costliest.items()}
        for rank, gained in gains.items():
            self._book(rank, gained, now)
        self._span.steps += steps
        self._span.step = max((each.steps for each in ranks), default=0) or self._span.step
        for key in list(self._before)[: -len(ranks) - MOST_ENDED]:
            del self._before[key]
        if len(self._lines) > MOST_LINES:
            self._lines = dict(sorted(self._lines.items(), key=lambda pair: -pair[1].seconds)[: MOST_LINES // 2])
        # Samples can be rarer than spans, and a span waits for its own.
        if sum(self._split(now).values()) - sum(self._split_at_span.values()) >= SHORTEST_SPAN_S:
            self._end_span(now)

    def end_attempt(self, now: float) -> None:
        """Book the time since each rank's last sample, which is that of its exit, or of a call that kept the GIL."""
        for rank in self._booked:
            self._book(rank, {"other": self._unbooked_s(rank, now)}, now)
        self._end_span(now)

    def added_to(self, status: Status, now: float) -> Status:
        """Return a status that has these sums in place of the figures of its ranks' present processes."""
        lines = costliest_lines(((part, line) for (_, part), line in self._lines.items()), len(self._trainers()))
        ranks = [
            replace(each, time=mean_split([self._splits.get(each.rank, {})]), costliest={}) for each in status.ranks
        ]
        return replace(status, spent=self._split(now), costliest=status.costliest | lines, ranks=ranks)

    @property
    def history(self) -> list[Span]:
        return self._spans

    def _unbooked_s(self, rank: int | None, now: float) -> float:
        return max(now - self._booked.get(rank, self._began), 0.0)

    def _book(self, rank: int | None, seconds: Split, now: float) -> None:
        """Add seconds to a rank's parts, but no more than have passed: several processes may have no rank."""
        if total := sum(seconds.values()):
            booked_s = min(total, self._unbooked_s(rank, now))
            for part, each in seconds.items():
                self._splits[rank][part] += each * booked_s / total
            self._booked[rank] = self._booked.get(rank, self._began) + booked_s

    def _trainers(self) -> list[int | None]:
        """Return the ranks. A process without one counts only if there are none, since it may only be their driver."""
        return [rank for rank in self._splits if rank is not None] or [None]

    def _split(self, now: float) -> Split:
        return mean_split([self._splits.get(rank, {"startup": now - self._began}) for rank in self._trainers()])

    def _end_span(self, now: float) -> None:
        span, split = self._span, self._split(now)
        seconds = tuple(round(max(split[part] - self._split_at_span[part], 0.0), 2) for part in PARTS)
        self._spans = thin([*self._spans, Span(round(span.start, 1), round(now, 1), span.step, span.steps, seconds)])
        self._span, self._split_at_span = Span(now, now, span.step, 0, ()), split
