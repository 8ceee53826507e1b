"""What advice is fitted to, and the pieces that it is built from."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rankup.report import Remedy


@dataclass(frozen=True)
class GpuTools:
    """A vendor's commands for looking at its GPUs."""

    visible: str
    users: str  # the processes that hold memory
    peers: str
    faults: str


_NVIDIA = GpuTools(
    "echo $CUDA_VISIBLE_DEVICES; nvidia-smi -L",
    "nvidia-smi --query-compute-apps=gpu_bus_id,pid,used_memory,name --format=csv",
    "nvidia-smi topo -p2p r",
    "sudo dmesg -T | grep -i xid; nvidia-smi -q -d ECC,ROW_REMAPPER; dcgmi diag -r 3",
)
_AMD = GpuTools(
    "echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES; amd-smi list",
    "amd-smi process",
    "amd-smi topology --access",
    "sudo dmesg -T | grep -i amdgpu; amd-smi metric --ecc",
)


@dataclass(frozen=True)
class EngineFlags:
    """What an inference engine calls its limits."""

    share: str  # of the GPU's memory
    length: str
    batch: str


# By their packages. Those that may import another come before it.
ENGINES = {
    "llama.cpp": EngineFlags("--n-gpu-layers", "--ctx-size", "--ubatch-size"),
    "lmdeploy": EngineFlags("--cache-max-entry-count", "--session-len", "--max-batch-size"),
    "text_generation": EngineFlags(
        "--cuda-memory-fraction", "--max-total-tokens", "--max-batch-prefill-tokens"
    ),
    "tensorrt_llm": EngineFlags("kv_cache_free_gpu_mem_fraction", "max_seq_len", "max_batch_size"),
    "sglang": EngineFlags(
        "--mem-fraction-static",
        "--context-length",
        "--cuda-graph-max-bs-decode (before 1.0, --cuda-graph-max-bs) or --max-running-requests",
    ),
    "vllm": EngineFlags("--gpu-memory-utilization", "--max-model-len", "--max-num-seqs"),
}
# Where a framework calls init_process_group, or waits by itself. The more particular come first.
_TIMEOUTS = {
    "hccl": "HCCL_EXEC_TIMEOUT",
    "xla": "the timeout that the message names",
    "verl": "actor_rollout_ref.nccl_timeout",
    "sglang": "--watchdog-timeout and --dist-timeout",
    "vllm": "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS",
    "serving": "the engine's timeout (SGLang's --watchdog-timeout)",
    "megatron": "--distributed-timeout-minutes",
    "trainer": "the Trainer's ddp_timeout",
    "lightning": "the strategy's timeout",
    "accelerate": "the timeout in InitProcessGroupKwargs, or the Trainer's ddp_timeout",
}


