"""mpi4py: the process's rank, the call that each thread is in, and finished calls as progress.

Its classes are native and cannot be changed, so `COMM_WORLD` becomes an instance of a subclass, with the same handle.
So does every communicator that is split or copied from it.
"""

from __future__ import annotations

import _thread

from .. import hooks, look, page, plugins, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BOTH_CASES = (
    "Barrier",
    "Bcast",
    "Gather",
    "Scatter",
    "Allgather",
    "Alltoall",
    "Reduce",
    "Allreduce",
    "Scan",
    "Exscan",
)
_MAKING = ("Split", "Split_type", "Dup", "Clone", "Create")
_COLLECTIVES = (
    *(*_BOTH_CASES, *map(str.lower, _BOTH_CASES), *_MAKING),
    *("Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Alltoallw", "Reduce_scatter", "Reduce_scatter_block"),
)
# With the place and the name of the argument that gives the peer.
_TRANSFERS = {"Send": (1, "dest"), "Ssend": (1, "dest"), "Recv": (1, "source"), "Probe": (0, "source")}

_calls: dict[int, tuple[str, Any, int, Any]] = {}  # by thread: the name, the members, the number and the peer
_counts: dict[int, int] = {}  # collectives begun, by `_Members.key`


class _Members:
    """The ranks of an MPI communicator. Those with equal ranks count as one, as all must call them in one order."""

    def __init__(self, ranks: list[int], everyone: bool) -> None:
        self.ranks, self.everyone, self.key = ranks, everyone, hash(tuple(sorted(ranks))) & 0xFFFFFFFF


def install(mpi: Any) -> None:
    plain, world = mpi.Intracomm, mpi.COMM_WORLD

    def reduce(self: Any) -> Any:
        return "COMM_WORLD" if self is mpi.COMM_WORLD else plain(self).__reduce__()

    def members(communicator: Any) -> _Members:
        own, everyone = communicator.Get_group(), world.Get_group()
        ranks = mpi.Group.Translate_ranks(own, list(range(own.Get_size())), everyone)
        own.Free()
        everyone.Free()
        _note_rank(world)
        return _Members(ranks, ranks == list(range(world.Get_size())))

    def adopt(made: Any) -> Any:
        return watched(made) if type(made) is plain and made else made

    scope: dict[str, Any] = {"__module__": plain.__module__, "__reduce__": reduce, "_hangdog_members": None}
    for name in _COLLECTIVES:
        scope[name] = _watch(getattr(plain, name), name, members, None, adopt if name in _MAKING else None)
    for name, peer_at in _TRANSFERS.items():
        scope.update(
            {each: _watch(getattr(plain, each), each, members, peer_at, None) for each in (name, name.lower())}
        )
    watched = type(plain.__name__, (plain,), scope)
    mpi.COMM_WORLD = watched(world)
    plugins.facts["exchanges"] = _exchanges
    if mpi.Is_initialized() and not mpi.Is_finalized():
        _note_rank(world)


def _note_rank(world: Any) -> None:
    if world.Get_size() > 1 and "restless" not in page.notes:
        plugins.note_rank(world.Get_rank(), world.Get_size())
        plugins.waits_wake()


def _watch(method: Any, name: str, find_members: Any, peer_at: tuple[int, str] | None, adopt: Any) -> Any:
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        members, thread = self._hangdog_members, _thread.get_ident()
        if members is None and self:
            members = self._hangdog_members = hooks.attempt(find_members, self)
        if members and peer_at:
            _calls[thread] = (name, members, 0, args[peer_at[0]] if len(args) > peer_at[0] else kwargs.get(peer_at[1]))
        elif members:
            number = _counts[members.key] = _counts.get(members.key, 0) + 1
            _calls[thread] = (name, members, number, None)
        try:
            result = method(self, *args, **kwargs)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        finally:
            _calls.pop(thread, None)
        if thread == look.main_ident:  # a side thread's is only a heartbeat
            page.counters[wire.MARKS] += 1
        return adopt(result) if adopt else result

    return hooks.disguise(watched, method)


def _exchanges(_request: wire.Request) -> dict[str, Any]:
    calls = [
        {
            "thread": thread,
            "name": name,
            "group": members.key,
            "ranks": [] if members.everyone else members.ranks,
            "seq": number,
            "peer": members.ranks[peer] if type(peer) is int and 0 <= peer < len(members.ranks) else None,
        }
        for thread, (name, members, number, peer) in list(_calls.items())
    ]
    return {"calls": calls, "begun": dict(_counts)}
