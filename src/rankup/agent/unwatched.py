"""Once the coordinator has failed, a signal must still get through, and an ended job must end."""

from __future__ import annotations

from rankup.agent.attempts import AttemptRunner
from rankup.cause_id import CauseId
from rankup.control.plane import ControlPlane
from rankup.coordinator import reports
from rankup.job.events import Finish
from rankup.job.failures import exit_status
from rankup.report import Finding, Report


def finish(runner: AttemptRunner, plane: ControlPlane, exited: set[int]) -> Finish | None:
    """`exited` has the nodes whose command has."""
    host, group = plane.nodes[plane.here].hostname, runner.group
    if runner.signals:
        number = runner.signals[0][0]
        return Finish(
            Report("run", "failed", (reports.stopped_by_signal(host, number),)), 128 + number, number
        )
    status = group.status if group else 1
    if runner.is_busy or status is None:
        return None
    if status:
        summary = f"The job ended with status {status} on {host}, unwatched."
        failure = Finding(CauseId.INSUFFICIENT_EVIDENCE, "possible", summary)
        return Finish(Report("run", "failed", (failure,)), exit_status(status))
    # The others may still need this node's port.
    running = [node for node, link in plane.links.items() if link.channel and node not in exited]
    return None if plane.is_node_0 and running else Finish(Report("run", "ok"), 0)
