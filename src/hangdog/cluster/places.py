"""Decides which supervisors run the job. It has a fixed number of *places*, and a node without one stands by."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..fs import create, listing
from ..model.nodes import host_of, node_name
from .identity import NodeIdentity
from .messages import Answer, End

Roster = dict[str, int | None]  # each node's place; None where the launcher's rendezvous gives it one


def folder_of(run_folder: Path, identity: NodeIdentity) -> Path:
    return run_folder / "cluster" / identity.launch / identity.places


def take_place(run_folder: Path, identity: NodeIdentity) -> NodeIdentity:
    """Return the identity of a supervisor that starts now, with its place if it could claim one.

    One that finds its place taken gets a name of its own, since the node that it comes for may have had the same.
    """
    for each in reversed((folder := folder_of(run_folder, identity), *folder.parents[:2])):
        each.mkdir(0o700, exist_ok=True)
    if identity.index is not None and identity.index >= identity.size:
        return replace(identity, stands_by=True)
    taken = set(listing(folder))
    for place in range(identity.size) if identity.index is None else [identity.index]:
        if str(place) not in taken and create(folder / str(place), b""):
            return replace(identity, place=place)
    name = identity.node if identity.index is None else node_name(host_of(identity.node), os.urandom(2).hex())
    return replace(identity, node=name, stands_by=True)


def assign(answers: Mapping[str, Answer], end: End, size: int, least: int) -> Roster:
    """Return who is to run the next attempt, of the nodes that are ready. There may be too few.

    A node keeps its place unless it is at fault and another with fewer faults stands by, or the job can do without it.
    """

    def faults(node: str) -> int:
        return end.faults.get(host_of(node), 0)

    ready = sorted((node for node, answer in answers.items() if answer.ready), key=lambda node: (faults(node), node))
    spares, roster = [node for node in ready if answers[node].stands_by], Roster()
    for node in (each for each in ready if each not in spares):
        if len(roster) < size and ((place := answers[node].place) is None or place not in roster.values()):
            roster[node] = place
    for place in sorted(set(range(size)).difference(roster.values())):
        if spares and len(roster) < size:
            spares.remove(chosen := next((each for each in spares if answers[each].index == place), spares[0]))
            roster[chosen] = place
    for node in sorted((each for each in roster if host_of(each) in end.faulty), key=faults, reverse=True):
        if spares and faults(spares[0]) < faults(node):
            roster[spares.pop(0)] = roster.pop(node)
        elif len(roster) > least and not answers[node].stands_by:
            del roster[node]
    return roster


def head_of(roster: Roster, answers: Mapping[str, Answer], end: End, is_static: bool) -> str:
    """Return the address at which the ranks are to meet, or "" if the one in the job's command will still do."""
    first = min(roster, key=lambda node: (roster[node] or 0, node))
    has_changed = end.faults or any(answers[node].stands_by for node in roster)
    has_head = any(answers[node].is_head for node in ([first] if is_static else roster))
    return answers[first].address if has_changed and not has_head else ""
