"""Makes the mutant that a seed and a number stand for."""

import ast
import random
import re
from functools import cache

import msgspec

from . import sites, traces
from .catalogue import PROGRAMS
from .faults import FAULTS

# What planted lines may use.
MODULES = "concurrent.futures logging multiprocessing os queue random socket subprocess sys threading time traceback"
MODULES += " warnings"


class Mutant(msgspec.Struct):
    name: str
    program: str
    fault: str
    source: str
    planted: list[int]  # the answer: the fault's own lines
    statement: list[int]  # the lines of the statement at which it was planted; of a compound one, its head
    rank: int | None


@cache
def ways_to_plant(program):
    """By fault, the weight, the planter and the place of each way."""
    places = sites.places(program.source, traces.load(program))
    return {
        fault: found
        for fault, ways_at in FAULTS.items()
        if (found := [(weight, plant, place) for place in places for weight, plant in ways_at(place)])
    }


def mutant(seed, number):
    chance = random.Random(f"{seed}-{number}")
    (program,) = chance.choices(list(PROGRAMS.values()), [each.weight for each in PROGRAMS.values()])
    ways = ways_to_plant(program)
    fault = chance.choice(list(ways))
    ((_, plant, place),) = chance.choices(ways[fault], [weight for weight, _, _ in ways[fault]])
    edit = plant(chance)
    rank = edit.rank if program.ranks else None
    return Mutant(f"{seed}-{number:03}", program.name, fault, *apply(program.source, edit, place.statement), rank)


def apply(source, edit, statement):
    """The edited source, its planted lines, and the statement's lines in it."""
    head = range(statement.lineno, statement.body[0].lineno if hasattr(statement, "body") else statement.end_lineno + 1)
    imports = [each for each in ast.parse(source).body if isinstance(each, ast.Import | ast.ImportFrom)]
    rows = []  # of text and role
    for line, text in enumerate([*source.splitlines(), ""], 1):
        if line == imports[0].lineno:
            rows += [(f"import {name}", "") for name in missing_imports(source, edit)]
        if line == imports[-1].end_lineno + 1:
            rows += setup_rows(edit)
        rows += inserted_rows(edit, line)
        depth = sum(each.line <= line <= each.last for each in edit.insertions)
        rows.append(("    " * depth + text if text else "", "statement" if line in head else ""))
    lines = ([line for line, (_, role) in enumerate(rows, 1) if role == each] for each in ("planted", "statement"))
    return "\n".join(text for text, _ in rows), *lines


def inserted_rows(edit, line):
    for index, insertion in enumerate(edit.insertions):
        if insertion.line == line:
            depth = sum(each.line <= line <= each.last for each in edit.insertions[:index])
            yield from ((" " * (insertion.column + 4 * depth) + text, "planted") for text in insertion.text.split("\n"))


def setup_rows(edit):
    """A function that the fault calls is part of the answer. A constant is not."""
    lines = "\n".join(filter(None, edit.setup)).splitlines()
    return [(text, "planted" if text.startswith(" ") else "") for text in ["", *lines] if lines]


def missing_imports(source, edit):
    added = "\n".join([*edit.setup, *(each.text for each in edit.insertions)])
    return [name for name in MODULES.split() if re.search(rf"\b{name}\.", added) and f"\nimport {name}\n" not in source]
