"""One node's event loop: it reports what it sees, and carries out what is decided."""

from __future__ import annotations

import asyncio
import signal
import time
from functools import partial

from rankup.agent import notes, secrets, unwatched
from rankup.agent.attempts import AttemptRunner
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.diagnostician import Diagnostician
from rankup.agent.directory import RunDirectory
from rankup.agent.preparer import Preparer
from rankup.agent.ras_client import RasClient
from rankup.agent.symptom_reader import SymptomReader
from rankup.agent.tasks import OnError, Tasks
from rankup.agent.worker_group import WorkerGroup
from rankup.control.link import beat_interval
from rankup.control.messages import Topic
from rankup.control.plane import ControlPlane
from rankup.coordinator import diagnosis
from rankup.coordinator.coordinator import Coordinator, audience
from rankup.job import events
from rankup.job.attempts import Phase
from rankup.job.events import Action, Event, Finish, NodeEvent, SharedAction, SharedEvent
from rankup.job.failures import USER_SIGNALS
from rankup.job.nodes import NODE_0, Contact, NodeState, Role
from rankup.job.state import JobState
from rankup.report import Finding

EVENTS = Topic[NodeEvent]("events", NodeEvent)
ACTIONS = Topic[SharedAction | SharedEvent]("actions", SharedAction | SharedEvent)
# Seconds between two calls of the policy: while a decision is near, and at most while none is.
_BUSY_TICK, _LONGEST_TICK = 0.05, 1.0
# After a pause this long, as by SIGSTOP, the state is stale until the nodes have been heard again.
_PAUSE = 2.0
_RAS_TIME = 4.0
_QUOTES_THE_JOB = (events.Failed, events.Snapshots, events.BlindSpot)