@dataclass(frozen=True)
class Facts:
    """What is known about a failure. Everything is optional; advice shows `<placeholders>` for the rest."""

    variant: str = ""  # which form of the cause, where its advice has several
    platform: str = ""  # docker, kubernetes, slurm or wsl
    launcher: str = ""  # torchrun, accelerate, deepspeed, mpirun or ray
    backend: str = ""  # nccl, gloo or rankup
    vendor: str = ""  # nvidia or amd
    gpu: str = ""  # its model, as the driver names it
    nccl_version: str = ""  # as in 2.21.5; RCCL's on AMD's GPUs
    cuda: str = ""  # that NCCL was built for, as in 12.4
    ofi_version: str = ""  # of aws-ofi-nccl
    library: str = ""  # in which a process crashed, as in libnccl, or the package that raised
    place: str = ""  # where it was raised, if that is the job's own code, as in train.py:41
    address: str = ""  # the name or address that could not be reached or resolved
    port: int | None = None
    owner: str = ""  # the process that holds the port
    interface: str = ""  # the interface that was chosen or asked for
    good_interface: str = ""  # one that would work
    device: str = ""  # an RDMA device, or a GPU's bus id
    variable: str = ""  # the environment variable at fault
    path: str = ""
    size: int | None = None  # bytes asked for or needed
    world_size: int | None = None
    gpus: int | None = None  # on one host
    timeout_s: int | None = None
    said: str = ""  # the decisive line; then the other evidence, its neighbours and the traceback
    message: str = ""  # the error's own words, and those of the errors that wrap it
    trace: tuple[str, ...] = ()  # of NCCL's warning, the innermost frame first
    hosts: int | None = None  # at least so many; 1 only if the job is known to be on one
    progressed: bool = False  # the job is known to have made steps
    network: str = ""  # NCCL's name for the one that it used, such as Socket, IB or AWS Libfabric
    # Of accelerate, deepspeed, jax, lightning, megatron, trainer, verl and the ENGINES.
    frameworks: frozenset[str] = frozenset()
    settings: Mapping[str, str] = field(default_factory=dict)  # the variables that were in force
    options: Mapping[str, str] = field(default_factory=dict)  # an engine's, by their flags
    ports_tried: frozenset[int] = frozenset()
    under_rankup: bool = False  # the job ran under `rankup run`

    @property
    def on_amd(self) -> bool:
        return self.vendor == "amd" or (
            not self.vendor
            and self.shows(r"\bhip(?:(?-i:[A-Z])| )|rccl|HSA_STATUS|amd(?:gpu|smi)|/dev/kfd|ROCk |ROCm error")
        )

    @property
    def gpu_tools(self) -> GpuTools:
        return _AMD if self.on_amd else _NVIDIA

    @property
    def serves(self) -> bool:
        """Whether it is an inference engine, with no script, steps or checkpoints of the user's."""
        is_engine = self.variant == "serving" or bool(self.frameworks)
        return is_engine and self.frameworks <= ENGINES.keys() and self.launcher in ("", "ray", "mpirun")

    @property
    def engine(self) -> str:
        """The inference engine that the error is of. A trainer may run one too, and fail outside it."""
        engines = [name for name in ENGINES if name in self.frameworks]
        named = [name for name in engines if self.shows(name)]
        return next(iter(named or (engines if self.serves else ())), "")

    @property
    def may_serve(self) -> bool:
        """Whether the error stands alone, so that it may be an engine's as well as a trainer's."""
        shows_the_job = self.frameworks or self.launcher or self.progressed or self.shows('File "')
        return not shows_the_job

    @property
    def takes_torchruns_flags(self) -> bool:
        """Whether torchrun starts the job, or may."""
        may = not self.launcher and "jax" not in self.frameworks
        return (may or self.launcher in ("torchrun", "accelerate")) and not self.serves

    @property
    def named_timeout(self) -> str:
        """The variable that the error itself says was too short."""
        named = re.search(r"\b(?!\w*DUMP)[A-Z]+_[A-Z_]*(?:TIMEOUT|get_timeout)\w*", self.message)
        return named[0] if named else "RAY_CGRAPH_get_timeout" if self.shows("RayChannel") else ""

    @property
    def timeout_setting(self) -> str:
        """What sets how long the ranks wait for each other."""
        if self.named_timeout:
            return self.named_timeout
        names = (name for key, name in _TIMEOUTS.items() if key == self.variant or key in self.frameworks)
        return next(names, "init_process_group's timeout")

    @property
    def one_host(self) -> bool:
        """Whether the job is known to be on one host."""
        return self.hosts == 1

    @property
    def several_hosts(self) -> bool:
        """Whether the job is known to be on several."""
        return (self.hosts or 0) > 1

    @property
    def at_start(self) -> bool:
        """Whether there is evidence, and none of it shows the job past its start."""
        return bool(self.said) and not self.progressed

    @property
    def in_first_collective(self) -> bool:
        """Whether the evidence is of one of the job's first collectives."""
        return self.at_start and self.shows(r"SeqNum=[1-3]\b|_verify_param|_sync_module_states")

    @property
    def on_loopback(self) -> bool:
        """Whether the address is this machine's own, by any name."""
        return bool(re.match(r"localhost|127\.|::1$|0\.0\.0\.0$|kubernetes\.docker\.internal", self.address))

    @property
    def has_nvls(self) -> bool:
        """Whether this NCCL may use NVLink SHARP."""
        return self.nccl_since(2, 17) and not self.on_amd

    @property
    def has_cumem(self) -> bool:
        """Whether this NCCL may allocate through cuMem."""
        return self.nccl_since(2, 19) and not self.on_amd

    def in_force(self, env: Mapping[str, str]) -> bool:
        """Whether the job ran with all of these settings already."""
        return all(self.settings.get(name, "").lower() == value.lower() for name, value in env.items())

    def is_on(self, flag: str) -> bool:
        """Whether the engine is known to have run with this option, at more than its default."""
        return self.options.get(flag, "none").lower() not in ("none", "false", "0", "1", "auto")

    def with_value(self, flag: str) -> str:
        """The flag, and what it was set to if that is known."""
        return f"{flag} (now {self.options[flag]})" if self.is_on(flag) else flag

    def shows(self, pattern: str) -> bool:
        """Whether a regular expression is found in the evidence, whatever the case."""
        return bool(re.search(pattern, self.said, re.IGNORECASE))

    def says(self, pattern: str) -> bool:
        """Whether it is in the error's own words, and not only in its traceback or the lines around it."""
        return bool(re.search(pattern, self.message or self.said.partition("\n")[0], re.IGNORECASE))

    def nccl_since(self, *release: int) -> bool:
        """Whether NCCL is at least this release. An unknown one counts as recent."""
        return not self.nccl_version or release_of(self.nccl_version) >= release

    def torchrun(self, flags: str) -> str:
        """The command with these flags, unless something else starts the job."""
        return f"torchrun {flags} ..." if self.takes_torchruns_flags else ""

    def word(self, name: str, placeholder: str) -> str:
        """A fact as one shell word, since it may come from a log; or `<placeholder>`."""
        value = getattr(self, name)
        return shlex.quote(str(value)) if value else f"<{placeholder}>"

    def interface_settings(self) -> dict[str, str]:
        """The variables that pin the job's backend to a good interface."""
        name = self.good_interface or "<interface>"
        variables = {"nccl": ["NCCL"], "gloo": ["GLOO"]}.get(self.backend, ["NCCL", "GLOO"])
        return {f"{prefix}_SOCKET_IFNAME": name for prefix in variables}


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d{1,4}", version)[:3])


