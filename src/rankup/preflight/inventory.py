"""The surveys of a job's nodes, as node 0 has gathered them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from rankup.causes import Facts, advise
from rankup.host.gpus import Gpu
from rankup.host.hardware import Hardware
from rankup.host.health import MachineHealth
from rankup.host.libnccl import Library
from rankup.host.storage import Directory
from rankup.host.survey import Survey
from rankup.job.hosts import HostFacts
from rankup.job.spec import Node
from rankup.phrases import listing
from rankup.preflight.messages import SurveyReply
from rankup.probe.messages import Runtime
from rankup.report import Confidence, Evidence, Finding

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True, eq=False)
class SurveyedNode:
    """One node. `name` is unique in the job; `first_gpu` is the CUDA index of its first rank's GPU."""

    index: int
    name: str
    ranks: range
    survey: Survey
    uplink: str = ""
    first_gpu: int = 0
    backend_path: str = ""
    runtime: Runtime = field(default_factory=Runtime)
    # The libnccl that was installed with torch, whether or not it is the one that loads.
    bundled_nccl: Library = field(default_factory=Library)
    health: MachineHealth = field(default_factory=MachineHealth)
    # Later readings of its GPUs and ports, while its ranks were at work.
    under_load: tuple[MachineHealth, ...] = ()

    @property
    def latest(self) -> MachineHealth:
        return self.under_load[-1] if self.under_load else self.health

    @cached_property
    def hardware(self) -> tuple[Hardware, frozenset[str]]:
        """Equal for hosts that should be equally fast."""
        return self.survey.models, frozenset(gpu.name for gpu in self.survey.devices if gpu.name)

    @property
    def own_gpus(self) -> tuple[str, ...]:
        """The visible GPUs that its ranks take."""
        return self.survey.visible_gpus[self.first_gpu : self.first_gpu + len(self.ranks)]

    def whole_gpu(self, uuid: str) -> str:
        """The GPU of which `uuid` is a MIG instance, or else `uuid`."""
        return next((gpu.uuid for gpu in self.survey.devices if uuid in gpu.instances), uuid)

    @property
    def settings(self) -> dict[str, str]:
        return self.survey.config.values()

    @property
    def place(self) -> tuple[str, str]:
        return self.survey.network_id, self.survey.hostname

    @property
    def nccl_release(self) -> tuple[int, ...]:
        return self.runtime.nccl.release if self.runtime.nccl else ()

    @property
    def torch_release(self) -> tuple[int, ...]:
        return tuple(int(number) for number in re.findall(r"\d{1,4}", self.runtime.torch)[:2])

    @property
    def knows_its_gpus(self) -> bool:
        return bool(self.survey.devices or self.survey.visible_gpus)

    @property
    def has_enough_gpus(self) -> bool:
        return self.first_gpu + len(self.ranks) <= len(self.survey.visible_gpus)