class Agent:
    """It owns the job's state. Its parts get what they need of that with each order."""

    def __init__(
        self,
        config: RunConfig,
        plane: ControlPlane,
        directory: RunDirectory,
        checks: Checks,
        on_error: OnError,
    ) -> None:
        self.plane, self._on_error = plane, on_error
        self.state = JobState.after_rendezvous(plane.nodes, plane.here, config.policy)
        self.coordinator = Coordinator(self.state, partial(on_error, "a report on the job has failed"))
        # A fault of ours costs the monitoring and not the job.
        self._tasks = Tasks(self._give_up)
        self.runner = AttemptRunner(config, plane, directory, checks, self.emit, self._tasks.spawn)
        self._preparer = Preparer(config, plane, checks, self.emit, self._tasks.spawn)
        self._diagnostician = Diagnostician(
            partial(self._on_event, plane.here), partial(on_error, "a diagnosis has failed")
        )
        self.ras, self._symptoms = RasClient(), SymptomReader(lambda: checks.result.health)
        self._heartbeat_interval = heartbeat_interval(len(plane.nodes), config.policy.patience)
        self._began = self._decided_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._finish: asyncio.Future[Finish] = asyncio.get_running_loop().create_future()
        self.heard_the_end_from_node_0 = False
        # Once the coordinator has failed, the job goes on without it, and only these nodes' exits count.
        self.broken = False
        self._exited: set[int] = set()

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
        self._preparer.join(plane.nodes[plane.here].late)
        self._tasks.spawn(self._beat())
        self._decide_in(0)
        return await self._finish

    def emit(self, event: NodeEvent) -> None:
        """Something has happened on this node."""
        with self._tasks.guarded():
            event = _scrubbed(event)
            if not self.plane.is_node_0:
                self.plane.send(EVENTS, event, [NODE_0])
            elif isinstance(event, SharedEvent):
                self.plane.send(ACTIONS, event, self.state.members)
        self._on_event(self.plane.here, event)

    def on_signal(self, number: int, at: float) -> None:
        group = self.runner.group
        if number == signal.SIGWINCH:
            if group:
                group.resize()
            return
        if number not in USER_SIGNALS:
            self.runner.signals.append((number, at))
        elif group:
            self._tasks.spawn(group.pass_on(number, at))
        self.emit(events.Signalled(number))

    def _on_event(self, node: int, event: Event) -> None:
        if isinstance(event, events.CommandEnded):
            self._exited.add(node)
        with self._tasks.guarded():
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

    def _on_action(self, node: int, action: SharedAction | SharedEvent) -> None:
        with self._tasks.guarded():
            self.coordinator.record(self.now(), node, action)
            if not isinstance(action, SharedEvent):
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
        with self._tasks.guarded():
            if (pause := time.monotonic() - self._decided_at) > _PAUSE:
                woke = events.Woke(round(pause, 3), _PAUSE + self._heartbeat_interval)
                self.coordinator.record(self.now(), state.here, woke)
            for action in () if self.broken else self.coordinator.decisions(self.now()):
                if self.plane.is_node_0 and isinstance(action, SharedAction):
                    self.plane.send(ACTIONS, action, audience(state, action))
                self._carry_out(action, state.here)
        self._decided_at = time.monotonic()
        if self.broken and (finish := unwatched.finish(self.runner, self.plane, self._exited)):
            self._end(finish)
        # The policy goes through all nodes, and those of a large job seldom have news.
        idle_tick = min(beat_interval(len(self.plane.links)) / 2, _LONGEST_TICK)
        self._decide_in(_BUSY_TICK if state.phase is Phase.FAILING else idle_tick)

    def _carry_out(self, action: Action, decider: int) -> None:
        if note := getattr(action, "note", ""):
            notes.say(note)
        state, runner, me = self.state, self.runner, self.state.nodes[self.state.here]
        if task := diagnosis.task(action, state, self.now()):
            self._diagnostician.submit(task)
        elif isinstance(action, (events.TakeSnapshots, events.CollectProfiles)):
            self._tasks.spawn(self._answer(action, decider))
        elif isinstance(action, Finish) and state.phase is Phase.FINISHED:
            self.heard_the_end_from_node_0 = decider == NODE_0
            self._end(action)
        elif isinstance(action, events.Exclude):
            # A preflight is void once one of its nodes is excluded.
            if me.state not in (NodeState.JOINING, NodeState.CHECKING) and state.phase is not Phase.PREPARING:
                self._preparer.cancel()
            if state.here in action.nodes:
                runner.abandon()
        elif isinstance(action, events.Readmit) and action.node == state.here:
            runner.when_idle(partial(self._preparer.join, late=True))
        elif isinstance(action, events.ExpectRestart):
            runner.stand_by(action.attempt)
            self._preparer.warm_up()
        elif me.role is not Role.ACTIVE:
            pass
        elif isinstance(action, events.Hold):
            runner.hold()
        elif isinstance(action, events.Release):
            runner.release()
        elif isinstance(action, events.Prepare):
            self._preparer.prepare(action, state)
        elif isinstance(action, events.Start):
            runner.start(action, me.node, state.members.index(state.here), len(state.members))
        elif isinstance(action, events.Restart):
            if state.here in action.cut_off:
                runner.abandon()
            elif action.recheck:
                self._preparer.warm_up()
            runner.restart(action, self._on_stopped)
        elif isinstance(action, events.Begin) and runner.group:
            runner.group.training.let_begin()
        elif isinstance(action, events.KillRanks):
            runner.kill_ranks(action.world)

    def _on_stopped(self, stuck: Finding | None) -> None:
        # If it has been given up meanwhile, only its own preflight can make it ready again.
        if self.state.nodes[self.state.here].state is NodeState.STOPPING:
            self._preparer.say_ready(stuck)

    async def _answer(self, order: events.TakeSnapshots | events.CollectProfiles, asker: int) -> None:
        """An answer that is missing costs one diagnosis, and no more."""
        group, is_own = self.runner.group, asker == self.plane.here
        try:
            answer: NodeEvent
            if isinstance(order, events.CollectProfiles):
                answer = events.Profiles(order.round, await group.profiles(order) if group else ())
            elif group:
                answer = _scrubbed(await self._snapshots(group, order, with_ras=order.ras and is_own))
            else:
                answer = events.Snapshots(order.round, ())
            if not is_own:
                self.plane.send(EVENTS, answer, [asker])
        except Exception as error:
            self._on_error("the ranks could not be read", error)
        else:
            if is_own:
                self._on_event(asker, answer)

    async def _snapshots(self, group: WorkerGroup, order: events.TakeSnapshots, with_ras: bool) -> NodeEvent:
        ranks, symptoms = await asyncio.gather(group.snapshots(), self._symptoms.read(order.nccl_logs))
        logs = await group.nccl_excerpts() if order.nccl_logs else ()
        counts = None
        # RAS is asked about one world: an engine's, if one is at work.
        some = max(ranks, key=lambda each: (each.stance == "works", each.is_an_engines), default=None)
        peers = [each for each in ranks if some and each.world == some.world]
        if with_ras and some and all(each.calls_nccl_past_torch for each in peers):
            counts = await self.ras.progress(
                group.pids(some.world), some.world, max(each.world_size for each in peers), _RAS_TIME
            )
        return events.Snapshots(order.round, ranks, logs, counts, symptoms)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._heartbeat_interval)
            with self._tasks.guarded():
                self.runner.beat()

    def _end(self, finish: Finish) -> None:
        if not self._finish.done():
            self._preparer.cancel()
            self.runner.expect_end()
            self._finish.set_result(finish)

    def _give_up(self, error: Exception) -> None:
        self._on_error("monitoring has failed, and the job goes on without it", error)
        if not self.broken:
            self.broken = True
            self.runner.give_up()
            if self.plane.is_node_0:
                self.plane.send(ACTIONS, events.Withdraw(), self.plane.links)


def heartbeat_interval(nodes: int, patience: float) -> float:
    """In a large job each node speaks less often, so that node 0's work does not grow."""
    return max(min(1.0, patience / 4), beat_interval(nodes) - 0.5)


def _scrubbed(event: NodeEvent) -> NodeEvent:
    if isinstance(event, _QUOTES_THE_JOB):
        return secrets.scrubbed(event)
    return event
