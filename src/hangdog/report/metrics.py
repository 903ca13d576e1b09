"""Renders one node's status as Prometheus metrics, for node_exporter's textfile collector."""

from importlib.util import find_spec
from typing import get_args

from ..model.base import UsageError
from ..model.status import State, Status
from .text import printable


def require() -> None:
    """Raise UsageError if prometheus-client is not installed. Call this before the job starts."""
    if not find_spec("prometheus_client"):
        raise UsageError("--metrics needs prometheus-client: pip install prometheus-client")


def render(status: Status, job: str) -> str:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()
    # Prometheus sets `job` and `instance` itself, and would rename ours.
    labels = {"run": printable(job), "node": printable(status.node)}

    def gauge(name: str, meaning: str, *extra: str) -> Gauge:
        return Gauge(f"hangdog_{name}", meaning, [*labels, *extra], registry=registry)

    for name, meaning, value in (
        ("quiet_seconds", "Time since the job last made progress.", status.quiet_s),
        ("likely_hung", "1 while a stalled job is likely hung.", status.likely_hung),
        ("has_way_out", "1 while a stalled job may end or replace its stuck part by itself.", status.has_way_out),
        ("restarts", "Times that hangdog has restarted the job.", status.attempt),
        ("written_timestamp_seconds", "When these metrics were written.", status.time),
    ):
        gauge(name, meaning).labels(**labels).set(value)
    states = gauge("state", "1 for the state that the job is in, and 0 for the others.", "state")
    for state in get_args(State):
        states.labels(**labels, state=state).set(state == status.state)
    steps = gauge("steps", "Optimizer steps finished since the start of training.", "rank")
    for rank in sorted(status.ranks, key=lambda rank: rank.steps):  # of processes without a rank, the furthest stays
        steps.labels(**labels, rank="" if rank.rank is None else str(rank.rank)).set(rank.steps)
    spent = gauge("time_seconds", "Time of the node's mean rank in each part of the run.", "part")
    for part, seconds in status.spent.items():
        spent.labels(**labels, part=part).set(seconds)
    lines = gauge(
        "costliest_line_seconds", "Time of the node's mean rank at each part's costliest line.", "part", "line"
    )
    for part, at in status.costliest.items():
        lines.labels(**labels, part=part, line=printable(f"{at.file}:{at.line}")).set(at.seconds)
    return generate_latest(registry).decode()
