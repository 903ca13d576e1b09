"""Makes the mutant that a seed and a number stand for."""

import ast
import random
import re
from functools import cache

import msgspec

from . import sites, traces
from .catalogue import PROGRAMS, SCRIPT, Trainer
from .faults import FAULTS

# What planted lines may use.
MODULES = "concurrent.futures logging multiprocessing os queue random socket subprocess sys threading time traceback"
MODULES += " warnings"
# The shares of a trainer's mutants that are an installed package and no checkout, and that run on stand-in GPUs.
INSTALLED, ON_GPUS = 1 / 3, 1 / 4


class Mutant(msgspec.Struct):
    name: str
    program: str
    fault: str
    source: str
    planted: list[int]  # the answer: the fault's own lines
    statement: list[int]  # the lines of the statement at which it was planted; of a compound one, its head
    rank: int | None
    file: str = SCRIPT  # whose text `source` is, from the root of the program
    installed: bool = False
    gpu: bool = False


@cache
def ways_to_plant(program, gpu):
    """By fault, the weight, the planter, the file and the place of each way."""
    traced = traces.load(program, gpu).items()
    places = [(file, place) for file, trace in traced for place in sites.places(program.source(file), trace)]
    return {
        fault: found
        for fault, ways_at in FAULTS.items()
        if (found := [(weight, plant, file, place) for file, place in places for weight, plant in ways_at(place)])
    }


def draw(seed, number, programs):
    """Return a mutant's generator, its program, whether that is an installed package, and whether it runs on GPUs."""
    chance = random.Random(f"{seed}-{number}")
    (program,) = chance.choices(list(programs.values()), [each.weight for each in programs.values()])
    if not isinstance(program, Trainer):
        return chance, program, False, False
    return chance, program, chance.random() < INSTALLED, chance.random() < ON_GPUS and program.runs_on_standin


def mutant(seed, number, programs=PROGRAMS):
    chance, program, installed, gpu = draw(seed, number, programs)
    ways = ways_to_plant(program, gpu)
    fault = chance.choice(list(ways))
    while True:
        ((_, plant, file, place),) = chance.choices(ways[fault], [weight for weight, *_ in ways[fault]])
        edit, source = plant(chance), program.source(file)
        if not missing_imports(source, edit) & imported(source):  # as by `from time import time`
            break
    name, rank = f"{seed}-{number:03}", edit.rank if program.ranks else None
    return Mutant(name, program.name, fault, *apply(source, edit, place.statement), rank, file, installed, gpu)


def healthy(program, gpu=False):
    """Return a program as a mutant in which nothing is planted."""
    return Mutant(
        f"{program.name}{'-gpu' if gpu else ''}", program.name, "none", program.source(), [], [], None, gpu=gpu
    )


def apply(source, edit, statement):
    """The edited source, its planted lines, and the statement's lines in it."""
    head = range(statement.lineno, statement.body[0].lineno if hasattr(statement, "body") else statement.end_lineno + 1)
    imports = [each for each in ast.parse(source).body if isinstance(each, ast.Import | ast.ImportFrom)]
    imports = [each for each in imports if getattr(each, "module", "") != "__future__"]
    rows = []  # of text and role
    for line, text in enumerate([*source.splitlines(), ""], 1):
        if line == imports[0].lineno:
            rows += [(f"import {name}", "") for name in sorted(missing_imports(source, edit))]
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
    return {name for name in MODULES.split() if re.search(rf"\b{name}\.", added) and f"\nimport {name}\n" not in source}


def imported(source):
    """Return the names that a module's `from` imports bind."""
    imports = (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.ImportFrom))
    return {alias.asname or alias.name for each in imports for alias in each.names}
