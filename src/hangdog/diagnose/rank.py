"""Orders the findings in one way for a live job, a crash and a log alike.

Candidates are taken by tier, then by how few guesses they need, then in the order of `RULES`. One is dropped when a
better one has explained what it is about. So no rule knows of another, and a weaker one never overrules a stronger.

Scores that add up were rejected: nobody could say what a number meant, and each new rule needed a new one. The price
is that no amount of weak evidence outweighs one piece of a higher tier.
"""

from collections.abc import Hashable, Iterable

from ..model.ranks import name_ranks
from ..model.report import Finding
from .job import Actor
from .rules.base import Candidate, Tier

MOST_FINDINGS = 5  # besides those that tell of a fault, which are never cut


def rank(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the possible diagnoses worth reporting, best first, merging those with the same cause and line."""
    alike: dict[Hashable, list[Candidate]] = {}
    explained: set[Hashable] = set()
    for candidate in sorted(candidates, key=lambda each: each.order):
        if candidate.about is not None and candidate.about in explained:
            continue
        likeness = _likeness(candidate)
        if likeness not in alike and _has_room(candidate.tier, len(alike)):
            alike[likeness] = [candidate]
            explained.update((candidate.about, *candidate.explains))
        elif likeness in alike and isinstance(candidate.about, Actor):
            alike[likeness].append(candidate)
            explained.add(candidate.about)  # its own faults are not told, so they stay unexplained
    for first, *others in alike.values():
        _widen(first.finding, [each.finding for each in others])
    return [first for first, *_ in alike.values()]


def _likeness(candidate: Candidate) -> Hashable:
    finding = candidate.finding
    return candidate.about if candidate.tier is Tier.ASIDE else (finding.cause, *finding.locations[:1])


def _has_room(tier: Tier, told: int) -> bool:
    if tier is Tier.ASIDE:
        return told > 0
    return told < (1 if tier >= Tier.DISAGREEMENT else MOST_FINDINGS)


def _widen(finding: Finding, others: list[Finding]) -> None:
    others = [each for each in others if each.rule == finding.rule]
    finding.ranks = sorted({rank for each in (finding, *others) for rank in each.ranks})
    finding.processes = list(dict.fromkeys(process for each in (finding, *others) for process in each.processes))
    if others and len(finding.ranks) > 1:
        finding.evidence.append(f"It is the same on {name_ranks(finding.ranks)}.")
