"""Sets the ranks' last collectives side by side, a table for each group. Ranks that did the same share a column."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from ...libraries import is_users
from ...model.base import Frame
from ...model.collectives import Group, Membership, Operation
from ...model.evidence import Evidence
from ...model.ranks import name_ranks, rank_list
from ...model.report import Location

MOST_GROUPS = 6
MOST_COLUMNS = 4
MOST_OPERATIONS = 4  # of the finished, and again of the pending


@dataclass
class CollectiveCell:
    operation: Operation
    pending: bool
    location: Location | None


@dataclass
class Column:
    who: str
    culprit: bool
    membership: Membership
    calls: dict[tuple[bool, int], list[CollectiveCell]] = field(default_factory=dict)  # by `p2p` and number

    def has_not_reached(self, seq: int) -> bool:
        last = max((number for p2p, number in self.calls if not p2p), default=self.membership.issued)
        return last is not None and seq > max(last, self.membership.issued or 0)


@dataclass
class Row:
    label: str
    cells: list[tuple[list[CollectiveCell], bool]]  # the calls, and whether the rank has yet to get there
    differs: bool


@dataclass
class Table:
    key: str
    group: Group
    columns: list[Column]
    rows: list[Row]
    left_out: int  # ranks in further columns
    unrecorded: str  # members that nothing is known of


def compare(evidence: Evidence, culprits: Collection[int]) -> tuple[list[Table], int]:
    """Return tables that compare the ranks' last collectives in the main groups, and how many groups are left out."""
    if not evidence.snapshots:
        return [], 0
    last = evidence.snapshots[-1]
    groups: dict[str, dict[int, Membership]] = defaultdict(dict)
    for process in last.processes:
        for membership in process.memberships:
            if process.rank is not None and (membership.pending or membership.finished or membership.issued):
                groups[membership.group][process.rank] = membership

    def interest(key: str) -> tuple[bool, ...]:
        members = groups[key]
        apart = len({_sequence(membership) for membership in members.values()}) > 1
        return any(one.pending for one in members.values()), apart, any(rank in culprits for rank in members)

    keys = sorted(groups, key=interest, reverse=True)[:MOST_GROUPS]
    tables = [_table(key, last.groups.get(key, Group(())), groups[key], culprits, evidence) for key in keys]
    return tables, len(groups) - len(keys)


def _shown(membership: Membership) -> list[tuple[Operation, bool]]:
    finished = [(operation, False) for operation in membership.finished[-MOST_OPERATIONS:]]
    return finished + [(operation, True) for operation in membership.pending[:MOST_OPERATIONS]]


def _sequence(membership: Membership) -> tuple[object, ...]:
    calls = ((op.seq, op.name, op.sizes, pending and _user_frame(op)) for op, pending in _shown(membership))
    return membership.issued, membership.recorded, len(membership.pending), *calls


def _user_frame(operation: Operation) -> Frame | None:
    return next((frame for frame in operation.stack if is_users(frame.file)), None)


def _location(operation: Operation, evidence: Evidence) -> Location | None:
    if not (frame := _user_frame(operation)):
        return None
    source = evidence.sources.get(frame.key)
    return Location(frame.file, frame.line, frame.function, source.text if source else "")


def _table(
    key: str, group: Group, members: dict[int, Membership], culprits: Collection[int], evidence: Evidence
) -> Table:
    alike = defaultdict(list)
    for rank, membership in sorted(members.items()):
        alike[_sequence(membership)].append(rank)
    ordered = sorted(alike.values(), key=lambda ranks: (not any(rank in culprits for rank in ranks), len(ranks)))
    if len(ordered) > MOST_COLUMNS:  # the odd ones mean little without the usual one beside them
        usual = max(reversed(ordered), key=len)
        ordered = [*[ranks for ranks in ordered if ranks is not usual][: MOST_COLUMNS - 1], usual]
    columns = []
    for ranks in ordered:
        column = Column(name_ranks(ranks), all(rank in culprits for rank in ranks), members[ranks[0]])
        for operation, pending in _shown(column.membership):
            call = CollectiveCell(operation, pending, _location(operation, evidence) if pending else None)
            column.calls.setdefault((operation.p2p, operation.seq), []).append(call)
        columns.append(column)
    rows = [_row(p2p, seq, columns) for p2p, seq in sorted({at for column in columns for at in column.calls})]
    unrecorded = rank_list(set(group.ranks) - set(members))
    return Table(key, group, columns, rows, len(members) - sum(map(len, ordered)), unrecorded)


def _row(p2p: bool, seq: int, columns: list[Column]) -> Row:
    cells = [(column.calls.get((p2p, seq), []), not p2p and column.has_not_reached(seq)) for column in columns]
    kinds = {(call.operation.name, call.operation.sizes) for calls, _ in cells for call in calls}
    # A log may leave out the sizes, which is no difference.
    unlike = len({name for name, _ in kinds}) > 1 or len({sizes for _, sizes in kinds if sizes}) > 1
    return Row(f"p2p #{seq}" if p2p else f"#{seq}", cells, not p2p and (unlike or any(late for _, late in cells)))
