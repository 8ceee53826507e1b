"""What a log says about how the job was started, and whom its launcher blamed."""

from __future__ import annotations

import re

from rankup.ingest.lines import Line, LineKind
from rankup.ingest.phrases import shape
from rankup.ingest.quotes import Quote, Quoter

# Marks of each, the more telling first: a job under accelerate shows torchrun's too.
_LAUNCHERS = {
    "accelerate": ("accelerate/commands", "accelerate launch"),
    "deepspeed": ("deepspeed.launcher", "sigkill_handler", "[runner.py:"),
    "torchrun": ("torchrun", "distributed/elastic", "distributed.elastic"),
    "ray": (
        "ray/_private",
        "ray.exceptions",
        "Ray cluster",
        "Ray instance",
        "(raylet)",
        "(RayWorker",
        "(RayTrainWorker",
        "(WorkerDict ",
    ),
    "mpirun": ("mpirun", "mpiexec", "MPI_ABORT", "Primary job terminated", "horovodrun"),
}
_PLATFORMS = {
    "kubernetes": ("svc.cluster.local", "kubelet", "kubectl", "OOMKilled", "pytorchjob"),
    "slurm": ("slurmstepd", "srun: ", "srun -", "SLURM_"),
    "wsl": ("/usr/lib/wsl", "WSL2", "microsoft-standard", "/mnt/c/Users"),
    "docker": ("docker run", "/.dockerenv"),
}
_FRAMEWORKS = {
    "jax": ("jaxlib.", "jax/_src/", "jax._src."),
    "llama.cpp": ("ggml_cuda_init", "ggml_backend_", "ggml_vulkan", "ggml-cuda.cu"),
    "lmdeploy": ("lmdeploy",),
    "tensorrt_llm": ("tensorrt_llm", "[TensorRT-LLM]"),
    "text_generation": ("text_generation_launcher", "text_generation_server"),
    "lightning": ("lightning/", "GLOBAL_RANK: "),
    "megatron": ("megatron/",),
    "sglang": ("sglang", "SGLang", " TP0]", "server_args=", "mem-fraction-static", "ready to roll"),
    "trainer": ("transformers/trainer", "|trainer.py:"),
    "verl": ("verl/", "verl.trainer"),
    "vllm": (
        "vllm",
        "vLLM",
        "EngineCore",
        "(APIServer pid",
        "(Worker_",
        "VllmWorker",
        "multiproc_executor.py",
        "gpu_memory_utilization",
    ),
}
_VENDORS = {
    "amd": (
        "RCCL version",
        "+rocm",
        "+hip",
        "/opt/rocm",
        "HIP error",
        "platform rocm",
        "AMD Instinct",
        "(Agent handle: ",
    )
}
_MARKS = {
    mark: name
    for kinds in (_LAUNCHERS, _PLATFORMS, _FRAMEWORKS, _VENDORS)
    for name, marks in kinds.items()
    for mark in marks
}
_GPU = re.compile(
    r"(?:NVIDIA|AMD Instinct|AMD Radeon) (?:GeForce |AI )?(?:RTX? |RX |PRO ){0,2}[A-Z]{0,2}\d{2,4}[A-Z]?"
    r"(?: Blackwell)?\b(?!\.\d)"
)
_SETTING = re.compile(
    r"\b((?:[NR]CCL|GLOO|TORCH|PYTORCH|CUDA|FI|HSA|VLLM|NVSHMEM)_[A-Z\d_]{1,60})=['\"]?([^\s'\"]{1,200})"
)
# Outside a command, only a listing of the environment says what was set. Messages also suggest settings.
_LISTED = re.compile(r"(?:.{0,60}\[launch\.py:\d+:main\] \d+ )?[A-Z][A-Z\d_]+=\S+$")
_PORT = re.compile(r"(?i)(?:master|main.process).port[= ]+(\d{2,5})\b")
_ONE_NODE = re.compile(
    r"--standalone|\bnnodes'?[=, ']+1\b(?!:)|--num_machines`?(?: was set to a value of `|[= ])1\b"
)
_CONTAINER = re.compile(r"[0-9a-f]{12}")
_WINDOWS = re.compile(r"(?:DESKTOP|LAPTOP)-[A-Z\d]{7,8}\b")
_MOST_SETTINGS = 200
_SUMMARY_FIELD = re.compile(r"(host|rank) ?: (\S+)")
_BLAME = re.compile(r"[Pp]rocess (\d{1,4}) terminated with|noticed that process rank (\d{1,7})")


