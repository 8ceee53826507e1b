"""What a rank's stack cannot show of a server or a Ray worker: its steps, and which of its threads works."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterable
from typing import Any

_VLLM = "/vllm/v1/executor/multiproc_executor.py"
# A thread below one of these functions is doing the rank's work. Of two such threads, the earlier counts.
_AT_WORK = (
    (_VLLM, "_execute_worker_rpc"),
    # It waits for the GPU's result, while the main thread waits for the next request already.
    (_VLLM, "enqueue_output"),
    ("/worker_group/thread_runner.py", "_run_target"),
    ("/ray/air/_internal/util.py", "run"),
    ("/ray/_private/function_manager.py", "actor_method_executor"),
)
_FUNCTIONS = {function for _, function in _AT_WORK}
# SGLang's idle loop takes a second at most.
_IDLE_LOOP = 1.5

# An engine calls NCCL past torch, and may always be seen at one line. So its steps are counted.
steps = 0
# Whether an optimizer or DistributedDataParallel has been made here.
trains = False
_stepped_at = _rested_at = -math.inf


def counting_steps(function: Any) -> Any:
    @functools.wraps(function)
    def step(*args: Any, **kwargs: Any) -> Any:
        global steps, _stepped_at
        result = function(*args, **kwargs)
        steps, _stepped_at = steps + 1, time.monotonic()
        return result

    return step


def noting_rests(function: Any) -> Any:
    """For what an engine calls again and again while it has no request."""

    @functools.wraps(function)
    def rest(*args: Any, **kwargs: Any) -> Any:
        global _rested_at
        _rested_at = time.monotonic()
        return function(*args, **kwargs)

    return rest


def rests() -> bool:
    return _stepped_at < time.monotonic() - _IDLE_LOOP < _rested_at


def claim_to_work(stack: Iterable[tuple[str, str]]) -> int:
    """Of a thread, by its files and functions. The highest is the rank's, unless all are 0."""
    found = [(file, function) for file, function in stack if function in _FUNCTIONS]
    for index, (ending, name) in enumerate(_AT_WORK):
        if any(function == name and file.endswith(ending) for file, function in found):
            return len(_AT_WORK) - index
    return 0
