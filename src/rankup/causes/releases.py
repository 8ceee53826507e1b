"""Known faults of NCCL, RCCL and the OFI plugin. Each is from the notes of the release that cures it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, fix, release_of
from rankup.report import Remedy

_OFI = "aws-ofi-nccl"
_TORCHS_CUDA = "$(python -c 'import torch; print(torch.version.cuda[:2])')"


@dataclass(frozen=True)
class KnownFault:
    """`mark` is found in the evidence. If it is `telling`, it points to this fault and little else."""

    what: str
    cured: str
    causes: tuple[CauseId, ...]  # that it passes for
    library: str = "NCCL"
    since: str = "0"  # where the notes or the source say
    gpus: str = ""  # is found in the names of those that it concerns
    mark: str = ""
    telling: bool = False
    at_start: bool = False  # it strikes before the job's first step
    between_hosts: bool = False
    env: Mapping[str, str] = field(default_factory=dict)  # avoids it

    def version(self, facts: Facts) -> str:
        """The job's release of this library, if that is known."""
        return facts.ofi_version if self.library == _OFI else facts.nccl_version

    def fits(self, cause: str, facts: Facts) -> bool:
        """Whether it may be behind a finding. With no version known, that takes a telling mark."""
        version = release_of(self.version(facts))
        in_range = release_of(self.since) <= version < release_of(self.cured)
        return (
            cause in self.causes
            and self.library in (_OFI, collective_library(facts))
            and (in_range if version else self.telling and self.library == "NCCL" and not self.gpus)
            and bool(re.search(self.gpus, facts.gpu))
            and (not self.mark or facts.shows(self.mark))
            and not (self.at_start and facts.progressed)
            and not (self.between_hosts and facts.one_host)
            and not (self.env and facts.in_force(self.env))
        )

    def remedy(self, facts: Facts) -> Remedy:
        """The upgrade, and the setting that does in its place."""
        release = f"{self.library} {self.version(facts)}".strip()
        instead = ", or avoid it by this setting" if self.env else ""
        return fix(
            f"{release} has a known fault: {self.what}. "
            f"Upgrade {self.library} to {self.cured} or later{instead}.",
            command=_install(facts, f">={self.cured}") if self.library == "NCCL" else "",
            **self.env,
        )


def collective_library(facts: Facts) -> str:
    return "RCCL" if facts.on_amd else "NCCL"


def _install(facts: Facts, wanted: str = "") -> str:
    """The command that puts another NCCL beside torch. It must be for the same major release of CUDA."""
    major = facts.cuda.partition(".")[0]
    if facts.on_amd:  # RCCL comes inside torch's wheel, or with ROCm
        return ""
    if major.isdigit() and int(major) < 12:  # NCCL's current releases are not built for these
        return "pip install --upgrade torch"
    return f'pip install --upgrade --no-deps "nvidia-nccl-cu{major or _TORCHS_CUDA}{wanted}"'


def another_release(facts: Facts) -> Remedy:
    """For a failure of NCCL itself, whether or not a known fault fits."""
    if facts.on_amd:
        return fix("Try a newer RCCL: it comes with ROCm, and inside PyTorch's wheel for that ROCm.")
    than = f" than {facts.nccl_version}" if facts.nccl_version else ""
    return fix(
        f"Try a newer NCCL{than} on every node, or else the last one that worked. A later 2.x runs under a "
        "PyTorch that was built for an earlier.",
        command=_install(facts),
    )


def _too_old(family: str, gpus: str, least: str, library: str = "NCCL") -> KnownFault:
    """The first release that supports these GPUs."""
    causes = (*_UNEXPLAINED, CauseId.CUDA_ERROR, CauseId.DRIVER_MISMATCH, CauseId.PROCESS_CRASHED)
    what = f"it is older than {family}, and does not support them"
    return KnownFault(what, least, causes, library, gpus=gpus, mark="[nr]ccl", telling=True, at_start=True)


