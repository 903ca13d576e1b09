"""Judges hangdog's reports on a mutant, and sums the judgements."""

import statistics
from dataclasses import dataclass

from tests.support.cases import is_called_hung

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
        """The lines of the first three places that the last report gives, with None for those in another file."""
        places = filter(None, [self.finding.get("diverged_at"), *self.finding.get("locations", ())])
        first = list(dict.fromkeys((each["file"], each["line"]) for each in places))[:3]
        return [line if file.endswith(f"/{self.trial.mutant.file}") else None for file, line in first]

    @property
    def first(self):
        return any(line in self.trial.mutant.planted for line in self.lines[:1])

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
        place = "ok" if self.first else "later" if self.named else "MISS"
        mark = "ALARM" if self.false_alarm else place if self.counts else "-"
        start = f"{mark:5} {mutant.name:8} {mutant.program:16} {mutant.fault:12} {self.trial.outcome:8}"
        said = f"{self.verdict:8} {self.finding.get('cause', ''):21} said {self.lines}, planted {mutant.planted}"
        if self.counts or self.false_alarm:
            return f"{start} {said} in {mutant.file}, {setting(mutant)}"
        replicas = {True: " replicas differ", False: " replicas agree", None: ""}[self.trial.replicas_differ]
        return " ".join([start + replicas, *self.trial.notices])


def setting(mutant):
    return f"{'installed' if mutant.installed else 'checkout'}, {'stand-in GPUs' if mutant.gpu else 'CPU'}"


def share(scores, test):
    count = sum(map(test, scores))
    return f"{count} of {len(scores)} ({count / len(scores):.0%})" if scores else "-"


def row(name, scores):
    failing = [each for each in scores if each.counts]
    hung = [each for each in failing if each.trial.outcome == "hung"]
    return [
        name,
        str(len(scores)),
        share(failing, lambda each: each.first),
        share(failing, lambda each: each.named),
        share(failing, lambda each: each.near),
        share([each for each in failing if each.trial.mutant.rank is not None], lambda each: each.blames_its_rank),
        share(hung, lambda each: each.verdict in ("hung", "likely")),
        share([each for each in scores if each.trial.outcome != "hung"], lambda each: each.false_alarm),
    ]


def table(title, key, scores):
    """In Markdown, with a row for each value of `key`."""
    heads = [title, "mutants", "planted line first", "among three", "or its statement", "rank"]
    heads += ["hangs called hung", "others called hung"]
    rows = [row(name, [each for each in scores if key(each) == name]) for name in sorted(set(map(key, scores)))]
    rows = [heads, ["---"] * len(heads), *rows, row("all", scores)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in rows)


def summary(scores):
    parts = [
        table("fault", lambda each: each.trial.mutant.fault, scores),
        table("program", lambda each: each.trial.mutant.program, scores),
        table("setting", lambda each: setting(each.trial.mutant), scores),
        table("outcome", lambda each: each.trial.outcome, scores),
    ]
    for differ, word in ((True, "differ"), (False, "agree")):
        if finished := [each for each in scores if each.trial.replicas_differ is differ and not each.trial.attached]:
            told = share(finished, lambda each: "ranks-diverged" in each.trial.notices)
            parts.append(f"`ranks-diverged` where the replicas {word}: {told}")
    if times := [each.trial.seconds for each in scores if each.trial.seconds]:
        parts.append(f"attach took {statistics.median(times):.1f} s at the median, and {max(times):.1f} s at most")
    return "\n\n".join(parts)
