"""Who has come to the rendezvous, and why some cannot take part."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.control.channel import Channel
from rankup.control.messages import Hello, Software
from rankup.job.spec import JobSpec, Node
from rankup.phrases import listing, name_numbers
from rankup.report import Evidence, Finding


@dataclass(frozen=True, eq=False)
class Arrival:
    hello: Hello
    # None for node 0 itself.
    channel: Channel | None = None

    @property
    def name(self) -> str:
        return self.hello.hostname + (f" ({self.channel.peer})" if self.channel else "")

    def as_node(self, first_rank: int = 0, late: bool = False) -> Node:
        hello, spec = self.hello, self.hello.spec
        return Node(
            hello.hostname,
            self.channel.peer if self.channel else "",
            spec.nproc,
            first_rank,
            spec.first_local_rank,
            hello.addresses,
            late=late,
            spare=spec.spare,
            node_rank=spec.node_rank,
            movable=spec.movable,
        )


class Participants:
    def __init__(self, node_0: Hello) -> None:
        self.spec = node_0.spec
        self.arrivals = [Arrival(node_0)]
        # Those that have no place in the first attempt.
        self.spares: list[Arrival] = []
        # The addresses of torch store clients: nodes started with plain torchrun.
        self.torchrun_callers: dict[str, None] = {}
        self.refusals: dict[str, None] = {}

    @property
    def missing(self) -> int:
        return self.spec.nnodes - len(self.arrivals)

    def other_job(self, hello: Hello) -> bool:
        ours, theirs = self.spec, hello.spec
        if (ours.job_id, ours.master_port) != (theirs.job_id, theirs.master_port):
            return True
        if any(rival.hello.spec.script == theirs.script for rival in self._rivals(hello)):
            return False
        # The nodes of one job rarely run different scripts, but torchrun lets them.
        return ours.script != theirs.script and (not hello.any_script or bool(self._rivals(hello)))

    def conflict(self, newcomer: Arrival) -> Finding | None:
        """Why the job cannot start with `newcomer`, who is no participant yet."""
        ours, theirs = self.spec, newcomer.hello.spec
        node_0 = self.arrivals[0]
        if _size(ours) != _size(theirs):
            summary = (
                f"The nodes disagree on the job's size: {node_0.name} has --nnodes {_size(ours)}, "
                f"{newcomer.name} has --nnodes {_size(theirs)}."
            )
            return self._finding(CauseId.RANK_MISSING, summary, [theirs.node_rank], [newcomer])
        if not theirs.spare and (ours.node_rank is None) != (theirs.node_rank is None):
            summary = f"{node_0.name} and {newcomer.name} were given different --rdzv-backend values."
            return self._finding(CauseId.LAUNCH_CONFIG, summary, [], [newcomer])
        if rivals := self._rivals(newcomer.hello):
            summary = (
                f"{rivals[0].name} and {newcomer.name} both have --node-rank {theirs.node_rank}. "
                f"Each node needs its own, from 0 to {ours.max_nodes - 1}."
            )
            return self._finding(CauseId.RANK_MISSING, summary, [theirs.node_rank], [*rivals, newcomer])
        return None

    def unfit(self, newcomer: Arrival, ours_now: Software) -> Finding | None:
        """Why `newcomer` cannot take another node's place. A script may have been edited meanwhile."""
        theirs, model = newcomer.hello, (self._rivals(newcomer.hello) or self.arrivals)[0].hello
        digests = {"", model.software.script_digest, ours_now.script_digest}
        releases = [hello.software.torch for hello in (theirs, model)]
        if _size(theirs.spec) != _size(self.spec):
            what = f"has --nnodes {_size(theirs.spec)}, where the job has --nnodes {_size(self.spec)}"
        elif theirs.spec.script != model.spec.script:
            what = (
                f"runs another script: {theirs.spec.script}, where {model.hostname} runs {model.spec.script}"
            )
        elif model.software.script_digest and theirs.software.script_digest not in digests:
            what = f"runs another script: its {theirs.spec.script} differs from {model.hostname}'s"
        elif all(releases) and releases[0] != releases[1]:
            what = f"has torch {releases[0]}, where {model.hostname} has torch {releases[1]}"
        else:
            return None
        return self._finding(CauseId.LAUNCH_CONFIG, f"{newcomer.name} {what}.", [], [newcomer])

    def surplus(self, newcomer: Arrival) -> Finding:
        if newcomer.hello.spec.spare:
            summary = f"The job at {self.spec.endpoint} takes no spare: it lacks --recover or --max-restarts."
            return self._finding(CauseId.LAUNCH_CONFIG, summary, [], [newcomer])
        summary = f"The job at {self.spec.endpoint} has all its nodes; {newcomer.name} is one too many."
        return self.conflict(newcomer) or self._finding(CauseId.LAUNCH_CONFIG, summary, [], [newcomer])

    def waiting_for(self) -> str:
        here = listing(arrival.hello.hostname for arrival in self.arrivals)
        if self.spec.node_rank is None:
            return f"{self.missing} of {self.spec.nnodes} nodes (here: {here})"
        return f"{name_numbers('node', self._absent())} of {self.spec.nnodes} (here: {here})"

    def timed_out(self, waited: float) -> Finding:
        summary = f"Gave up after {waited:.0f} s on {self.waiting_for()}: no answer to the rendezvous."
        notes = [*self.refusals, *(f"{caller} called as torchrun does" for caller in self.torchrun_callers)]
        return self._finding(CauseId.RANK_MISSING, summary, self._absent(), [], notes)

    def mixed_launchers(self) -> Finding:
        summary = (
            f"{', '.join(list(self.torchrun_callers)[:4])} was started with plain torchrun: it asks for "
            f"torch's store at {self.spec.endpoint}. Start every node with rankup run."
        )
        return self._finding(CauseId.LAUNCH_CONFIG, summary, self._absent(), [])

    def in_order(self) -> list[tuple[Arrival, Node]]:
        """Everyone in order of node rank, node 0 first and the spares last."""
        node_0, *members = self.arrivals
        members.sort(key=lambda arrival: (arrival.hello.spec.node_rank or 0, arrival.hello.hostname))
        ordered, first_rank = [], 0
        for arrival in (node_0, *members):
            ordered.append((arrival, arrival.as_node(first_rank)))
            first_rank += arrival.hello.spec.nproc
        return ordered + [(arrival, arrival.as_node(late=True)) for arrival in self.spares]

    def _rivals(self, hello: Hello) -> list[Arrival]:
        wanted = hello.spec.node_rank
        return [each for each in self.arrivals if wanted is not None and each.hello.spec.node_rank == wanted]

    def _absent(self) -> list[int]:
        if self.spec.node_rank is None:
            return []
        present = {arrival.hello.spec.node_rank for arrival in self.arrivals}
        return [node for node in range(self.spec.nnodes) if node not in present]

    def _finding(
        self,
        cause: str,
        summary: str,
        node_ranks: list[int] | list[int | None],
        at_fault: list[Arrival],
        notes: list[str] | None = None,
    ) -> Finding:
        # An absent node never said how many ranks it has, so it is taken to match node 0.
        nproc = self.spec.nproc
        return Finding(
            cause,
            "certain",
            summary,
            ranks=tuple(node * nproc + i for node in node_ranks if node is not None for i in range(nproc)),
            hosts=tuple(dict.fromkeys(arrival.hello.hostname for arrival in at_fault)),
            evidence=tuple(Evidence("rendezvous", 0, note) for note in (notes or [])[:5]),
            remedies=advise(cause, Facts(port=self.spec.master_port)),
        )


def _size(spec: JobSpec) -> str:
    return f"{spec.nnodes}:{spec.max_nodes}" if spec.extra_nodes else str(spec.nnodes)
