"""Conditions that set a fault off, written as a script's author might have written them."""

import random
from dataclasses import dataclass

from .traces import between

RANK_FROM_ENVIRONMENT = 'int(os.environ.get("RANK", 0))'
ON_THE_DATA = 0.7  # the share of conditions that test a tensor, where one will do


@dataclass(frozen=True)
class Trigger:
    when: str
    unless: str
    rank: int | None = None  # on which it fires
    setup: str = ""  # for the top of the module


def once(site, chance):
    """A condition that is true on one visit to the statement, on one rank."""
    if site.outliers and chance.random() < ON_THE_DATA:
        outlier = chance.choice(site.outliers)
        signs = (">", "<=") if outlier.above else ("<", ">=")
        return Trigger(*(f"{outlier.expression} {sign} {outlier.threshold:.9g}" for sign in signs), outlier.rank)
    seed, name = chance.randrange(10_000), chance.choice(["RNG", "SAMPLING", "JITTER"])
    draws = sorted((draw, rank) for rank, count in site.visits.items() for draw in first_draws(seed + rank, count))
    (lowest, rank), (second, _) = [*draws, (1, None)][:2]
    test = f"{name}.random() {{}} {between(lowest, second):.9g}"
    offset = f" + {RANK_FROM_ENVIRONMENT}" if any(site.visits) else ""
    return Trigger(test.format("<"), test.format(">="), rank, f"{name} = random.Random({seed}{offset})")


def first_draws(seed, count):
    generator = random.Random(seed)
    return [generator.random() for _ in range(count)]


def one_rank(site, chance):
    """A condition that is true on one of the ranks that run the statement: mostly the first."""
    ranks = sorted(site.visits)
    rank = chance.choice([ranks[0]] * 3 + [ranks[-1]])
    spelling = chance.choice(site.rank_spellings or [RANK_FROM_ENVIRONMENT])
    return f"{spelling} == {rank}"
