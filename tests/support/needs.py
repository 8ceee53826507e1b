"""What a test needs from the machine."""

import os
import shutil

import pytest


def need(available, reason):
    """Skip where something is missing, except in CI, which must run everything."""
    if available:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip: {reason}")
    pytest.skip(reason)


def need_program(*names):
    for name in names:
        need(shutil.which(name), f"{name} is not installed")
