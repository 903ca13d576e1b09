"""Groups the ranks by the place in the code at which they have stopped."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...libraries import users
from ...model.base import Stack
from ...model.processes import Process
from ..job import JobIndex

MOST_GROUPS = 6


@dataclass(eq=False)
class RankGroup:
    processes: list[Process]
    stack: Stack  # empty for those that have finished, and for those that are not `placed`
    placed: bool = True
    lead: int = 0  # as in `RanksAtCall`

    @property
    def representative(self) -> Process:
        """Return the first rank whose collective history is known. A large job leaves most of them out."""
        known = (process for process in self.processes if any(each.history for each in process.memberships))
        return next(known, self.processes[0])


def group_by_position(job: JobIndex, call_sites: Mapping[int, tuple[Stack, int]]) -> list[RankGroup]:
    """Group the ranks by the stack at which they stopped, smallest group first.

    `call_sites` gives a waiting rank's stack, and by how many collectives it is ahead of others on that line.
    """
    found: dict[object, RankGroup] = {}
    for rank, process in sorted(job.ranks.items()):
        site, lead = call_sites.get(rank, ((), 0))
        stack = site or process.last_stack
        placed = bool(stack or (process.is_done if process.exit else process.probe == "answered"))
        key = (users(stack), stack[:1], placed, lead)
        if key not in found:
            found[key] = RankGroup([], stack, placed, lead)
        found[key].processes.append(process)
    ordered = sorted(found.values(), key=lambda each: sum(len(process.ranks) for process in each.processes))
    return ordered[:-1][: MOST_GROUPS - 1] + ordered[-1:]
