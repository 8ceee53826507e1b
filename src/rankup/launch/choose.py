"""Picks the adapter for a command line."""

from __future__ import annotations

import argparse
import shutil

from rankup.errors import UsageError
from rankup.launch.launcher import Launcher
from rankup.launch.layout import find_layout
from rankup.launch.torchrun import Torchrun


def for_script(args: argparse.Namespace, unknown_flags: list[str], script: list[str]) -> Launcher:
    return Torchrun(args, unknown_flags, script, find_layout(args, script[0]))


def for_command(args: argparse.Namespace, argv: list[str]) -> Launcher:
    if not shutil.which(argv[0]):
        raise UsageError(f"{argv[0]}: no such program. For a Python script, leave out the --.")
    return Launcher(argv, find_layout(args))
