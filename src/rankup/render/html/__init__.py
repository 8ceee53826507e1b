"""A report as one offline page.

The modules here work out where things go, and the templates draw them as HTML and SVG. The page has no
script and loads nothing, and its content security policy holds it to that. Every value passes through
`inert` and then Jinja's escaping on its way in, so no template has to remember either.
"""

from __future__ import annotations

import re

import jinja2
from markupsafe import Markup

from rankup import causes, phrases
from rankup.render import tables, wording
from rankup.render.html import charts, matrix, roster, speed_map, timeline, topology
from rankup.report import Report
from rankup.version import __version__


def format_html(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["prose"] = _prose
    templates.globals.update(
        catalogue={cause.id: cause for cause in causes.every()},
        charts=charts,
        matrix=matrix,
        phrases=phrases,
        roster=roster,
        speed_map=speed_map,
        tables=tables,
        timeline=timeline,
        topology=topology,
        wording=wording,
    )
    return templates.get_template("page.html").render(report=report, version=__version__) + "\n"


def _finalize(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.1f}".removesuffix(".0")
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(phrases.inert_lines(value))
    return value


def _prose(text: str) -> Markup:
    """A sentence, with what it quotes in backticks set as code."""
    parts = re.split(r"`([^`\n]+)`", "\n".join(phrases.inert_lines(text)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts)
    )
