"""What each statement of a program did in a healthy run. It is stored, so that a seed always gives the same mutants.

The traces of other people's trainers quote their code, so those are taken when first needed, and kept in the cache.
"""

import ast
import hashlib
import itertools
import json
import math
import os
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import msgspec

from benchmarks.trainers import RELEASES
from tests.support.jobs import Job

from .catalogue import HERE, SCRIPT, Trainer

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hangdog-mutation"


class Outlier(msgspec.Struct):
    """A test on the local data that is true on one visit alone."""

    expression: str
    above: bool
    threshold: float
    rank: int


class Site(msgspec.Struct, omit_defaults=True):
    visits: dict[int, int]  # by rank; the most in any one process
    rank_spellings: list[str] = []
    outliers: list[Outlier] = []
    binds: float = 0  # the share of visits on which it is the first to bind a name that later statements read


class Trace(msgspec.Struct):
    digest: str  # of the source
    sites: dict[int, Site]  # by the statement's first line
    beneath: dict[int, list[str]]  # by line, the kinds of call that ran under it


def digest(source):
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def between(low, high):
    """A number with few digits in the middle half of a range."""
    middle = (low + high) / 2
    roundings = (round(middle, digits) for digits in itertools.count())
    return next(each for each in roundings if abs(each - middle) <= (high - low) / 4)


def outliers(visits):
    for expression in sorted(set.intersection(*(set(each["values"]) for each in visits))):
        values = sorted((each["values"][expression], each["rank"]) for each in visits)
        if len(values) < 2 or not all(math.isfinite(value) for value, _ in values):
            continue
        for above, (extreme, rank), (nearest, _) in ((False, *values[:2]), (True, *values[:-3:-1])):
            if not math.isclose(extreme, nearest, rel_tol=1e-3):  # or another processor's rounding could swap them
                yield Outlier(expression, above, between(*sorted((extreme, nearest))), rank)


def names(nodes, context):
    return {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, context)}


def results(source):
    """By line, the names that a statement binds and the rest of its function reads."""
    found = {}
    for function in (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        for statement in (each for each in nodes[1:] if isinstance(each, ast.stmt)):
            later = [each for each in nodes if getattr(each, "lineno", 0) > statement.end_lineno]
            found[statement.lineno] = names(ast.walk(statement), ast.Store) & names(later, ast.Load)
    return found


def site(visits, bound):
    by_process = Counter((each["rank"], each["pid"]) for each in visits)
    return Site(
        {rank: count for (rank, _), count in sorted(by_process.items(), key=lambda item: (item[0][0], item[1]))},
        sorted(set.intersection(*(set(each["ranks"]) for each in visits))),
        list(outliers(visits)),
        round(sum(not bound <= set(each["names"]) for each in visits) / len(visits), 2),
    )


def summarise(source, notes):
    visits, beneath = defaultdict(list), defaultdict(set)
    for each in sorted(notes, key=lambda each: each["line"]):
        if "beneath" in each:
            beneath[each["line"]].add(each["beneath"])
        else:
            visits[each["line"]].append(each)
    bound = results(source)
    while_importing = {each["line"] for each in notes if "importing" in each}
    sites = {line: site(each, bound[line]) for line, each in visits.items() if line not in while_importing}
    return Trace(digest(source), sites, {line: sorted(kinds) for line, kinds in beneath.items()})


def take(program, gpu=False):
    """Return the trace of each file that is on the way to a collective, a step, a loader or a handover."""
    notes = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="trace-") as name:
        folder = Path(name)
        command = [*program.launcher(), str(HERE / "tracer.py"), *program.lay_out(folder)[1]]
        with Job(folder, command, program.environment(folder, gpu)) as job:
            if job.process.wait():
                raise SystemExit(f"{program.name} is not healthy: it exited with {job.process.returncode}")
        for each in map(json.loads, (folder / "visits.jsonl").read_text().splitlines()):
            notes[each["file"]].append(each)
    if isinstance(program, Trainer):
        del notes[SCRIPT]  # It is ours.
    files = (file for file in sorted(notes) if any("beneath" in each for each in notes[file]))
    return {file: summarise(program.source(file), notes[file]) for file in files}


def path_of(program, gpu):
    if isinstance(program, Trainer):
        return CACHE / f"{program.name}{'-gpu' if gpu else ''}-{digest(RELEASES[program.name] + program.source())}.json"
    return HERE / "traces" / f"{program.name}.json"


def store(program, gpu=False):
    path = path_of(program, gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(take(program, gpu)) + b"\n")


def load(program, gpu=False):
    if not path_of(program, gpu).exists():
        store(program, gpu)
    traces = msgspec.json.decode(path_of(program, gpu).read_bytes(), type=dict[str, Trace])
    if any(trace.digest != digest(program.source(file)) for file, trace in traces.items()):
        raise SystemExit(f"{program.name} has changed since it was traced: run with --trace --program {program.name}")
    return traces
