"""A report as a file: the suffix picks the format, and the file appears whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from functools import partial
from pathlib import Path

from rankup.errors import UsageError
from rankup.host.background import patiently
from rankup.report import Report

SUFFIXES = (".json", ".md", ".html")


def format_json(report: Report) -> str:
    """JSON in plain ASCII, so that it is as harmless on a terminal as in a file."""
    return json.dumps(report.to_dict(), indent=2).replace("\x7f", "\\u007f") + "\n"


def check_target(path: Path) -> None:
    """Refuse a place where no report could be written, before the work that would fill it is done."""
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path}: the name must end in .json, .md or .html, which picks the format")
    target = Path(os.path.realpath(path))
    if os.path.isdir(target):
        raise UsageError(f"{path} is a directory")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise UsageError(f"{path} is read-only")
    if _is_stream(path):
        return
    try:
        with contextlib.suppress(FileNotFoundError):
            target.stat()  # The name itself may be too long, or a loop of links.
        draft = _draft_beside(target)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {path} in {target.parent}: {error.strerror}") from None


def write_report(report: Report, path: Path) -> None:
    """Write `report` in the format that the suffix names. On failure, an earlier file stays as it was."""
    write = partial(_write, _format(report, path.suffix.lower()).encode(), path)
    # A job's exit status must get out even if the file system hangs, and so must the news that it does.
    if report.command in ("run", "check"):
        patiently(write)
    else:
        write()


def _write(data: bytes, path: Path) -> None:
    if _is_stream(path):
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    draft = _draft_beside(target)
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _format(report: Report, suffix: str) -> str:
    if suffix == ".html":
        from rankup.render.html import format_html

        return format_html(report)
    if suffix == ".md":
        from rankup.render.markdown import format_markdown

        return format_markdown(report)
    return format_json(report)


def _is_stream(path: Path) -> bool:
    """A pipe or a device is written to, never replaced."""
    return os.path.exists(path) and not os.path.isfile(path)


def _draft_beside(target: Path) -> Path:
    # Every node of a job may write the same name on a shared disk, so a process id is not unique.
    return target.with_name(f".rankup-{os.urandom(6).hex()}.tmp")
