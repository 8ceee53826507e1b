"""The catalogue as a reference: docs/causes.md, and the wording that `rankup causes` shares with it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from rankup.causes.advice import Facts
from rankup.causes.harmless import HARMLESS
from rankup.causes.model import Cause, Cure
from rankup.causes.releases import KNOWN_FAULTS
from rankup.report import Remedy

_INTRODUCTION = """\
<!-- Generated from src/rankup/causes: rankup causes --markdown > docs/causes.md -->
# Causes

Every finding of `rankup explain`, `run` and `check` names one of these ids. `rankup causes ID` prints the
same text. The advice here is general: a report fills in the ports, interfaces and sizes that it saw, and
keeps only the form for your launcher, platform and NCCL version. It leaves out what the log shows was tried.

The last column says what may cure a failure while the job stays as it is, which guides `run --recover`.
A *symptom* is reported by ranks that suffered from another rank's fault.
"""
_CURES = {Cure.RESTART: "a restart", Cure.NODE: "another node", Cure.NONE: "nothing"}
_FAULTS_HEADING = """\
## Known faults of NCCL

From the release notes of NCCL, RCCL and aws-ofi-nccl. Where the log's release and evidence fit one,
the advice names it.

| Cured in | Since | Fault | Passes for |
|---|---|---|---|"""


def examples(cause: Cause) -> list[str]:
    """A few lines that show the cause."""
    return list(cause.examples)


def told(remedy: Remedy) -> str:
    """A remedy's summary, with its cost."""
    return remedy.summary + (f" Cost: {remedy.cost}." if remedy.cost else "")


def commands(remedy: Remedy) -> list[str]:
    """What to type for a remedy."""
    exports = [f"export {name}={shlex.quote(value)}" for name, value in remedy.env.items()]
    return [*exports, *([remedy.command] if remedy.command else [])]


def page(causes: Sequence[Cause]) -> str:
    """The whole reference, in Markdown."""
    index = [_index_row(cause) for cause in causes]
    harmless = [f"| `{rule.phrases[0]}` | {rule.says} |" for rule in HARMLESS]
    faults = [
        f"| {fault.library} {fault.cured} | {'' if fault.since == '0' else fault.since} | {fault.what} | "
        f"`{fault.causes[0]}` |"
        for fault in KNOWN_FAULTS
    ]
    parts = [
        _INTRODUCTION,
        "\n".join(["| Id | Meaning | May be cured by |", "|---|---|---|", *index, ""]),
        *map(section, causes),
        "\n".join([_FAULTS_HEADING, *faults, ""]),
        "\n".join(["## Lines that can be ignored", "", "| Line | Why |", "|---|---|", *harmless, ""]),
    ]
    return "\n".join(parts)


def _index_row(cause: Cause) -> str:
    meaning = f"{cause.title} (a symptom)" if cause.is_symptom else cause.title
    return f"| [`{cause.id}`](#{cause.id}) | {meaning} | {_CURES[cause.cure]} |"


def section(cause: Cause) -> str:
    """One cause, in Markdown."""
    lines = [f"## {cause.id}", "", f"**{cause.title}.** {cause.about}", ""]
    if shown := examples(cause):
        lines += ["```text", *shown, "```", ""]
    for remedy in cause.advise(Facts()):
        lines.append(f"- **{remedy.kind.capitalize()}:** {told(remedy)}")
        if typed := commands(remedy):
            lines += ["  ```sh", *(f"  {command}" for command in typed), "  ```"]
    return "\n".join([*lines, ""])
