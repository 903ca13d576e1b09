"""A rank's history of collectives, which is stored as runs of calls from one place."""

import random

import pytest

from hangdog.model.collectives import History, Site


@pytest.mark.parametrize("seed", range(20))
def test_one_number_has_the_site_that_the_whole_history_gives_it(seed):
    chance = random.Random(seed)
    sites = tuple(Site(name, ()) for name in ("broadcast", "all_reduce", "barrier"))
    # Some indices name no site, and some runs are empty.
    runs = tuple((chance.randint(-1, len(sites)), chance.randint(0, 4)) for _ in range(8))
    history = History(40, sites, runs)
    numbers = range(45)
    assert [history.site_of(number) for number in numbers] == [history.by_number().get(number) for number in numbers]
