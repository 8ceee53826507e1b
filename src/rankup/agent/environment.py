"""The one place that builds a job's environment."""

from __future__ import annotations

import os
from collections.abc import Mapping

from rankup.agent import nccl_logs, patching
from rankup.agent.directory import Logs
from rankup.host import settings
from rankup.inprocess import swap
from rankup.inprocess.libraries import nccl
from rankup.inprocess.protocol import (
    CHECKPOINTS_VARIABLE,
    LAUNCHER_VARIABLE,
    MOVED_PORT_VARIABLE,
    RESTARTS_VARIABLE,
    SOCKET_VARIABLE,
)
from rankup.job.events import Start
from rankup.launchers.launcher import Launcher, Placement

# None unsets a variable.
Changes = Mapping[str, str | None]


def base(launcher: Launcher, logs: Logs, monitor_address: str) -> dict[str, str]:
    """What is known before the attempt is. It reads files."""
    env = {**os.environ, SOCKET_VARIABLE: monitor_address}
    env["PYTHONPATH"] = patching.python_path(env.get("PYTHONPATH"))
    env.update(nccl_log(logs))
    return changed(env, {LAUNCHER_VARIABLE: "1" if launcher.is_agent else None, RESTARTS_VARIABLE: None})


def nccl_log(logs: Logs) -> dict[str, str]:
    """Nothing, if the user has asked for a log of their own."""
    return (
        logs.nccl.env(nccl_logs.level()) if settings.read().known.keys().isdisjoint(nccl.LOG_SETTINGS) else {}
    )


def of_attempt(launcher: Launcher, start: Start, placement: Placement) -> Changes:
    plan = start.plan
    env: dict[str, str | None] = {CHECKPOINTS_VARIABLE: start.checkpoints or None}
    if plan.backend:
        env[swap.BACKEND_VARIABLE] = plan.backend
        env[swap.REPLACES_VARIABLE] = ",".join(plan.replaces)
    if placement.store_port != (asked := launcher.spec.master_port):
        env[MOVED_PORT_VARIABLE] = f"{asked}:{placement.store_port}"
    if start.restartable:
        env[RESTARTS_VARIABLE] = f"{start.restarts}/{start.max_restarts}"
        env["TORCHELASTIC_RESTART_COUNT"] = str(start.restarts)
        env["TORCHELASTIC_MAX_RESTARTS"] = str(start.max_restarts)
    return env


def changed(env: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**env, **changes}.items() if value is not None}
