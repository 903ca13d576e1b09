"""Output that advances, and output that only goes round."""

import random

import pytest

from hangdog.collect.activity.output_novelty import OutputNovelty

LINES = 600

WORK = {
    "a counter": lambda n, _: f"tokenized {n} documents",
    "a step and a loss": lambda n, r: f"step {n * 50} {r.random()}",
    "a loss before its step": lambda n, r: f"loss={r.random():.3e} error: {r.random():.2f} it={n}",
    "a counter behind a clock": lambda n, _: f"2026-01-02 10:{n // 60:02}:{n % 60:02},123 INFO shard_{n:04}.tar done",
    "a counter that starts again in each epoch": lambda n, _: f"epoch {n // 250} batch {n % 250}/250",
    "passes over one range": lambda n, _: f"row {n % 100}",
    "a percentage": lambda n, _: f"\rcopied {n / 6:.1f}%",
    "thousands": lambda n, _: f"{n * 700:,} rows",
    "bare numbers": lambda n, _: str(n),
    "new names": lambda _, r: "converted " + "".join(r.choices("ghijklmnop", k=8)),
    "work with a failure now and then": lambda n, _: f"item {n}" if n % 7 else "failed to decode, skipped",
}
NO_WORK = {
    "one line": lambda n, _: "connecting to the server",
    "a retry that counts": lambda n, _: f"Retrying in 8s [Retry {n}/100000].",
    "an attempt": lambda n, _: f"downloading weights (attempt {n})",
    "a wait": lambda n, _: f"Waiting for 3 nodes, round {n}",
    "an exception": lambda n, _: f"ConnectionResetError on request {n}",
    "a counter between failures": lambda n, _: f"request {n} sent\nconnection refused",
    "a clock": lambda n, _: f"[2026-01-02T10:{n // 60:02}:{n % 60:02}] checking the queue",
    "a time in seconds": lambda n, _: f"{1767225600 + n} checking the queue",
    "a duration": lambda n, _: f"no workers after {n} seconds, elapsed: {n}",
    "a gauge": lambda _, r: f"gpu {r.randrange(100)}% memory {r.random() * 80:.2f} GB",
    "random draws": lambda _, r: f"loading sample {r.randrange(10**6)}",
    "request ids": lambda _, r: f"GET /status id=a{r.getrandbits(60):x}1",
    "a download that breaks at one point": lambda n, _: f"got {n % 20} MB" if n % 20 else "read timed out",
}


def last_news(line, seed):
    news, chance = OutputNovelty(), random.Random(seed)
    for number in range(1, LINES):
        news.read(line(number, chance) + "\n", float(number))
    return news.last or 0


@pytest.mark.parametrize("name", WORK)
def test_work_is_news_to_the_end(name):
    assert all(last_news(WORK[name], seed) > LINES - 12 for seed in range(5))


@pytest.mark.parametrize("name", NO_WORK)
def test_a_loop_soon_has_no_news(name):
    assert all(last_news(NO_WORK[name], seed) < 25 for seed in range(5))


def test_a_line_that_only_repeats_does_not_count_even_once():
    assert last_news(NO_WORK["one line"], 0) == 0
