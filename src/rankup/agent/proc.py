"""Reads /proc beside the agent's loop, which must never block."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# Apart from the loop's own threads, which a file system that hangs can use up.
_THREADS = ThreadPoolExecutor(4, "rankup-proc")


async def read_proc(read: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, read)
