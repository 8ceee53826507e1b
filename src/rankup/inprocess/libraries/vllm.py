"""vLLM: its workers' steps, and the exceptions that they only log."""

from __future__ import annotations

from typing import Any

from .. import channel, exceptions, protocol, serving
from ..rank import this_process

# The engine does not outlive an exception in one of these. It does in others, such as a user's own call.
_VITAL = {
    *("determine_available_memory", "initialize_from_config", "compile_or_warm_up_model"),
    *("execute_model", "sample_tokens", "execute_dummy_batch", "get_output"),
}


def watch_workers(executor: Any) -> None:
    def on_logged(message: str, error: Exception) -> None:
        import traceback

        if not this_process.is_rank:
            return
        if message.startswith("WorkerProc failed"):
            exceptions.report(error)
        elif any(frame.f_code.co_name in _VITAL for frame, _ in traceback.walk_tb(error.__traceback__)):
            exceptions.report_caught(error)

    executor.MessageQueue.dequeue = serving.counting_steps(executor.MessageQueue.dequeue)
    exceptions.when_logged(executor.logger, on_logged)


def watch_engine(core: Any) -> None:
    """With one GPU, the engine is the rank."""
    engine = core.EngineCoreProc
    engine._process_engine_step = serving.counting_steps(engine._process_engine_step)


def notice_dead_engine(async_llm: Any) -> None:
    """The server then shuts down, and exits with 0."""

    def on_logged(message: str, _: Exception) -> None:
        if message.startswith("AsyncLLM output_handler failed"):
            channel.call(protocol.EngineDied(kind="engine died"))

    exceptions.when_logged(async_llm.logger, on_logged)
