"""Finds the newest point from which every rank can go on, from the ranks' reports. It does no I/O.

Tensors stand still from one update to the next, and captures hold all that does not. If every rank has a capture from
the beginning of a step with the tensors as they are, the job goes on from there. Otherwise some rank was still in what
follows an update: the scheduler's step, validation, a checkpoint. Nobody can know what that would have done. So the job
runs its last step again, and the saved tensors take the place of that step's update.
"""

from __future__ import annotations

from collections.abc import Mapping

from .journal import BEGIN, END, key_of
from .states import DISCOVERED, Document

OWN = "own-"  # starts the name of a group of values that nothing is known to keep alike on several ranks
DRIFTED = "own version of the weights or optimizer state"  # as under local SGD, or an optimizer that shards its state


class NoAgreement(Exception):
    """Raised when the files that the ranks saved make no consistent checkpoint. The message says why."""


def manifest_of(reports: Mapping[int, Document], world: int) -> Document:
    """Return the manifest of the newest consistent checkpoint, given each rank's report of what it has saved."""
    if discovered := [each for each in reports.values() if "files" in each and each["training"] == DISCOVERED]:
        return _manifest_of_one_replica(discovered, world)
    if not any("files" in each for each in reports.values()) and reports:
        raise NoAgreement(_refusals(reports))
    if absent := [rank for rank in range(world) if rank not in reports]:
        raise NoAgreement(f"nothing was heard of {name_ranks(absent)}")
    updates = sorted({each["update"] for each in reports.values() if "files" in each})
    found, reasons = [], []
    for update in updates:
        try:
            found.append(_manifest_at(update, [reports[rank] for rank in range(world)]))
        except NoAgreement as reason:
            reasons.append(str(reason))
    if not found:
        raise NoAgreement(reasons[0])
    return max(found, key=lambda each: (not each["missing"], each["first_step"], not each["again"]))


def _manifest_of_one_replica(reports: list[Document], world: int) -> Document:
    """Choose one rank whose saved model can stand for all ranks, and return a checkpoint manifest of its files."""
    steps = {each["step"] for each in reports}
    local_digests = {(each["step"], each["outside_ddp"]) for each in reports}
    if len({each["layout"] for each in reports}) > 1 or len(local_digests) > len(steps):
        raise NoAgreement("the ranks hold different weights, so none has the whole model: call hangdog.resume()")
    # A step that only some ranks took, they may have taken alone, so the one before it is preferred. A rank further
    # behind has stopped training, as under `join()`, and comes last.
    for step in sorted(steps, key=lambda step: (step != max(steps) - 1, -step)):
        peers = sorted((each for each in reports if each["step"] == step), key=lambda each: each["rank"])
        if (chosen := peers[0])["outside_ddp"] is None or len(peers) > 1 or world == 1:
            break
    else:
        raise NoAgreement("some weights are outside DDP, and no two ranks at the same step show that they are alike")
    caveats = ["random generators and the position in the data are not saved"]
    if any(each["digests"] != chosen["digests"] for each in peers):
        caveats.append("the ranks' weights have drifted apart, and these are one rank's")
    if chosen["outside_ddp"] is not None and len(peers) < world:
        caveats.append(f"weights outside DDP were compared on only {len(peers)} of {world} ranks")
    files = {"shards": _shards_of(chosen), "marks": chosen["marks_file"], "replica": chosen["marks_file"]}
    found = {"training": DISCOVERED, "step": step, "keys": chosen["keys"], "ranks": [{**files, "rank": chosen["rank"]}]}
    return {**found, "approximate": caveats + chosen["doubts"], "nan": _with_nan(peers)}