@dataclass(frozen=True)
class Inventory:
    members: tuple[SurveyedNode, ...]
    # Whether this is the preflight of `rankup run`, which its advice then need not suggest.
    under_rankup: bool = False
    store_port: int = 0

    @classmethod
    def of(cls, nodes: Sequence[Node], surveys: Sequence[SurveyReply], *, under_rankup: bool) -> Inventory:
        namesakes = Counter(node.hostname for node in nodes)
        # A node on node 0's own host reaches it over loopback, which says nothing about the others.
        uplinks = {each.survey.network_id: each.uplink for each in surveys if each.uplink}
        taken: Counter[object] = Counter()
        members = []
        for index, (node, each) in enumerate(zip(nodes, surveys, strict=False)):
            name = node.hostname if namesakes[node.hostname] == 1 else f"{node.hostname} (node {index})"
            # Nodes that see the very same GPUs must be sharing them out.
            pool = each.survey.boot_id, each.survey.visible_gpus
            first_gpu = taken[pool] if each.survey.visible_gpus else 0
            taken[pool] += node.nproc
            uplink = uplinks.get(each.survey.network_id, "")
            members.append(
                SurveyedNode(
                    index,
                    name,
                    node.ranks,
                    each.survey,
                    uplink,
                    first_gpu,
                    each.backend_path,
                    health=each.health,
                )
            )
        return cls(tuple(members), under_rankup, surveys[0].store_port)

    def with_runtimes(self, runtimes: Sequence[Runtime]) -> Inventory:
        pairs = zip(self.members, runtimes, strict=True)
        return replace(self, members=tuple(replace(member, runtime=runtime) for member, runtime in pairs))

    def with_bundled_nccl(self, libraries: Sequence[Library]) -> Inventory:
        pairs = zip(self.members, libraries, strict=True)
        return replace(self, members=tuple(replace(member, bundled_nccl=each) for member, each in pairs))

    def with_health(
        self, directories: Sequence[tuple[Directory, ...]], under_load: Sequence[Sequence[MachineHealth]]
    ) -> Inventory:
        """`under_load` has lists of one reading for each node."""
        members = (
            replace(
                member,
                health=replace(member.health, directories=own),
                under_load=tuple(readings[member.index] for readings in under_load),
            )
            for member, own in zip(self.members, directories, strict=True)
        )
        return replace(self, members=tuple(members))

    @property
    def world_size(self) -> int:
        return self.members[-1].ranks.stop

    @cached_property
    def spans_hosts(self) -> bool:
        return len({member.survey.network_id for member in self.members}) > 1

    @cached_property
    def hosts(self) -> list[tuple[int, ...]]:
        """The indexes of each host's nodes. A scheduler may start a node for each rank."""
        return sorted(tuple(member.index for member in members) for members in self._by_place.values())

    @cached_property
    def nvlink_spans_hosts(self) -> bool:
        domains = Counter(
            domain
            for host in self.hosts
            for domain in {gpu.nvlink_domain for gpu in self.members[host[0]].survey.devices}
            if domain
        )
        return any(hosts > 1 for hosts in domains.values())

    @cached_property
    def host_facts(self) -> list[HostFacts]:
        """The nodes in the form in which `rankup.diagnose` compares them."""
        return [
            HostFacts(
                member.name,
                torch=member.runtime.torch,
                nccl=member.runtime.nccl.version if member.runtime.nccl else "",
                driver=member.survey.nvml.driver if member.survey.nvml else "",
                settings=member.settings,
                has_every_setting=True,
            )
            for member in self.members
        ]

    def named(self, hosts: Collection[str]) -> list[SurveyedNode]:
        return [member for member in self.members if member.name in hosts]

    def members_of(self, ranks: Iterable[int]) -> list[SurveyedNode]:
        wanted = set(ranks)
        return [member for member in self.members if not wanted.isdisjoint(member.ranks)]

    def beside(self, member: SurveyedNode) -> list[SurveyedNode]:
        """The nodes in the same container or on the same bare host, `member` among them."""
        return self._by_place[member.place]

    @cached_property
    def _by_place(self) -> dict[tuple[str, str], list[SurveyedNode]]:
        return self.group(lambda member: member.place)

    def gpus_in_use(self, member: SurveyedNode) -> dict[int, Gpu]:
        """The GPUs that the job takes on `member`'s host, by their index in NVML."""
        used = {each.whole_gpu(uuid) for each in self.beside(member) for uuid in each.own_gpus}
        return {index: gpu for index, gpu in enumerate(member.survey.devices) if gpu.uuid in used}

    def gpu_distances(self, member: SurveyedNode) -> set[str]:
        used = self.gpus_in_use(member)
        return {
            far for gpu in used.values() for other, far in enumerate(gpu.distances) if other in used and far
        }

    def group(self, key: Callable[[SurveyedNode], K]) -> dict[K, list[SurveyedNode]]:
        """The nodes by `key`, largest group first."""
        groups = defaultdict(list)
        for member in self.members:
            groups[key(member)].append(member)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def finding(
        self,
        cause: str,
        confidence: Confidence,
        summary: str,
        at_fault: Sequence[SurveyedNode] = (),
        evidence: Sequence[Evidence] = (),
        **facts: Any,
    ) -> Finding:
        """A finding with the catalogue's advice, fitted to this job and to `facts`."""
        member = (at_fault or self.members)[0]
        fitted = Facts(
            platform=member.survey.platform,
            nccl_version=member.runtime.nccl.version if member.runtime.nccl else "",
            world_size=self.world_size,
            gpus=len(member.survey.visible_gpus) or None,
            under_rankup=self.under_rankup,
            **facts,
        )
        ranks = tuple(rank for each in at_fault for rank in each.ranks)
        hosts = tuple(each.name for each in at_fault)
        return Finding(cause, confidence, summary, ranks, hosts, tuple(evidence), advise(cause, fitted))


def names(members: Iterable[SurveyedNode]) -> str:
    return listing(member.name for member in members)
