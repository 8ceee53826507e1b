"""One node's part of a running job: start it, pass signals on, report to the judge, and stop it."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import psutil

from rankup import records
from rankup.agent import blame, messages, secrets
from rankup.agent.contact import WITHDRAWN, Contact
from rankup.agent.directory import RunDirectory
from rankup.agent.judge import Judge, Patience
from rankup.agent.messages import Casualty, Sighting, Verdict
from rankup.agent.output import Output
from rankup.agent.tree import ProcessTree
from rankup.agent.watch import Watch
from rankup.control.cluster import JOINED, Cluster, Message
from rankup.host.processes import read_stat, send_signal
from rankup.inprocess.line import SOCKET_VARIABLE
from rankup.launchers.launcher import Launcher
from rankup.report import Finding, Report

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# Events of this node, which share the cluster's inbox.
_HERE, _SIGNAL, _EXIT = -1, "signal", "exit"
# To the other nodes: the first rank that this one really got.
_PLACED = "placed"
_TICK = 0.05
# How long a failed rank's exit handlers may take, and what a finished job's helpers get to end in.
_EXIT_HANDLERS, _STRAGGLERS = 10.0, 5.0
_IDLE_LAUNCHER = 3.0
# After this long without a verdict on a signal, the node passes it on alone.
_SIGNAL_PATIENCE = 1.0


class Supervisor:
    def __init__(
        self,
        cluster: Cluster,
        launcher: Launcher,
        folder: RunDirectory,
        patience: Patience,
        start: messages.Start,
        say: Callable[[str], None],
    ) -> None:
        self._cluster, self._launcher, self._folder, self._start, self._say = (
            cluster,
            launcher,
            folder,
            start,
            say,
        )
        self._node = cluster.nodes[cluster.index]
        self._output = Output()
        self._watch = Watch(self._node, folder, self._output, self._tell)
        self._judge: Judge | None = Judge(
            cluster, patience, bool(launcher.spec.extra_nodes), self._link_is_down
        )
        self._contact = Contact(cluster, bool(launcher.spec.extra_nodes), say)
        self._pulse_every = min(1.0, patience.first_look / 4)
        self._signals: list[tuple[int, float]] = []
        # Such a launcher's own account of a failure, and its exit status, add nothing to the verdict.
        self._is_parent = launcher.ranks_are == "its children"
        self._ended_itself = self.heard_from_leader = False

    def launch(self, argv: list[str], env: Mapping[str, str], limits: Mapping[int, int]) -> None:
        for number in (*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGWINCH):
            # Under nohup, SIGHUP stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda caught, _: self._note_signal(caught))
        taps = self._output.tap([1, 2], self._folder.log("command"), keep_apart=self._is_parent)
        self._launcher_errors = taps[1][1]
        self._tree = ProcessTree(
            argv,
            {**env, SOCKET_VARIABLE: self._watch.address},
            limits,
            [fd for fd, _ in taps],
            lambda status: self._cluster.inbox.put(Message(_HERE, _EXIT, status)),
        )
        for fd, _ in taps:
            os.close(fd)
        with self._guarded():
            self._watch.start(self._tree.pid, self._launcher.ranks_are)

    def await_verdict(self) -> Verdict:
        next_pulse = 0.0
        while True:
            try:
                message = self._cluster.inbox.get(timeout=_TICK)
            except queue.Empty:
                message = None
            with self._guarded():
                if message and (verdict := self._handle(message)):
                    return verdict
            with self._guarded():
                if time.monotonic() > next_pulse:
                    next_pulse = time.monotonic() + self._pulse_every
                    self._inform_judge(self._contact.review(ended_well=self._tree.status == 0))
                    self._report_ranks()
                    self._watch.take_pulse()
                    self._folder.trim_nccl_logs()
                if self._judge and self._cluster.inbox.empty():
                    self._judge.deliberate()
            if verdict := self._verdict_without_judge():
                return verdict

    def stop(self, verdict: Verdict, announce: Callable[[], None]) -> int:
        """End what still runs, and return the exit status. The verdict comes last, unless that takes long."""
        self._watch.stopping.set()
        self._launcher_errors.muted = self._is_parent
        # mpirun kills every task soon after the first has failed.
        early = threading.Timer(0 if self._launcher.shares_output and verdict.status else 1.0, announce)
        early.start()
        try:
            self._wind_down(verdict)
        finally:
            self._tree.kill_all()
            early.cancel()
            early.join()
        self._output.drain(_EXIT_HANDLERS if verdict.status else 3600)
        self._folder.trim_nccl_logs(finished=True)
        announce()
        own = self._tree.status if self._ended_itself and not self._is_parent else None
        return blame.exit_status(own) if own else verdict.status

    def blind_spots(self) -> Collection[str]:
        """The keys of what the job's processes on this node could not see or change."""
        return self._watch.blind_spots().keys()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault of ours costs the diagnosis and not the job."""
        try:
            yield
        except records.RecordError:
            pass
        except Exception as error:
            self._watch.give_up()
            if self._judge:
                self._judge = None
                self._say(f"the watch has failed, and the job goes on without it: {error!r}")
                self._withdraw(self._cluster.peers)

    def _withdraw(self, nodes: list[int]) -> None:
        if self._cluster.leads:
            self._cluster.send(WITHDRAWN, to=nodes)

    def _inform_judge(self, news: list[Message]) -> None:
        for message in news:
            if self._judge:
                self._judge.hear(message)

    def _report_ranks(self) -> None:
        """c10d rendezvous orders the nodes by its own rule, which differs between releases."""
        cluster, node = self._cluster, self._cluster.nodes[self._cluster.index]
        ranks = sorted(rank.rank for rank in self._watch.ranks())
        if self._launcher.spec.node_rank is None and len(ranks) == node.nproc and ranks[0] != node.first_rank:
            cluster.place(cluster.index, ranks[0])
            cluster.send(_PLACED, ranks[0], to=cluster.peers)

    def _handle(self, message: Message) -> Verdict | None:
        sender, kind, body = message
        if sender == _HERE:
            if kind == _SIGNAL:
                self._on_signal(*body)
            else:
                self._on_exit(body)
        elif kind == JOINED:
            self._cluster.send(messages.START, self._start, to=[sender])
            self._withdraw([] if self._judge else [sender])
        elif kind == _PLACED:
            self._cluster.place(sender, records.decode(int, body))
        elif kind not in messages.FROM_LEADER:
            self._inform_judge(self._contact.translate(message))
        elif sender in (0, self._cluster.index):
            return self._obey(sender, kind, body)
        return None

    def _obey(self, sender: int, kind: str, body: Any) -> Verdict | None:
        if kind == messages.VERDICT:
            verdict = records.decode(Verdict, body)
            if verdict.status or self._tree.status == 0 or sender == self._cluster.index:
                self.heard_from_leader = sender == 0
                return verdict
            # The leader gave up waiting for this node, whose own part is still to be judged.
            self._inform_judge(self._contact.translate(Message(sender, WITHDRAWN, None)))
        if kind == messages.NOTE:
            self._say(records.decode(str, body))
        elif kind == messages.SURVEY:
            threading.Thread(
                target=self._survey, args=(sender, records.decode(int, body)), daemon=True
            ).start()
        elif kind == messages.RECYCLE:
            send_signal((rank.pid for rank in self._watch.living()), signal.SIGKILL)
        return None

    def _survey(self, judge: int, number: int) -> None:
        sighting = Sighting(number, self._watch.snapshots())
        self._cluster.send(messages.SIGHTING, secrets.scrub(records.encode(sighting)), to=[judge])

    def _tell(self, kind: str, body: Any) -> None:
        self._cluster.send(kind, secrets.scrub(records.encode(body)), to={0, self._cluster.index})

    def _note_signal(self, number: int) -> None:
        self._cluster.inbox.put(Message(_HERE, _SIGNAL, (number, time.monotonic())))

    def _on_signal(self, number: int, at: float) -> None:
        if number == signal.SIGWINCH:
            self._output.resize()
        elif number in USER_SIGNALS:
            if not self._tree.all_got(number, at):
                send_signal(self._recipients(number), number)
        else:
            self._signals.append((number, at))
            self._tell(
                messages.CASUALTY, Casualty("signalled", self._node.hostname, None, -number, fatal=True)
            )

    def _on_exit(self, status: int) -> None:
        self._ended_itself = True
        if status:
            self._watch.mourn_the_dead()
            self._output.drain(0.5)
            rank = self._node.first_rank if self._launcher.ranks_are == "itself" else None
            logs = (self._folder.log("command").excerpt(),)
            self._tell(
                messages.CASUALTY, Casualty("exited", self._node.hostname, rank, status, "", logs, True)
            )
        self._tell(messages.ENDED, None)

    def _verdict_without_judge(self) -> Verdict | None:
        """A signal must get through, and an ended job must end, whatever has become of the watch."""
        host = self._node.hostname
        if self._signals and time.monotonic() - self._signals[0][1] > _SIGNAL_PATIENCE:
            number = self._signals[0][0]
            finding = blame.describe(Casualty("signalled", host, None, -number))
            return Verdict(Report("run", "failed", (finding,)), 128 + number, number)
        if self._judge or (status := self._tree.status) is None:
            return None
        if not status and self._cluster.leads and not self._contact.all_are_done:
            return None  # the others may still need this node's port
        summary = f"The job ended with status {status} on {host}, unwatched."
        findings = (Finding("insufficient-evidence", "possible", summary),) if status else ()
        return Verdict(Report("run", "failed" if status else "ok", findings), blame.exit_status(status))

    def _wind_down(self, verdict: Verdict) -> None:
        tree, watch = self._tree, self._watch
        culprits = verdict.report.findings[0].ranks if verdict.status else ()
        leaving = [rank for rank in watch.living() if rank.raised and rank.rank in culprits]
        self._wait(lambda: all(rank.said_goodbye or rank.ended for rank in leaving), _EXIT_HANDLERS)

        deadline = time.monotonic() + self._launcher.grace
        first = self._recipients(verdict.signal)
        # A second signal may cut short the checkpoint that the first began.
        if not any(number == verdict.signal and tree.all_got(number, at) for number, at in self._signals):
            send_signal(first, verdict.signal)
        send_signal((rank.pid for rank in watch.living()), signal.SIGCONT)
        self._wait(lambda: not watch.living(), deadline - time.monotonic())
        if tree.status is None and tree.pid not in first:
            send_signal([tree.pid], verdict.signal)
        if self._is_parent and self._wait(
            lambda: tree.status is not None or tree.processes() == [tree.pid], deadline - time.monotonic()
        ):
            # Its ranks are gone, and torchrun heeds no signal while it waits for the other nodes.
            deadline = min(deadline, time.monotonic() + _IDLE_LAUNCHER)
        if self._wait(lambda: tree.status is not None, deadline - time.monotonic()):
            send_signal(tree.processes(), signal.SIGTERM)
            self._wait(lambda: not tree.processes(), _STRAGGLERS)

    def _recipients(self, number: int) -> list[int]:
        """Whom to signal so that the ranks get it once. Most launchers would die of it, or kill them."""
        tree = self._tree
        command = [tree.pid] if tree.status is None else []
        if number in self._launcher.forwards and command:
            return command
        if ranks := [rank.pid for rank in self._watch.living()]:
            return ranks
        if self._is_parent:
            return [pid for pid in tree.processes() if read_stat(pid)[1:2] == [b"%d" % tree.pid]]
        return command

    def _wait(self, done: Callable[[], bool], timeout: float) -> bool:
        """False at the timeout, and at a second Ctrl-C."""
        deadline = time.monotonic() + timeout
        while not done():
            interrupts = sum(number == signal.SIGINT for number, _ in self._signals)
            if time.monotonic() > deadline or interrupts > 1:
                return False
            try:
                sender, kind, body = self._cluster.inbox.get(timeout=0.01)
            except queue.Empty:
                continue
            if (sender, kind) == (_HERE, _SIGNAL):
                self._on_signal(*body)
        return True

    def _link_is_down(self) -> bool:
        """Whether the interface that this node talks to the others through has lost its carrier."""
        addresses, states = self._cluster.own_addresses(), psutil.net_if_stats()
        return any(
            not states[name].isup
            for name, assigned in psutil.net_if_addrs().items()
            if name in states and any(each.address in addresses for each in assigned)
        )