def _manifest_at(update: int, reports: list[Document]) -> Document:
    writers = [each for each in reports if "files" in each and each["update"] == update]
    step, base = writers[0]["marks"][key_of(END, update)]
    if odd := [each["rank"] for each in writers if each["marks"][key_of(END, update)] != [step, base]]:
        raise NoAgreement(f"{name_ranks(odd)} and rank {writers[0]['rank']} count their steps differently")
    ranks = [_files_of(report, update, writers) for report in reports]
    caveats = [caveat for each in writers for caveat in each["doubts"]]
    heard = [(report, files) for report, files in zip(reports, ranks) if not report.get("is_lost")]
    again = not all(key_of(BEGIN, update) in each["marks"] for each, _ in heard)
    start = key_of(BEGIN, base if again else update)
    if again and not writers[0]["has_loader"]:
        start = key_of(END, update)
        if short := [report["rank"] for report, _ in heard if start not in report["marks"]]:
            raise NoAgreement(f"rank {short[0]} did not finish step {step}, and no loader marks its start")
    for report, _ in heard:
        if start not in report["marks"]:
            raise NoAgreement(f"rank {report['rank']} was not seen to take a batch for step {step}")
        if again and report.get("has_buffers") and key_of(END, update) not in report["marks"]:
            caveats.append(f"rank {report['rank']} did not finish step {step}, so its buffers are a replica's")
    for report, files in zip(reports, ranks):
        files.update(start=start, is_lost=start not in report["marks"])
    began = heard[0][0]["marks"][start][0] if start != key_of(END, update) else step
    return {
        "training": writers[0]["training"],
        "step": step,
        "first_step": min(step - 1, began) if again else step,
        "again": again,
        "end": key_of(END, update),
        "approximate": list(dict.fromkeys(caveats)),
        "missing": [
            f"rank {rank}'s {name if name == DRIFTED else f'`{name}`'}"
            for rank, each in enumerate(ranks)
            for name in dict.fromkeys(each.get("missing", ()))
        ],
        "nan": _with_nan(writers),
        "alike_draws": _alike_draws(reports),
        "ranks": ranks,
    }


def _files_of(report: Document, update: int, writers: list[Document]) -> Document:
    """Return the files that a rank loads on resume: its own if it saved at this optimizer update, else a replica's."""
    own = report["marks_file"]
    if "files" in report and report["update"] == update:
        return {"shards": _shards_of(report), "marks": own, "replica": own, **report["tail"]}
    why = report.get("refused") or f"it is at step {report['step']}"
    shards, missing, replica = [], [], None
    for group in report["parts"]:
        holders = [each for each in writers if group in each["files"]]
        alike = [each for each in holders if _are_alike(group, report, each)]
        may_lack = not report.get("has_snapshot")  # A snapshot lacks nothing.
        is_exact = len({frozenset(each["files"][group]) for each in alike}) == 1
        if is_exact or (may_lack and holders and not group.startswith(OWN)):
            shards += (stand_in := (alike or holders)[0])["files"][group]
            replica = replica or stand_in
            missing += [] if is_exact else [DRIFTED]
        elif may_lack and group in report.get("dispensable", ()):
            missing.append(group.removeprefix(OWN))
        else:
            what = f"its `{group.removeprefix(OWN)}`" if group.startswith(OWN) else "its shard"
            raise NoAgreement(f"no other rank is known to hold {what} for rank {report['rank']} ({why})")
    if not replica:
        raise NoAgreement(f"rank {report['rank']} had not finished a step ({why})")
    files = {"shards": sorted(shards), "marks": own, "replica": replica["marks_file"]}
    return {**files, "missing": missing, **replica["tail"]}


def _shards_of(report: Document) -> list[str]:
    return sorted(name for names in report["files"].values() for name in names)


def _with_nan(reports: list[Document]) -> list[str]:
    """Return the keys of the tensors in which any of these ranks has found NaN as it wrote them."""
    return sorted({key for each in reports for key in each["nan"]})


def _are_alike(group: str, one: Document, other: Document) -> bool:
    """Return whether two ranks' reports show equal values for a group of tensors, by placement or past checksums."""
    both = one["compared"].keys() & other["compared"].keys()
    were_equal = all(one["compared"][at].get(group) == other["compared"][at].get(group) for at in both)
    return were_equal and (len(both) > 1 or not group.startswith(OWN))


def _alike_draws(reports: list[Document]) -> list[str]:
    """Return the names of the random generators that had the same state on all ranks, whenever they were compared."""
    draws = [each.get("draws", {}) for each in reports]
    pairs = [(draws[0][at], other[at]) for other in draws[1:] for at in draws[0].keys() & other.keys()]
    names = pairs[0][0] if pairs else ()
    return [name for name in names if all(one.get(name) == other.get(name) for one, other in pairs)]


def common_snapshot(snapshots: Mapping[int, list[int]]) -> int | None:
    """Return the highest optimizer update count that is in every rank's list of periodic checkpoints, or None."""
    return max(set.intersection(*map(set, snapshots.values())), default=None)


def _refusals(reports: Mapping[int, Document]) -> str:
    by_reason: dict[str, list[int]] = {}
    for rank in sorted(reports):
        by_reason.setdefault(reports[rank]["refused"], []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} could not save ({reason})" for reason, ranks in by_reason.items())


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:8]))}{more}"
