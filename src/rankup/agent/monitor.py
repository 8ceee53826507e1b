"""The ranks on this node: takes their calls, and turns what happens to them into events."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rankup import records
from rankup.agent.directory import Logs
from rankup.agent.output import Output
from rankup.agent.polling import Polling
from rankup.agent.profiles import Profiler
from rankup.agent.ranks import MonitoredRank, receive
from rankup.inprocess import line
from rankup.job.attempts import Waits
from rankup.job.events import BlindSpot, Failed, Heartbeat, LauncherRestarted, NodeEvent
from rankup.job.failures import Excerpt, ProcessFailure
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node

# A rank that has raised is kept alive this long at most. Its peers then wait instead of failing too,
# and can be asked where they are.
_HOLD = 5.0
_ANSWER_TIME = 1.0


class RankMonitor:
    """Each connection has a task of its own, so no rank can hold up another or the agent."""

    def __init__(self, logs: Logs, output: Output, emit: Callable[[NodeEvent], None]) -> None:
        self.address = f"rankup-{secrets.token_hex(12)}"
        # Set when the attempt is being ended, after which nothing is news.
        self.stopping = asyncio.Event()
        # What this node's processes have said that rankup cannot see or do, by key.
        self.blind_spots: dict[str, str] = {}
        # Once it is set, every process prints its own traceback.
        self.given_up = False
        self.profiler = Profiler()
        self._logs, self._output, self._emit = logs, output, emit
        self._processes: dict[int, MonitoredRank] = {}
        self._ranks: dict[int, MonitoredRank] = {}
        self._collectives_moved = self._code_moved = self._had_failure = False
        self._output_seen, self._waits_told = 0, Waits()
        self._completed_told: dict[int, int] = {}
        self._polling = Polling()
        self._started = asyncio.Event()
        # An abstract socket needs no disk, and leaves no file.
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self._tasks = {asyncio.create_task(self._accept())}

    def start(self, node: Node, command: int, ranks_are: str) -> None:
        """`ranks_are` is the launcher's word on where the ranks are, seen from the process `command`."""
        self._node, self._command, self._ranks_are = node, command, ranks_are
        self._oom_kills = _oom_kills()
        self._started.set()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def tell(self, event: NodeEvent) -> None:
        if not self.stopping.is_set():
            self._emit(event)

    def ranks(self) -> list[MonitoredRank]:
        return [self._ranks[rank] for rank in sorted(self._ranks)]

    def living(self) -> list[MonitoredRank]:
        return [rank for rank in self.ranks() if not rank.ended]

    def ask_for_heartbeats(self, patience: float) -> None:
        self._send_heartbeat()
        living = self.living()
        asked = self._polling.whom(living, 0.0 if self._had_failure else patience)
        for rank in asked:
            # Samples can be compared only if all ranks take them at the same moments.
            rank.ask("heartbeat", sample=len(asked) == len(living))

    async def snapshots(self) -> tuple[RankSnapshot, ...]:
        ranks, deadline = self.ranks(), time.monotonic() + _ANSWER_TIME
        taken = await asyncio.gather(
            *(rank.snapshot(self._node.hostname, deadline, self.address) for rank in ranks)
        )
        # The coordinator must hear of any progress first, or it would take a moving job for a deadlocked one.
        self._send_heartbeat()
        return tuple(taken)

    async def report_the_dead(self) -> None:
        """The command has failed, so a process that died before init_process_group was no mere helper."""
        for rank in self.ranks():
            if rank.state == "dead":
                rank.vouched_for = True
                await self._report_death(rank)

    async def last_output(self, name: str) -> tuple[Excerpt, ...]:
        def read() -> Excerpt:
            self._output.drain(0.5)
            return self._logs.log(name).excerpt()

        excerpt = await asyncio.to_thread(read)
        return (excerpt,) if excerpt.text else ()

    def _send_heartbeat(self) -> None:
        beats = [rank.heartbeats for rank in self.living() if not rank.said_goodbye]
        longest = max((each.longest_wait for each in beats), default=0.0)
        waits = Waits(round(longest, 2), bool(self._ranks) and all(each.pending for each in beats))
        counts = {number: rank.heartbeats.completed for number, rank in self._ranks.items()}
        changed = {
            number: count for number, count in counts.items() if count != self._completed_told.get(number)
        }
        written = self._output.bytes_passed()
        code = self._code_moved or written != self._output_seen
        if self._collectives_moved or code or waits != self._waits_told:
            clock, begun = round(time.monotonic(), 4), beats[0].begun if beats else 0
            self.tell(Heartbeat(self._collectives_moved, code, waits, changed, clock, begun))
            self._completed_told = counts
        self._collectives_moved = self._code_moved = False
        self._output_seen, self._waits_told = written, waits

    async def _accept(self) -> None:
        with self._listener:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError:
                    await asyncio.sleep(0.1)
                    continue
                self._tasks.add(task := asyncio.create_task(self._serve(connection)))
                task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        # A caller that gets no answer goes on as it would without rankup.
        with connection, contextlib.suppress(OSError, EOFError, ValueError, KeyError, TypeError):
            pid, uid = line.peer(connection)
            if uid != os.geteuid():
                return
            message, fds = await receive(connection)
            replacements: list[int] = []
            try:
                if message["kind"] != "blind spot":
                    await self._started.wait()
                if message["kind"] == "connect":
                    await self._follow(MonitoredRank(pid, connection, os.fdopen(fds.pop(0), "rb")))
                    return
                if message["kind"] == "hello":
                    replacements = self._on_hello(self._processes[pid], message, fds)
                line.send(connection, {"shown": await self._on_news(pid, message)}, replacements)
            finally:
                for fd in (*fds, *replacements):
                    os.close(fd)

    async def _follow(self, rank: MonitoredRank) -> None:
        self._processes[rank.pid] = rank
        line.send(rank.connection, {})
        with contextlib.suppress(OSError, EOFError):
            while True:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    self._on_answer(rank, (await receive(rank.connection))[0])
        rank.note_disconnection()
        self.profiler.on_answer(rank, {})
        if not rank.ended:
            if self._ranks.get(rank.rank) is rank:
                del self._ranks[rank.rank]
        elif rank.state == "dead":
            await self._report_death(rank)

    def _on_answer(self, rank: MonitoredRank, answer: dict[str, Any]) -> None:
        if answer["kind"] == "profile":
            self.profiler.on_answer(rank, answer)
            return
        rank.unanswered_since = None
        if answer["kind"] == "thread":
            rank.answering_thread = answer["id"]
            return
        if answer["kind"] == "fault":
            rank.faulty = True
            self._on_blind_spot("fault", f"rankup cannot read a rank's progress: {answer['error']}.")
            return
        rank.faulty, rank.signal_is_ours = False, answer["signal"]
        collectives, code = rank.heartbeats.take(answer, time.monotonic())
        self._collectives_moved |= collectives
        self._code_moved |= code
        for backend, reason in answer["unreadable"].items():
            text = f"The Flight Recorder of {backend} cannot be read: {reason}."
            self._on_blind_spot(f"recorder of {backend}", f"{text} Its hangs are judged from stacks alone.")
        if answer["kind"] == "snapshot":
            rank.take_details(answer)
            rank.snapshot_arrived.set()
        elif self._polling.asks_one and rank.heartbeats.longest_wait:
            # It may be a mismatch, which must not wait for the next beat.
            self.ask_for_heartbeats(patience=0.0)
        elif not any(each.unanswered_since for each in self.living()):
            self._send_heartbeat()

    def _on_hello(self, rank: MonitoredRank, hello: dict[str, Any], streams: list[int]) -> list[int]:
        if self._ranks.get(rank.rank) is rank:
            del self._ranks[rank.rank]
        rank.rank, rank.world_size, rank.joined = hello["rank"], hello["world_size"], hello["joined"]
        rank.parent, rank.thread, rank.restartable = hello["parent"], hello["thread"], hello["restartable"]
        earlier = self._ranks.get(rank.rank)
        if earlier and earlier.ended:
            self._ranks = {number: each for number, each in self._ranks.items() if not each.ended}
            if self._had_failure:
                self.tell(LauncherRestarted())
            self._had_failure = False
        # A rank's own helper may start a process group of its own, as an inference engine does.
        if not (earlier and earlier.joined and not earlier.ended and earlier.world_size > rank.world_size):
            self._ranks[rank.rank] = rank
        self._collectives_moved = True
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
        return [fd for fd, _ in self._output.tap(streams, self._logs.log(f"rank-{rank.rank}"))]

    async def _on_news(self, pid: int, message: dict[str, Any]) -> bool:
        """Returns whether rankup's report takes the place of the caller's traceback."""
        if self.given_up:
            return False
        if message["kind"] == "blind spot":
            self._on_blind_spot(message["key"], message["text"])
        elif message["kind"] == "raised":
            return await self._on_raised(self._processes[pid], message)
        elif message["kind"] == "goodbye":
            rank = self._processes[pid]
            if not rank.raised:
                rank.take_details(message)
            rank.said_goodbye = self._collectives_moved = True
            await asyncio.to_thread(self._output.drain, 1.0)
        elif message["kind"] == "function returned":
            self._processes[pid].returned = True
        elif message["kind"] == "signal taken":
            self._processes[pid].signal_taken = True
        elif message["kind"] == "reaped":
            await self._on_reaped(message["pid"], message["status"], message["local_rank"])
        elif message["kind"] == "launcher raised" and (self._had_failure or self.stopping.is_set()):
            text = message["traceback"].encode(errors="replace")
            await asyncio.to_thread(self._logs.log("command").write, text)
            return True
        return False

    def _on_blind_spot(self, key: str, text: str) -> None:
        if key not in self.blind_spots:
            self.blind_spots[key] = text
            self.tell(BlindSpot(text))

    async def _on_raised(self, rank: MonitoredRank, message: dict[str, Any]) -> bool:
        if not self._surely_a_rank(rank):
            return False
        rank.take_details(message)
        rank.raised = rank.reported = True
        text = message["traceback"]

        def keep() -> tuple[Excerpt, ...]:
            self._output.drain(0.5)
            log = self._logs.log(f"rank-{rank.rank}")
            log.write(text.encode(errors="replace"))
            return (log.excerpt(text), *self._logs.nccl_excerpts(rank.pid))

        counters = records.decode(tuple[tuple[str, int], ...], message.get("counters", ()))
        logs = await asyncio.to_thread(keep)
        self._report(
            rank, ProcessFailure("raised", self._node.hostname, rank.rank, 1, text, logs, counters=counters)
        )
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.stopping.wait(), _HOLD if self._is_fatal(rank) else _ANSWER_TIME / 2)
        return rank.speaks_to_user

    async def _on_reaped(self, pid: int, status: int, local_rank: int) -> None:
        if rank := self._processes.get(pid):
            rank.status, rank.ended, rank.vouched_for = status, True, True
            await self._report_death(rank)
        elif not self.stopping.is_set():
            # It was no Python process, or never got as far as init_process_group.
            self._had_failure = True
            number, host = self._node.first_rank + local_rank, self._node.hostname
            logs = await self.last_output(f"rank-{number}") or await self.last_output("command")
            self.tell(Failed(ProcessFailure("exited", host, number, status, logs=logs)))

    async def _report_death(self, rank: MonitoredRank) -> None:
        if rank.reported or not self._surely_a_rank(rank) or self.stopping.is_set():
            return
        # Without a status it may have ended well, by os._exit(0). The launcher may tell yet.
        rank.reported, status = rank.status is not None, rank.status
        logs = await self.last_output(f"rank-{rank.rank}")
        failure = ProcessFailure(
            "vanished" if status is None else "exited",
            self._node.hostname,
            rank.rank,
            status or 1,
            rank.crash_stack(),
            (*logs, *await asyncio.to_thread(self._logs.nccl_excerpts, rank.pid)),
            out_of_memory=_oom_kills() > self._oom_kills,
        )
        self._report(rank, failure)

    def _report(self, rank: MonitoredRank, failure: ProcessFailure) -> None:
        self._had_failure = True
        # SIGTERM may be torchrun's own, as it makes room for a new node.
        fatal = failure.how != "vanished" and failure.status != -signal.SIGTERM and self._is_fatal(rank)
        self.tell(Failed(replace(failure, fatal=fatal, restartable=rank.restartable)))

    def _surely_a_rank(self, rank: MonitoredRank) -> bool:
        return rank.joined or rank.vouched_for or self._is_the_launchers(rank)

    def _is_fatal(self, rank: MonitoredRank) -> bool:
        return self._is_the_launchers(rank) and not rank.restartable

    def _is_the_launchers(self, rank: MonitoredRank) -> bool:
        return self._command == {"its children": rank.parent, "itself": rank.pid}.get(self._ranks_are)


def _oom_kills() -> int:
    """How many processes the kernel has killed for memory since the host started."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        return sum(int(row.split()[1]) for row in counters if row.startswith("oom_kill "))
    return 0
