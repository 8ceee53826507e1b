"""The ranks on this node: takes their calls, and tells the judge what happens to them."""

from __future__ import annotations

import contextlib
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rankup.agent import messages, stacks
from rankup.agent.directory import RunDirectory
from rankup.agent.messages import Casualty, Excerpt
from rankup.agent.output import Output
from rankup.agent.watched import WatchedRank
from rankup.diagnose import activity
from rankup.inprocess import line
from rankup.job.spec import Node
from rankup.job.state import RankSnapshot

# A rank that has raised is kept alive this long at most. Its peers then wait instead of failing too,
# and can be asked where they are.
_HOLD = 5.0
_ANSWER_TIME = 1.0


class Watch:
    """Each connection has a thread of its own, so no rank can hold up another or the supervisor."""

    def __init__(
        self, node: Node, folder: RunDirectory, output: Output, tell: Callable[[str, Any], None]
    ) -> None:
        self.address = f"rankup-{secrets.token_hex(12)}"
        # Set when the job is being stopped, after which no failure is news.
        self.stopping = threading.Event()
        self._node, self._folder, self._output, self._tell = node, folder, output, tell
        self._processes: dict[int, WatchedRank] = {}
        self._ranks: dict[int, WatchedRank] = {}
        self._collectives_moved = self._code_moved = self._had_casualty = self._given_up = False
        self._blind_spots: dict[str, str] = {}
        self._output_seen = 0
        self._waits_told = 0.0, False
        self._pulse_lock = threading.Lock()
        self._oom_kills = _oom_kills()
        self._lock = threading.Lock()
        # An abstract socket needs no disk, and leaves no file.
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(1024)

    def start(self, command: int, ranks_are: str) -> None:
        """`ranks_are` is the launcher's word on where the ranks are, seen from the process `command`."""
        self._command, self._ranks_are = command, ranks_are
        threading.Thread(target=self._accept, name="rankup-watch", daemon=True).start()

    def give_up(self) -> None:
        """From now on every process prints its own traceback."""
        self._given_up = True

    def ranks(self) -> list[WatchedRank]:
        with self._lock:
            return [self._ranks[rank] for rank in sorted(self._ranks)]

    def blind_spots(self) -> dict[str, str]:
        """What this node's processes have said that rankup cannot see or do, by key."""
        return dict(self._blind_spots)

    def living(self) -> list[WatchedRank]:
        return [rank for rank in self.ranks() if not rank.ended]

    def take_pulse(self) -> None:
        self._report_pulse()
        for rank in self.living():
            rank.ask("pulse")

    def _report_pulse(self) -> None:
        heartbeats = [rank.heartbeats for rank in self.living() if not rank.said_goodbye]
        longest_wait = max((each.longest_wait for each in heartbeats), default=0.0)
        with self._pulse_lock:
            written = self._output.bytes_passed()
            collectives, self._collectives_moved = self._collectives_moved, False
            code, self._code_moved = self._code_moved or written != self._output_seen, False
            self._output_seen = written
            waits = longest_wait, bool(self._ranks) and all(each.pending for each in heartbeats)
            if collectives or code or waits != self._waits_told:
                self._tell(messages.PULSE, messages.Pulse(collectives, code, *waits))
            self._waits_told = waits

    def snapshots(self) -> tuple[RankSnapshot, ...]:
        ranks, deadline = self.ranks(), time.monotonic() + _ANSWER_TIME
        for rank in ranks:
            rank.snapshot_arrived.clear()
            rank.ask("snapshot")
        taken = tuple(self._snapshot(rank, deadline) for rank in ranks)
        # The judge must hear of any progress first, or it would take a moving job for a deadlocked one.
        self._report_pulse()
        return taken

    def _snapshot(self, rank: WatchedRank, deadline: float) -> RankSnapshot:
        snapshot = rank.snapshot(self._node.hostname, deadline)
        if snapshot.state == "running" and activity.waits_for_loader(snapshot.frames):
            return replace(snapshot, worker_frames=stacks.of_busy_worker(rank.pid, self.address))
        return snapshot

    def mourn_the_dead(self) -> None:
        """The command has failed, so a process that died before init_process_group was no mere helper."""
        for rank in self.ranks():
            if rank.state == "dead":
                rank.vouched_for = True
                self._mourn(rank)

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0.1)
                continue
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        # A caller that gets no answer goes on as it would without rankup.
        with connection, contextlib.suppress(OSError, EOFError, ValueError, KeyError, TypeError):
            pid, uid = line.peer(connection)
            if uid != os.geteuid():
                return
            message, fds = line.receive(connection)
            if message["kind"] == "connect":
                self._follow(WatchedRank(pid, connection, fds[0]))
                return
            replacements: list[int] = []
            try:
                if message["kind"] == "hello":
                    replacements = self._on_hello(self._processes[pid], message, fds)
                line.send(connection, {"shown": self._on_news(pid, message)}, replacements)
            finally:
                for fd in (*fds, *replacements):
                    os.close(fd)

    def _follow(self, rank: WatchedRank) -> None:
        self._processes[rank.pid] = rank
        line.send(rank.connection, {})
        with contextlib.suppress(OSError, EOFError):
            while True:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    self._on_answer(rank, line.receive(rank.connection)[0])
        rank.note_disconnection()
        if not rank.ended:
            with self._lock:
                if self._ranks.get(rank.rank) is rank:
                    del self._ranks[rank.rank]
        elif rank.state == "dead":
            self._mourn(rank)

    def _on_answer(self, rank: WatchedRank, answer: dict[str, Any]) -> None:
        rank.unanswered_since = None
        if answer["kind"] == "thread":
            rank.watching_thread = answer["id"]
            return
        if answer["kind"] == "fault":
            rank.faulty = True
            self._on_blind_spot("fault", f"rankup cannot read a rank's progress: {answer['error']}.")
            return
        rank.faulty, rank.signal_is_ours = False, answer["signal"]
        collectives, code = rank.heartbeats.take(answer, time.monotonic())
        with self._pulse_lock:
            self._collectives_moved |= collectives
            self._code_moved |= code
        for backend, reason in answer["unreadable"].items():
            text = f"The Flight Recorder of {backend} cannot be read: {reason}."
            self._on_blind_spot(f"recorder of {backend}", f"{text} Its hangs are judged from stacks alone.")
        if answer["kind"] == "snapshot":
            rank.take_details(answer)
            rank.snapshot_arrived.set()
        elif not any(each.unanswered_since for each in self.living()):
            self._report_pulse()

    def _on_hello(self, rank: WatchedRank, hello: dict[str, Any], streams: list[int]) -> list[int]:
        with self._lock:
            if self._ranks.get(rank.rank) is rank:
                del self._ranks[rank.rank]
            rank.rank, rank.world_size, rank.joined = hello["rank"], hello["world_size"], hello["joined"]
            rank.parent, rank.thread, rank.restartable = (
                hello["parent"],
                hello["thread"],
                hello["restartable"],
            )
            earlier = self._ranks.get(rank.rank)
            restarted = bool(earlier and earlier.ended and self._had_casualty)
            if earlier and earlier.ended:
                self._ranks = {number: each for number, each in self._ranks.items() if not each.ended}
                self._had_casualty = False
            # A rank's own helper may start a process group of its own, as an inference engine does.
            if not (
                earlier and earlier.joined and not earlier.ended and earlier.world_size > rank.world_size
            ):
                self._ranks[rank.rank] = rank
        self._collectives_moved = True
        if restarted:
            self._tell(messages.RESTARTED, None)
        if not streams:
            # It has connected again, after the job closed its descriptor. Its output is as it was.
            rank.tapped = rank.speaks_to_user = self._is_the_launchers(rank)
            return []
        rank.speaks_to_user |= (
            hello["by_mpi"] or self._is_the_launchers(rank) or self._output.is_tapped(streams[1])
        )
        # The output of a mere helper in a wrapper script may be data on its way to another program.
        if rank.tapped or not (self._surely_a_rank(rank) or all(map(self._output.is_tapped, streams))):
            return []
        rank.tapped = True
        return [fd for fd, _ in self._output.tap(streams, self._folder.log(f"rank-{rank.rank}"))]

    def _on_news(self, pid: int, message: dict[str, Any]) -> bool:
        """Returns whether the verdict takes the place of the caller's traceback."""
        if self._given_up:
            return False
        if message["kind"] == "blind spot":
            self._on_blind_spot(message["key"], message["text"])
        elif message["kind"] == "raised":
            return self._on_raised(self._processes[pid], message)
        if message["kind"] == "goodbye":
            rank = self._processes[pid]
            if not rank.raised:
                rank.take_details(message)
            rank.said_goodbye = self._collectives_moved = True
            self._output.drain(1.0)
        elif message["kind"] == "function returned":
            self._processes[pid].returned = True
        elif message["kind"] == "signal taken":
            self._processes[pid].signal_taken = True
        elif message["kind"] == "reaped":
            self._on_reaped(message["pid"], message["status"], message["local_rank"])
        elif message["kind"] == "launcher raised" and (self._had_casualty or self.stopping.is_set()):
            self._folder.log("command").write(message["traceback"].encode(errors="replace"))
            return True
        return False

    def _on_blind_spot(self, key: str, text: str) -> None:
        if key not in self._blind_spots:
            self._blind_spots[key] = text
            self._tell(messages.BLIND_SPOT, text)

    def _on_raised(self, rank: WatchedRank, message: dict[str, Any]) -> bool:
        if not self._surely_a_rank(rank):
            return False
        rank.take_details(message)
        rank.raised = rank.mourned = True
        self._output.drain(0.5)
        text, log = message["traceback"], self._folder.log(f"rank-{rank.rank}")
        log.write(text.encode(errors="replace"))
        logs = (log.excerpt(text), *self._folder.nccl_excerpts(rank.pid))
        self._report(rank, Casualty("raised", self._node.hostname, rank.rank, 1, text, logs))
        self.stopping.wait(_HOLD if self._is_fatal(rank) else _ANSWER_TIME / 2)
        return rank.speaks_to_user

    def _on_reaped(self, pid: int, status: int, local_rank: int) -> None:
        if rank := self._processes.get(pid):
            rank.status, rank.ended, rank.vouched_for = status, True, True
            self._mourn(rank)
        elif not self.stopping.is_set():
            # It was no Python process, or never got as far as init_process_group.
            self._had_casualty = True
            number, host = self._node.first_rank + local_rank, self._node.hostname
            logs = self._last_output(f"rank-{number}") or self._last_output("command")
            self._tell(messages.CASUALTY, Casualty("exited", host, number, status, logs=logs))

    def _mourn(self, rank: WatchedRank) -> None:
        with self._lock:
            if rank.mourned or not self._surely_a_rank(rank):
                return
            # Without a status it may have ended well, by os._exit(0). The launcher may tell yet.
            rank.mourned = rank.status is not None
        casualty = Casualty(
            "exited" if rank.mourned else "vanished",
            self._node.hostname,
            rank.rank,
            rank.status or 1,
            rank.crash_stack(),
            (*self._last_output(f"rank-{rank.rank}"), *self._folder.nccl_excerpts(rank.pid)),
            out_of_memory=_oom_kills() > self._oom_kills,
        )
        self._report(rank, casualty)

    def _report(self, rank: WatchedRank, casualty: Casualty) -> None:
        if not self.stopping.is_set():
            self._had_casualty = True
            # SIGTERM may be torchrun's own, as it makes room for a new node.
            fatal = casualty.how != "vanished" and casualty.status != -signal.SIGTERM and self._is_fatal(rank)
            self._tell(messages.CASUALTY, replace(casualty, fatal=fatal, restartable=rank.restartable))

    def _last_output(self, name: str) -> tuple[Excerpt, ...]:
        self._output.drain(0.5)
        excerpt = self._folder.log(name).excerpt()
        return (excerpt,) if excerpt.text else ()

    def _surely_a_rank(self, rank: WatchedRank) -> bool:
        return rank.joined or rank.vouched_for or self._is_the_launchers(rank)

    def _is_fatal(self, rank: WatchedRank) -> bool:
        return self._is_the_launchers(rank) and not rank.restartable

    def _is_the_launchers(self, rank: WatchedRank) -> bool:
        return self._command == {"its children": rank.parent, "itself": rank.pid}.get(self._ranks_are)


def _oom_kills() -> int:
    """How many processes the kernel has killed for memory since the host started."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        return sum(int(row.split()[1]) for row in counters if row.startswith("oom_kill "))
    return 0
