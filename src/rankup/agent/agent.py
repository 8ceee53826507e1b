"""One node's event loop: it reports what it sees, and carries out what is decided."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from rankup import records
from rankup.agent import notes, secrets
from rankup.agent.attempts import AttemptRunner
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.directory import RunDirectory
from rankup.control.link import beat_interval
from rankup.control.messages import Topic
from rankup.control.plane import ControlPlane
from rankup.coordinator import reports
from rankup.coordinator.coordinator import Coordinator, audience
from rankup.job import events
from rankup.job.events import Action, Event, Finish, NodeEvent, SharedAction
from rankup.job.failures import USER_SIGNALS, exit_status
from rankup.job.nodes import NODE_0, Contact
from rankup.job.state import JobState, Phase
from rankup.report import Finding, Report

EVENTS = Topic[NodeEvent]("events", NodeEvent)
ACTIONS = Topic[SharedAction | events.Placed]("actions", SharedAction | events.Placed)
# Seconds between two looks at the state: while a decision is near, and at most while none is.
_BUSY_TICK, _LONGEST_TICK = 0.05, 1.0
# After a pause this long, as by SIGSTOP, the state is stale until the nodes have been heard again.
_PAUSE = 2.0
_QUOTES_THE_JOB = (events.Failed, events.Snapshots, events.BlindSpot)


class Agent:
    def __init__(
        self, config: RunConfig, plane: ControlPlane, directory: RunDirectory, checks: Checks
    ) -> None:
        self.plane, self._config = plane, config
        self.state = JobState.after_rendezvous(plane.nodes, plane.here, config.policy)
        self.coordinator = Coordinator(
            self.state, lambda error: notes.say(f"a report on the job has failed: {error!r}")
        )
        self.runner = AttemptRunner(config, plane, directory, checks, self.state, self.emit, self._spawn)
        self.heard_the_end_from_master = False
        self._began = self._decided_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._finish: asyncio.Future[Finish] = asyncio.get_running_loop().create_future()
        # Once the coordinator has failed, the job goes on without it, and only these nodes' ends count.
        self.broken = False
        self._ended: set[int] = set()

    def now(self) -> float:
        return round(time.monotonic() - self._began, 3)

    async def run(self) -> Finish:
        """Until the job is over. Its last processes may still be running."""
        plane = self.plane
        plane.on_join, plane.on_contact = self._on_join, self._on_contact
        if plane.is_node_0:
            plane.listen(EVENTS, self._on_event)
        else:
            plane.listen(ACTIONS, self._on_action)
        for node, link in plane.links.items():
            if link.contact is not Contact.CONNECTED:
                self._on_contact(node)
        self.runner.begin()
        self._spawn(self._beat())
        self._decide_in(0)
        return await self._finish

    def emit(self, event: NodeEvent) -> None:
        """Something has happened on this node."""
        with self._guarded():
            event = _scrubbed(event)
            if not self.plane.is_node_0:
                self.plane.send(EVENTS, event, [NODE_0])
            elif isinstance(event, events.Placed):
                self.plane.send(ACTIONS, event, self.state.members)
        self._on_event(self.plane.here, event)

    def on_signal(self, number: int, at: float) -> None:
        group = self.runner.group
        if number == signal.SIGWINCH:
            if group:
                group.output.resize()
            return
        if number not in USER_SIGNALS:
            self.runner.signals.append((number, at))
        elif group:
            self._spawn(group.pass_on(number, at))
        self.emit(events.Signalled(number))

    def _on_event(self, node: int, event: Event) -> None:
        if isinstance(event, events.CommandEnded):
            self._ended.add(node)
        with self._guarded():
            self.coordinator.record(self.now(), node, event)
        if not isinstance(event, events.Heartbeat):
            self._decide_in(0)

    def _on_join(self, node: int) -> None:
        self._on_event(node, events.Joined(self.plane.nodes[node]))
        if self.broken:
            self.plane.send(ACTIONS, events.Withdraw(), [node])

    def _on_contact(self, node: int) -> None:
        link = self.plane.links[node]
        link_down = link.contact is not Contact.CONNECTED and self.plane.own_link_is_down()
        self._on_event(node, events.ContactChanged(link.contact, round(link.unheard_for, 3), link_down))

    def _on_action(self, node: int, action: SharedAction | events.Placed) -> None:
        with self._guarded():
            self.coordinator.record(self.now(), node, action)
            if not isinstance(action, events.Placed):
                self._carry_out(action, node)
        self._decide_in(0)

    def _decide_in(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._timer and self._timer.when() > loop.time() + seconds:
            self._timer.cancel()
            self._timer = None
        self._timer = self._timer or loop.call_later(seconds, self._decide)

    def _decide(self) -> None:
        self._timer, state = None, self.state
        if self._finish.done():
            return
        if time.monotonic() - self._decided_at > _PAUSE and not self.runner.signals:
            self._decided_at = time.monotonic() + _PAUSE
        if self._decided_at <= time.monotonic():
            with self._guarded():
                for action in () if self.broken else self.coordinator.decisions(self.now()):
                    if self.plane.is_node_0 and isinstance(action, SharedAction):
                        self.plane.send(ACTIONS, action, audience(state, action))
                    self._carry_out(action, state.here)
            self._decided_at = time.monotonic()
        if self.broken and (finish := self._finish_without_coordinator()):
            self._end(finish)
        calm = state.attempt.doomed_at is None or state.phase is not Phase.RUNNING
        # A look goes through all nodes, and those of a large job seldom have news.
        idle_tick = min(beat_interval(len(self.plane.links)) / 2, _LONGEST_TICK)
        self._decide_in(idle_tick if calm else _BUSY_TICK)

    def _carry_out(self, action: Action, decider: int) -> None:
        if note := getattr(action, "note", ""):
            notes.say(note)
        if isinstance(action, (events.TakeSnapshots, events.CollectProfiles)):
            self._spawn(self._answer(action, decider))
        elif not isinstance(action, Finish):
            self.runner.carry_out(action)
        elif self.state.phase is Phase.FINISHED:
            self.heard_the_end_from_master = decider == NODE_0
            self._end(action)

    async def _answer(self, order: events.TakeSnapshots | events.CollectProfiles, asker: int) -> None:
        monitor = self.runner.group.monitor if self.runner.group else None
        answer: NodeEvent
        if isinstance(order, events.TakeSnapshots):
            answer = _scrubbed(events.Snapshots(order.round, await monitor.snapshots() if monitor else ()))
        else:
            profiles = await monitor.profiler.collect(monitor.living(), order) if monitor else ()
            answer = events.Profiles(order.round, profiles)
        if asker == self.plane.here:
            self._on_event(asker, answer)
        else:
            self.plane.send(EVENTS, answer, [asker])

    async def _beat(self) -> None:
        interval = heartbeat_interval(len(self.plane.nodes), self._config.policy.first_look)
        while True:
            await asyncio.sleep(interval)
            with self._guarded():
                self.runner.beat()

    def _end(self, finish: Finish) -> None:
        if not self._finish.done():
            self.runner.expect_end()
            self._finish.set_result(finish)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def guarded() -> None:
            with self._guarded():
                await work

        self._tasks.add(task := asyncio.create_task(guarded()))
        task.add_done_callback(self._tasks.discard)
        # A task that is cancelled before its first step never gets to `work`.
        task.add_done_callback(lambda _: work.close())
        return task

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault of ours costs the diagnosis and not the job."""
        try:
            yield
        except Exception as error:
            if not self.broken:
                self.broken = True
                self.runner.give_up()
                notes.say(f"monitoring has failed, and the job goes on without it: {error!r}")
                if self.plane.is_node_0:
                    self.plane.send(ACTIONS, events.Withdraw(), self.plane.links)

    def _finish_without_coordinator(self) -> Finish | None:
        """A signal must get through, and an ended job must end."""
        host, group = self.plane.nodes[self.plane.here].hostname, self.runner.group
        if self.runner.signals:
            number = self.runner.signals[0][0]
            return Finish(
                Report("run", "failed", (reports.stopped_by_signal(host, number),)), 128 + number, number
            )
        if self.runner.is_busy or (group and group.tree.status is None):
            return None
        status = group.tree.status if group else 1
        if status:
            summary = f"The job ended with status {status} on {host}, unwatched."
            failure = Finding("insufficient-evidence", "possible", summary)
            return Finish(Report("run", "failed", (failure,)), exit_status(status))
        # The others may still need this node's port.
        running = [
            node for node, link in self.plane.links.items() if link.channel and node not in self._ended
        ]
        return None if self.plane.is_node_0 and running else Finish(Report("run", "ok"), 0)


def heartbeat_interval(nodes: int, first_look: float) -> float:
    """In a large job each node speaks less often, so that node 0's work does not grow."""
    return max(min(1.0, first_look / 4), beat_interval(nodes) - 0.5)


def _scrubbed(event: NodeEvent) -> NodeEvent:
    if isinstance(event, _QUOTES_THE_JOB) and secrets.are_set():
        return records.decode(type(event), secrets.scrub(records.encode(event)))
    return event
