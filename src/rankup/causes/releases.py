"""Known faults of NCCL, by release. Each is from the notes of the release that cures it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, fix
from rankup.report import Remedy


@dataclass(frozen=True)
class KnownFault:
    """`mark` is found in the evidence. If it is `telling`, it points to this fault and little else."""

    what: str
    cured: str
    causes: tuple[CauseId, ...]  # that it passes for
    since: str = "2"  # where the notes or the source say
    mark: str = ""
    telling: bool = False
    at_start: bool = False  # it strikes before the job's first step
    between_hosts: bool = False
    env: Mapping[str, str] = field(default_factory=dict)  # avoids it

    def fits(self, cause: str, facts: Facts) -> bool:
        """Whether it may be behind a finding. With no version known, that takes a telling mark."""
        since, cured = (tuple(map(int, each.split("."))) for each in (self.since, self.cured))
        in_range = facts.nccl_since(*since) and not facts.nccl_since(*cured)
        return (
            cause in self.causes
            and (in_range if facts.nccl_version else self.telling)
            and (not self.mark or facts.shows(self.mark))
            and not (self.at_start and facts.progressed)
            and not (self.between_hosts and facts.one_host)
            and not (self.env and facts.in_force(self.env))
        )

    def remedy(self, facts: Facts) -> Remedy:
        """The upgrade, and the setting that does in its place."""
        release = f"NCCL {facts.nccl_version}" if facts.nccl_version else "NCCL"
        instead = ", or avoid it by this setting" if self.env else ""
        return fix(
            f"{release} has a known fault: {self.what}. Upgrade NCCL to {self.cured} or later{instead}.",
            **self.env,
        )


_UNEXPLAINED = (CauseId.INSUFFICIENT_EVIDENCE, CauseId.NCCL_BUG)
_HANGS = (CauseId.COLLECTIVE_TIMEOUT, CauseId.NCCL_BUG)
_WRONG_SUMS = (CauseId.DATA_CORRUPTION,)

KNOWN_FAULTS = (
    KnownFault(
        "it cannot read the topology under WSL2",
        "2.10.3",
        (CauseId.GPU_VISIBILITY,),
        mark="Could not find real path of /sys/class/pci_bus",
        telling=True,
    ),
    KnownFault("it can corrupt data when some NVLinks are down", "2.12.7", _WRONG_SUMS),
    KnownFault("LL128 can corrupt unaligned buffers", "2.15.5", _WRONG_SUMS, env={"NCCL_PROTO": "^LL128"}),
    KnownFault("all-to-all with uneven sizes can hang", "2.18.1", _HANGS, mark="OpType=ALLTOALL"),
    KnownFault(
        "Tree with LL128 can corrupt data where each GPU has its own adapter",
        "2.18.3",
        _WRONG_SUMS,
        between_hosts=True,
        env={"NCCL_PROTO": "^LL128"},
    ),
    KnownFault(
        "it crashes when it cannot create shared memory",
        "2.18.3",
        (CauseId.PROCESS_CRASHED,),
        mark="shm",
        at_start=True,
    ),
    KnownFault(
        "it can hang while it connects for all-to-all",
        "2.20.3",
        _HANGS,
        mark="OpType=ALLTOALL",
        at_start=True,
    ),
    KnownFault(
        "a split communicator can fail to reach its proxy",
        "2.20.5",
        _UNEXPLAINED,
        since="2.19.1",
        mark="UDS: .{0,80}failed",
        telling=True,
    ),
    KnownFault(
        "start-up messages can overtake each other",
        "2.21.5",
        (CauseId.LIBRARY_MISMATCH,),
        mark="Message truncated : received",
        between_hosts=True,
    ),
    KnownFault(
        "it hangs when the nodes have different kinds of CPU",
        "2.22.3",
        _HANGS,
        mark=r"SeqNum=[12]\b",
        at_start=True,
        between_hosts=True,
    ),
    KnownFault(
        "it crashes where a device's NUMA node is -1",
        "2.23.4",
        (CauseId.PROCESS_CRASHED,),
        since="2.22.3",
        at_start=True,
    ),
    KnownFault(
        "its search for a GID gives up at one that the container cannot see",
        "2.26.2",
        (CauseId.IB_CONFIG,),
        since="2.21.5",
        mark="ncclIbRoceGetVersionNum",
        telling=True,
    ),
    KnownFault(
        "it fails when it tries to merge InfiniBand and RoCE ports",
        "2.26.2",
        (CauseId.IB_CONFIG, *_UNEXPLAINED),
        mark="merge incompatible devices",
        telling=True,
        env={"NCCL_IB_MERGE_NICS": "0"},
    ),
    KnownFault(
        "its kernels ask for more shared memory than the RTX 50 series and its kin have",
        "2.26.2",
        (CauseId.DRIVER_MISMATCH,),
        mark=r"INFO ncclMaxSharedMem \d+ exceeds",
        telling=True,
    ),
    KnownFault(
        "it shares host memory through cuMem, which fails without NUMA support, as in Docker by default",
        "2.26.3",
        (
            CauseId.SHM_EXHAUSTED,
            CauseId.P2P_UNSUPPORTED,
            CauseId.PROCESS_CRASHED,
            CauseId.CUDA_ERROR,
            *_UNEXPLAINED,
        ),
        since="2.24.3",
        mark="Cuda failure|unhandled cuda error|SIGSEGV|Segmentation fault|signal 11|: -11",
        at_start=True,
        env={"NCCL_CUMEM_HOST_ENABLE": "0"},
    ),
    KnownFault(
        "a connection that closes before it has said anything ends the set-up",
        "2.27.3",
        (CauseId.NCCL_BUG, CauseId.PEER_EXITED),
        mark=r"socket(?:Progress)?\b.{0,40}closed by remote peer",
        at_start=True,
    ),
    KnownFault(
        "it fails when NVLS cannot be set up, where later releases do without",
        "2.27.3",
        (CauseId.FABRIC_MANAGER,),
        since="2.17.1",
        mark=r"nvls\.cc",
    ),
    KnownFault(
        "its set-up can fail on GPUs before Blackwell, as it loads kernels for fp8",
        "2.27.7",
        _UNEXPLAINED,
        since="2.27.5",
        mark="Cuda failure",
        at_start=True,
    ),
    KnownFault("its symmetric kernels can corrupt small messages", "2.28.7", _WRONG_SUMS, since="2.27.3"),
    KnownFault(
        "its proxy can misorder operations and hang, at large scale",
        "2.28.9",
        _HANGS,
        since="2.28.3",
        between_hosts=True,
    ),
    KnownFault("it can hang on ARM", "2.29.3", _HANGS, since="2.29.2", mark="aarch64|arm64"),
)


def known_faults(cause: str, facts: Facts) -> Iterator[KnownFault]:
    """Those that may be behind a finding, the latest cure first, since that cures the others too."""
    return (fault for fault in reversed(KNOWN_FAULTS) if fault.fits(cause, facts))
