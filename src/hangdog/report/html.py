"""Renders report.html: one file with no script or outside link, so that it can be attached to a bug report."""

import textwrap
from datetime import datetime, timezone
from functools import partial

import jinja2
from markupsafe import Markup
from msgspec.structs import replace

from ..model.base import Frame
from ..model.causes import CATALOGUE
from ..model.evidence import Evidence
from ..model.ranks import name_ranks
from ..model.report import Divergence, Location, Report
from . import words
from .page import collectives, graph, plots
from .text import printable

LONGEST_TEXT = 4000


def _as_text(value: object) -> object:
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return printable(words.clip(str(value), LONGEST_TEXT)) if plain else value


def _listing(evidence: Evidence, at: Location | Divergence) -> list[tuple[int, str]]:
    """Return the numbered source lines around a location, without the indent that they share."""
    source = evidence.sources.get(Frame(at.file, at.line).key)
    if not source or not source.around:
        return [(at.line, at.code.strip())] if at.code else []
    numbers, texts = zip(*source.around, strict=True)
    return list(zip(numbers, textwrap.dedent("\n".join(texts)).split("\n"), strict=True))


def template(name: str, **names: object) -> jinja2.Template:
    """Return a page's template, which escapes and shortens all text. Its macros can use `names`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(f"{__package__}.page", ""),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(names, words=words, name_ranks=name_ranks)
    return environment.get_template(name)


def render(report: Report, evidence: Evidence) -> str:
    finding = report.findings[0] if report.findings else None
    whole = replace(evidence, snapshots=evidence.snapshots[:1]) if evidence.timed_out else evidence
    tables, other_groups = collectives.compare(whole, set(finding.ranks if finding else ()))
    # A log's times only keep the order of its lines.
    dated = evidence.has_clock and evidence.snapshots and evidence.snapshots[-1].time
    return template("report.html", catalogue=CATALOGUE, listing=partial(_listing, evidence)).render(
        report=report,
        finding=finding,
        taken=f"{datetime.fromtimestamp(dated, timezone.utc):%Y-%m-%d %H:%M:%S} UTC" if dated else "",
        graph=graph.layout(finding.chain, report.positions) if finding else None,
        plots=plots.draw(evidence, finding),
        tables=tables,
        other_groups=other_groups,
    )
