"""Where a node learns the shape of its job."""

from __future__ import annotations

import argparse

from rankup.launch import flags
from rankup.wire.layout import Layout


def find_layout(args: argparse.Namespace, script: str = "") -> Layout:
    return flags.read_layout(args, script)
