"""Finds the newest point from which every rank can go on, from their reports. It does no I/O.

Tensors stand still from one update to the next, and marks hold all that does not. If every rank has a mark from the
beginning of a step with the tensors as they are, the job goes on from there. Otherwise some rank was still in what
follows an update: the scheduler's step, validation, a checkpoint. Nobody can know what that would have done. So the job
goes through its last step again, and the saved tensors take the place of that step's update.
"""

from __future__ import annotations

from collections.abc import Mapping

from .journal import BEGIN, END, key_of
from .states import Document

OWN = "own-"  # starts the name of a part that nothing is known to keep alike on several ranks


class NoAgreement(Exception):
    """Why the reports make no state."""


def manifest_of(reports: Mapping[int, Document], world: int) -> Document:
    if absent := [rank for rank in range(world) if rank not in reports]:
        raise NoAgreement(f"nothing was heard of {_ranks(absent)}")
    updates = sorted({each["update"] for each in reports.values() if "files" in each})
    found, reasons = [], []
    for update in updates:
        try:
            found.append(_manifest_at(update, [reports[rank] for rank in range(world)]))
        except NoAgreement as reason:
            reasons.append(str(reason))
    if not found:
        raise NoAgreement(reasons[0] if reasons else _refusals(reports))
    return max(found, key=lambda each: (each["first_step"], not each["again"]))


def _manifest_at(update: int, reports: list[Document]) -> Document:
    sound = [each for each in reports if "files" in each and each["update"] == update]
    step, base = sound[0]["marks"][key_of(END, update)]
    if odd := [each["rank"] for each in sound if each["marks"][key_of(END, update)] != [step, base]]:
        raise NoAgreement(f"{_ranks(odd)} and rank {sound[0]['rank']} count their steps differently")
    ranks = [_files_of(report, update, sound) for report in reports]
    doubts = [doubt for each in sound for doubt in each["doubts"]]
    again = not all(key_of(BEGIN, update) in each["marks"] for each in reports)
    start = key_of(BEGIN, base if again else update)
    if again and not sound[0]["has_loader"]:
        for report, files in zip(reports, ranks):
            if key_of(END, update) not in report["marks"]:
                raise NoAgreement(f"rank {report['rank']} did not finish step {step}, and no loader marks its start")
            files["start"] = key_of(END, update)
    else:
        for report, files in zip(reports, ranks):
            if report["marks"].get(start, [-1])[0] < step - 1:
                raise NoAgreement(f"rank {report['rank']} was not seen to take a batch for step {step}")
            files["start"] = start
    return {
        "training": sound[0]["training"],
        "step": step,
        "first_step": step - again,
        "again": again,
        "end": key_of(END, update),
        "approximate": list(dict.fromkeys(doubts)),
        "ranks": ranks,
    }


def _files_of(report: Document, update: int, sound: list[Document]) -> Document:
    """Its own files if it wrote them at this update, and else those of its replicas."""
    own = report["marks_file"]
    if "files" in report and report["update"] == update:
        return {"shards": sorted(report["files"].values()), "marks": own, "replica": own, **report["tail"]}
    why = report.get("refused") or f"it is at step {report['step']}"
    shards, replica = [], None
    for part in report["parts"]:
        holders = [each for each in sound if part in each["files"] and _are_alike(part, report, each)]
        if not holders or len({each["digests"][part] for each in holders}) > 1:
            what = f"its `{part[len(OWN) :]}`" if part.startswith(OWN) else "its shard"
            raise NoAgreement(f"no other rank is known to hold {what} for rank {report['rank']} ({why})")
        shards.append(holders[0]["files"][part])
        replica = replica or holders[0]
    if not replica:
        raise NoAgreement(f"rank {report['rank']} had not finished a step ({why})")
    return {"shards": sorted(shards), "marks": own, "replica": replica["marks_file"], **replica["tail"]}


def _are_alike(part: str, one: Document, other: Document) -> bool:
    """By the way that the part is distributed, or else as its samples were each time that both ranks took them."""
    if not part.startswith(OWN):
        return True
    both = one["compared"].keys() & other["compared"].keys()
    return len(both) > 1 and all(one["compared"][at].get(part) == other["compared"][at].get(part) for at in both)


def common_snapshot(snapshots: Mapping[int, list[int]]) -> int | None:
    """The latest update of which every rank has a snapshot."""
    return max(set.intersection(*map(set, snapshots.values())), default=None)


def _refusals(reports: Mapping[int, Document]) -> str:
    by_reason: dict[str, list[int]] = {}
    for rank in sorted(reports):
        by_reason.setdefault(reports[rank]["refused"], []).append(rank)
    return "; ".join(f"{_ranks(ranks)} could not save ({reason})" for reason, ranks in by_reason.items())


def _ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"