_UNEXPLAINED = (CauseId.INSUFFICIENT_EVIDENCE, CauseId.NCCL_BUG)
_HANGS = (CauseId.COLLECTIVE_TIMEOUT, CauseId.NCCL_BUG)
_WRONG_SUMS = (CauseId.DATA_CORRUPTION,)

KNOWN_FAULTS = (
    KnownFault(
        "it crashes on kinds of EC2 instance that it has no settings for",
        "1.11.0",
        (CauseId.PROCESS_CRASHED, CauseId.NET_PLUGIN),
        _OFI,
        mark="segmentation|SIGSEGV|signal 11",
        at_start=True,
    ),
    KnownFault(
        "its sorting of adapters crashes under EFA installer 1.35 and later",
        "1.12.1",
        (CauseId.PROCESS_CRASHED, CauseId.NET_PLUGIN),
        _OFI,
        since="1.12.0",
        telling=True,
        at_start=True,
    ),
    _too_old("Ampere GPUs", r"\bA(?:[18]00|[134]0|\d000)G?\b|RTX 30\d0", "2.7.3"),
    KnownFault(
        "it cannot read the topology under WSL2",
        "2.10.3",
        (CauseId.GPU_VISIBILITY,),
        mark="Could not find real path of /sys/class/pci_bus",
        telling=True,
    ),
    KnownFault("it can corrupt data when some NVLinks are down", "2.12.7", _WRONG_SUMS),
    KnownFault(
        "an asynchronous memset can cause a memory access error", "2.13.4", (CauseId.CUDA_ERROR,), "RCCL"
    ),
    _too_old("Hopper GPUs", r"\bG?H(?:[128]00|20)\b", "2.15.1"),
    KnownFault("LL128 can corrupt unaligned buffers", "2.15.5", _WRONG_SUMS, env={"NCCL_PROTO": "^LL128"}),
    _too_old("the MI300 series", r"\bMI3\d\d", "2.17.1", "RCCL"),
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
    _too_old("RDNA 4 GPUs", r"RX 90\d0|R9700", "2.21.5", "RCCL"),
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
    _too_old("Blackwell GPUs", r"\bG?B[123]00\b", "2.25.1"),
    _too_old("the RTX 50 series and RTX PRO Blackwell", r"RTX 50[5-9]0|RTX PRO \d|GB10\b", "2.26.2"),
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
    _too_old("the MI350 series", r"\bMI35\d", "2.26.6", "RCCL"),
    KnownFault(
        "MSCCL can crash as a communicator is split",
        "2.26.6",
        (CauseId.PROCESS_CRASHED,),
        "RCCL",
        since="2.22.3",
        at_start=True,
        env={"RCCL_MSCCL_ENABLE": "0"},
    ),
    KnownFault("in ROCm 6.4.0, its proxy thread can hang", "2.26.6", _HANGS, "RCCL", since="2.22.3"),
    KnownFault(
        "in ROCm 6.4.0, MSCCL++ can give wrong sums in a graph", "2.26.6", _WRONG_SUMS, "RCCL", since="2.22.3"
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
    KnownFault(
        "its search for rings overflows the stack under 'ulimit -s unlimited', and not under 8192",
        "2.28.3",
        (CauseId.PROCESS_CRASHED,),
        mark="ncclTopoSearchRec",
        telling=True,
    ),
    KnownFault(
        "in ROCm 7.1.0, its profiler plugin crashes in all-to-all",
        "2.28.3",
        (CauseId.PROCESS_CRASHED,),
        "RCCL",
        since="2.27.7",
        mark="librccl-profiler",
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


def unsupported_gpu(facts: Facts) -> KnownFault | None:
    """Whether the release is older than the GPU. It may still run, from code that the driver compiles."""
    failing = replace(facts, said="nccl")
    return next((each for each in known_faults(CauseId.NCCL_BUG, failing) if each.gpus), None)
