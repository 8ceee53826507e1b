"""What a test needs from the machine."""

import importlib.metadata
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


def needs_torch(release, reason):
    """A mark that skips on an older torch than `release`, such as (2, 8)."""
    try:
        installed = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        installed = ()
    return pytest.mark.skipif(installed < release, reason=reason)


needs_gloo_recorder = needs_torch((2, 8), "this torch's Gloo has no Flight Recorder")
