"""Turns what a probe told of torch.distributed into groups and memberships."""

import pickle
import zlib

import msgspec

from ..model.collectives import Group, Membership
from ..model.processes import Process
from . import flight_recorder
from .probes import Message


def apply_groups(process: Process, told: Message, groups: dict[str, Group]) -> dict[str, str]:
    recorded: dict[str, Membership] = {}
    working = set()
    for backend, dump in told.get("recorders", {}).items():
        try:
            entries = flight_recorder.load_dump(dump).get("entries", [])
            recorded |= {membership.group: membership for membership in flight_recorder.memberships(entries)}
        except (pickle.UnpicklingError, KeyError, TypeError, ValueError):  # a layout that we do not know
            continue
        if entries:
            working.add(backend)
    keys, memberships = {}, []
    for group in told.get("groups", ()):
        # Ranks that make groups in different orders give one name to different groups.
        key = keys[group["name"]] = f"{group['name']}/{zlib.crc32(msgspec.json.encode(group['ranks'])):08x}"
        groups.setdefault(key, Group(tuple(group["ranks"]), group["name"], group["backend"], group["timeout_s"]))
        unused = Membership(key, issued=0) if working else Membership(key, issued=group["count"], recorded=False)
        membership = recorded.get(group["name"], unused)
        if membership is unused and working and group["count"]:  # its entries have dropped out of the recorder
            membership.issued = None
        membership.group = key
        memberships.append(membership)
    process.memberships = tuple(memberships)
    return keys
