"""The name of a rank's world. One job can have several, such as a trainer's and an inference engine's."""

from __future__ import annotations

import contextlib
import os
import re
from types import FrameType
from typing import Any

from .protocol import ENGINES, MOVED_PORT_VARIABLE, RAY_VARIABLE


def name(arguments: dict[str, Any], caller: FrameType | None) -> str:
    """KIND-STORE, from a call of init_process_group. Hosts are left out, since ranks may spell them apart."""
    store = "store"
    with contextlib.suppress(Exception):
        store = re.sub(r"\W", "", _store(arguments), flags=re.ASCII)[-8:] or store
    return f"{_kind(caller)}-{store}"


def _kind(frame: FrameType | None) -> str:
    while frame:
        if (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in ENGINES:
            return package
        frame = frame.f_back
    return "ray" if RAY_VARIABLE in os.environ else "world"


def _store(arguments: dict[str, Any]) -> str:
    """Its port, or its file."""
    from urllib.parse import urlparse

    store: Any = arguments.get("store")
    url = urlparse(arguments.get("init_method") or "env://")
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if store is not None:
        found = str(getattr(store, "port", None) or store.path)
    else:
        found = os.environ["MASTER_PORT"] if url.scheme == "env" else str(url.port or url.path)
    # Where rankup has moved the store, the nodes reach it through different ports.
    old, _, new = os.environ.get(MOVED_PORT_VARIABLE, "").partition(":")
    return old if found == new else found
