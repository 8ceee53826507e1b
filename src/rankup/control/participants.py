"""Who has come to the rendezvous, and why some cannot take part."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.control import identity
from rankup.control.channel import Channel
from rankup.control.messages import Hello, Software
from rankup.job.spec import JobSpec, Node
from rankup.phrases import listing, name_numbers
from rankup.report import Evidence, Finding, Remedy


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
        # Each with what to do about it, if that is known.
        self.refusals: dict[str, str] = {}

    @property
    def missing(self) -> int:
        return self.spec.nnodes - len(self.arrivals)

    def has_our_name(self, hello: Hello) -> bool:
        return (self.spec.job_id, self.spec.master_port) == (hello.spec.job_id, hello.spec.master_port)

    def other_job(self, hello: Hello, is_extra: bool) -> str:
        """Why the caller is no node of this job, or not yet known to be one. It reveals nothing of ours."""
        if not self.has_our_name(hello):
            return "has another --rdzv-id, job id or master port"
        return self._lacks_proof(hello) if is_extra else self._fits_badly(hello)

    def _fits_badly(self, hello: Hello) -> str:
        """torchrun lets a job's first nodes run anything, so one that has found no better job gets in."""
        rivals = self._rivals(hello)
        if hello.has_searched and not rivals:
            return ""
        model = (rivals or self.arrivals)[0].hello
        # Without node ranks, a node that is turned away would become node 0 of a job of its own.
        if self.spec.scheduled or self.spec.node_rank is None:
            return "" if hello.spec.script == model.spec.script else "runs another script"
        return identity.difference(hello, [model])

    def _lacks_proof(self, hello: Hello) -> str:
        """For a spare, a replacement, or a node that an elastic job would grow by."""
        ours, theirs = self.spec, hello.spec
        members = [each.hello for each in self.arrivals]
        # That id is all that torchrun asks of a node that joins an elastic job.
        grows_by_id = ours.job_id and ours.extra_nodes and not theirs.spare
        if _size(ours) != _size(theirs):
            return "has another --nnodes"
        if ours.scheduled or grows_by_id:
            return ""
        is_elastic = ours.extra_nodes or 0 < ours.shrinks_to < ours.nnodes
        if not is_elastic and all(each.spec.nproc != theirs.nproc for each in members):
            return "has another number of ranks"
        return identity.difference(hello, members)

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
        theirs = newcomer.hello
        alike = [each for each in self.arrivals if each.hello.spec.script == theirs.spec.script]
        model = (self._rivals(theirs) or alike or self.arrivals)[0].hello
        digests = {"", model.software.script_digest, ours_now.script_digest}
        releases = [hello.software.torch for hello in (theirs, model)]
        if theirs.spec.script != model.spec.script:
            what = f"runs another script than {model.hostname}"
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
        finding = self._finding(CauseId.RANK_MISSING, summary, self._absent(), [], notes)
        # The node did come, so the usual advice would mislead.
        fixes = tuple(Remedy(text, kind="fix") for text in dict.fromkeys(self.refusals.values()) if text)
        return replace(finding, remedies=fixes or finding.remedies)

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
