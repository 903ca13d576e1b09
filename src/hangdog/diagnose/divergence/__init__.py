"""Finds the branch in the job's source at which the ranks diverged, and why.

Three things bear on it: the first collective at which their histories differ, the branches in the source that decide
whether the differing calls are made, and the ways that each rank is seen to have gone there. `suspects` weighs them.
This is a judgement, like all blame, and no proof rests on it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..job import JobIndex
from .branches import find_suspects
from .histories import Difference, first_difference
from .rank_groups import RankGroup
from .suspects import Suspect, Suspicion


@dataclass(frozen=True)
class Comparison:
    groups: Sequence[RankGroup]
    difference: Difference | None
    suspects: Sequence[Suspect]  # the likeliest first

    @property
    def at(self) -> Suspect | None:
        """Return the `if`, loop or `except` at which the ranks took different paths, or None if none is likely."""
        likely = (each for each in self.suspects[:1] if each.grade < Suspicion.POSSIBLE)
        return next((each for each in likely if each.governs_a_call), None)


def compare_ranks(job: JobIndex, groups: Sequence[RankGroup]) -> Comparison:
    difference = first_difference(groups)
    return Comparison(groups, difference, find_suspects(job, groups, difference))
