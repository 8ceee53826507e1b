"""`rankup causes`: the catalogue."""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from rankup import causes, records
from rankup.causes import Cause, reference
from rankup.render.sheet import Sheet, terminal_width, wants_colour, write


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup causes",
        description="Lists the causes that rankup knows, or describes one: what it is, and what to do.",
        epilog="examples:\n  rankup causes\n  rankup causes p2p-hang",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    cause = parser.add_argument("id", nargs="?", metavar="ID", help="the cause to describe")
    vars(cause)["completions"] = tuple(each.id for each in causes.every())
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown, as in docs/causes.md")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    chosen = None if args.id is None else causes.get(args.id)
    if args.json:
        data = _as_data(chosen) if chosen else [_as_data(each) for each in causes.every()]
        print(json.dumps(data, indent=2))
    elif args.markdown:
        write(reference.section(chosen) if chosen else reference.page(causes.every()), sys.stdout)
    else:
        sheet = Sheet(terminal_width(sys.stdout))
        if chosen:
            _describe(chosen, sheet)
        else:
            _list(sheet)
        write(sheet.text(wants_colour(sys.stdout)), sys.stdout)
    return 0


def _as_data(cause: Cause) -> dict[str, Any]:
    remedies = records.encode(causes.advise(cause.id))
    return {"id": cause.id, "title": cause.title, "about": cause.about, "remedies": remedies}


def _list(sheet: Sheet) -> None:
    width = max(len(cause.id) for cause in causes.every()) + 2
    for cause in causes.every():
        sheet.prose((cause.id.ljust(width), "bold"), cause.title)
    sheet.gap()
    sheet.line(("'rankup causes ID' describes one.", "dim"))


def _describe(cause: Cause, sheet: Sheet) -> None:
    sheet.prose((f"{cause.id}: ", "bold"), cause.title)
    sheet.gap()
    sheet.prose(cause.about)
    sheet.gap()
    for example in reference.examples(cause):
        sheet.line("  ", (example, "dim"))
    for remedy in causes.advise(cause.id):
        sheet.gap()
        sheet.prose((f"{remedy.kind.capitalize()}: ", "bold"), reference.told(remedy))
        for command in reference.commands(remedy):
            sheet.line("    ", (command, "cyan"))