class LaunchDetails:
    """The launcher, the platform, the settings, and the rank that failed first in each source."""

    def __init__(self, quoter: Quoter) -> None:
        self._quoter = quoter
        self._settings: dict[tuple[str, str], Quote] = {}  # by name and value
        self.ports: set[int] = set()  # that a command asked for
        self.one_node = False
        self.gpu = ""  # the first model that a line names
        self._seen: set[str] = set()
        self._root_cause_in = ""
        self._host = ""
        self._last_shape = b""
        self.first_failed: dict[str, tuple[int, str]] = {}  # by source: the rank and its host

    @property
    def launcher(self) -> str:
        """One of `Facts.launcher`'s values, or nothing."""
        return next((name for name in _LAUNCHERS if name in self._seen), "")

    @property
    def platform(self) -> str:
        """One of `Facts.platform`'s values, or nothing."""
        return next((name for name in _PLATFORMS if name in self._seen), "")

    @property
    def vendor(self) -> str:
        """One of `Facts.vendor`'s values, or nothing."""
        return "nvidia" if self.gpu.startswith("NVIDIA") else "amd" if self.gpu or "amd" in self._seen else ""

    @property
    def frameworks(self) -> frozenset[str]:
        """Of `Facts.frameworks`' values."""
        return frozenset(self._seen.intersection([*_FRAMEWORKS, "accelerate", "deepspeed"]))

    def settings_at(self, quote: Quote) -> dict[str, str]:
        """What the shell had set by then. A later command is another attempt, which may have got further."""
        return {
            name: value
            for (name, value), set_at in self._settings.items()
            if set_at.line.source != quote.line.source or set_at.position < quote.position
        }

    def observe_host(self, name: str) -> None:
        """Docker names a container after the start of its id, and WSL takes the name that Windows made up."""
        if _CONTAINER.fullmatch(name):
            self._seen.add("docker")
        elif _WINDOWS.match(name):
            self._seen.add("wsl")

    def observe(self, line: Line) -> None:
        """Learn from a line that is not NCCL's."""
        body = line.body
        if (said := shape(body.encode(errors="replace"))) != self._last_shape:  # as of another rank
            self._last_shape = said
            self._seen.update(map(_MARKS.__getitem__, filter(line.text.__contains__, _MARKS)))
        if not self.gpu and ("NVIDIA " in body or "AMD " in body) and (gpu := _GPU.search(body)):
            self.gpu = gpu[0]
        if line.kind is LineKind.COMMAND or ("=" in body and _LISTED.match(body)):
            self._observe_command(body)
        if "nodes" in body or "machines" in body or "standalone" in body:
            self.one_node |= bool(_ONE_NODE.search(body))
        if line.tag.startswith("pod/"):
            self._seen.add("kubernetes")
        if body.startswith("Root Cause"):
            self._root_cause_in = line.source
        elif self._root_cause_in == line.source and (field := _SUMMARY_FIELD.match(body)):
            if field[1] == "host":
                self._host = field[2]
                self.observe_host(self._host)
            elif re.fullmatch(r"[0-9]{1,7}", field[2]):
                self.first_failed.setdefault(line.source, (int(field[2]), self._host))
                self._root_cause_in = ""
        elif ("terminated with" in body or "noticed that" in body) and (blame := _BLAME.search(body)):
            self.first_failed.setdefault(line.source, (int(blame[1] or blame[2]), line.host))

    def _observe_command(self, command: str) -> None:
        if len(self._settings) + len(self.ports) < _MOST_SETTINGS:
            self.ports.update(map(int, _PORT.findall(command)))
            for setting in _SETTING.findall(command):
                self._settings.setdefault(setting, self._quoter.quote())
