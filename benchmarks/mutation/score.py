"""Judges hangdog's reports on a mutant, and sums the judgements."""

import statistics
from dataclasses import dataclass
from pathlib import PurePath

from tests.support.cases import is_called_hung

from .catalogue import SCRIPT
from .trial import Trial


@dataclass(frozen=True)
class Score:
    trial: Trial
    reports: list[dict]

    @property
    def counts(self):
        """Whether it is a failing case. A crash leaves nothing to attach to."""
        return self.trial.outcome == "hung" or (self.trial.outcome == "crashed" and not self.trial.attached)

    @property
    def finding(self):
        return next(iter(self.reports[-1]["findings"]), {}) if self.reports else {}

    @property
    def lines(self):
        """The script's lines among the first three places that the last report gives."""
        places = filter(None, [self.finding.get("diverged_at"), *self.finding.get("locations", ())])
        first = list(dict.fromkeys((each["file"], each["line"]) for each in places))[:3]
        return [line for file, line in first if PurePath(file).name == SCRIPT]

    @property
    def named(self):
        return any(line in self.trial.mutant.planted for line in self.lines)

    @property
    def near(self):
        return self.named or any(line in self.trial.mutant.statement for line in self.lines)

    @property
    def blames_its_rank(self):
        return self.finding.get("ranks") == [self.trial.mutant.rank]

    @property
    def false_alarm(self):
        return self.trial.outcome != "hung" and any(map(is_called_hung, self.reports))

    @property
    def verdict(self):
        last = self.reports[-1] if self.reports else {"verdict": "-"}
        return "likely" if last.get("likely_hung") else last["verdict"]

    def __str__(self):
        mutant = self.trial.mutant
        mark = "ALARM" if self.false_alarm else "-" if not self.counts else "ok" if self.named else "MISS"
        start = f"{mark:5} {mutant.name:8} {mutant.program:16} {mutant.fault:12} {self.trial.outcome:8}"
        said = f"{self.verdict:8} {self.finding.get('cause', ''):21} said {self.lines}, planted {mutant.planted}"
        return f"{start} {said}" if self.counts or self.false_alarm else start


def share(scores, test):
    count = sum(map(test, scores))
    return f"{count} of {len(scores)} ({count / len(scores):.0%})" if scores else "-"


def row(name, scores):
    failing = [each for each in scores if each.counts]
    hung = [each for each in failing if each.trial.outcome == "hung"]
    return [
        name,
        str(len(scores)),
        share(failing, lambda each: each.named),
        share(failing, lambda each: each.near),
        share([each for each in failing if each.trial.mutant.rank is not None], lambda each: each.blames_its_rank),
        share(hung, lambda each: each.verdict in ("hung", "likely")),
        share([each for each in scores if each.trial.outcome != "hung"], lambda each: each.false_alarm),
    ]


def table(title, key, scores):
    """In Markdown, with a row for each value of `key`."""
    heads = [title, "mutants", "planted line", "or its statement", "rank", "hangs called hung", "others called hung"]
    rows = [row(name, [each for each in scores if key(each) == name]) for name in sorted(set(map(key, scores)))]
    rows = [heads, ["---"] * len(heads), *rows, row("all", scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in rows)


def summary(scores):
    parts = [
        table("fault", lambda each: each.trial.mutant.fault, scores),
        table("program", lambda each: each.trial.mutant.program, scores),
        table("outcome", lambda each: each.trial.outcome, scores),
    ]
    if times := [each.trial.seconds for each in scores if each.trial.seconds]:
        parts.append(f"attach took {statistics.median(times):.1f} s at the median, and {max(times):.1f} s at most")
    return "\n\n".join(parts)