def workaround(summary: str, *, cost: str, command: str = "", **env: str) -> Remedy:
    """Gets the job running now, at a price."""
    return Remedy(summary, env, kind="workaround", command=command, cost=cost)


def fix(summary: str, *, command: str = "", **env: str) -> Remedy:
    """Removes the cause."""
    return Remedy(summary, env, kind="fix", command=command)


def confirm(summary: str, *, command: str = "", **env: str) -> Remedy:
    """Shows whether this is the cause."""
    return Remedy(summary, env, kind="confirm", command=command)


def for_platform(facts: Facts, **remedies: Remedy) -> Remedy:
    """The remedy for the job's platform. When that is unknown or has none, the first, telling of them all."""
    if facts.platform in remedies:
        return remedies[facts.platform]
    summary = " ".join(each.summary for each in remedies.values())
    return replace(next(iter(remedies.values())), summary=summary)


def start_up_tests(facts: Facts) -> list[Remedy]:
    """The transports to try a failed first collective without, the likeliest first."""
    p2p = workaround(
        "Try without peer-to-peer transfers. If the job then runs, look for PCIe ACS or an IOMMU in their "
        "way.",
        NCCL_P2P_DISABLE="1",
        cost="traffic goes through host memory",
    )
    uses_rdma = facts.backend != "gloo" and facts.network != "Socket"
    network = workaround(
        "Across hosts, name the interface that reaches the other nodes"
        + (", and try without RDMA." if uses_rdma else "."),
        cost="without RDMA, far less bandwidth" if uses_rdma else "none",
        **facts.interface_settings(),
        **({"NCCL_IB_DISABLE": "1"} if uses_rdma else {}),
    )
    direct = workaround(
        "Keep RDMA, and try without GPUDirect, which ACS, an IOMMU or the network's plugin can break.",
        NCCL_NET_GDR_LEVEL="0",
        cost="a copy through host memory",
    )
    across = [network, direct] if facts.network not in ("", "Socket") else [network]
    tests = [*across, p2p] if facts.several_hosts else [p2p] if facts.one_host else [p2p, *across]
    return [each for each in tests if each is not p2p or facts.backend in ("", "nccl")]


def without_rdma() -> Remedy:
    return workaround(
        "Use sockets in place of RDMA.", NCCL_IB_DISABLE="1", cost="far less bandwidth between nodes"
    )


def without_cumem(facts: Facts) -> list[Remedy]:
    """For CUDA errors in NCCL's allocations."""
    remedy = workaround(
        "Have NCCL allocate without cuMem, which fails under WSL, on some virtual GPUs and in containers.",
        NCCL_CUMEM_HOST_ENABLE="0",
        NCCL_CUMEM_ENABLE="0",
        cost="little",
    )
    return [remedy] if facts.has_cumem else []


def without_expandable_segments(why: str) -> Remedy:
    return workaround(
        f"Take expandable_segments:True out of PYTORCH_CUDA_ALLOC_CONF, if it is there: {why}.",
        cost="more fragmentation",
    )
