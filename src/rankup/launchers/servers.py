"""`vllm serve` and SGLang's server, on one node or on each of several."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rankup.errors import UsageError
from rankup.host import gpus
from rankup.job.spec import JobSpec, split_address
from rankup.launchers import words
from rankup.launchers.flags import whole_number
from rankup.launchers.launcher import Command, Launcher, Placement


class Server(Launcher):
    """Its command stays as it is, so the nodes meet at a port of rankup's own."""

    forwards = frozenset({signal.SIGTERM, signal.SIGINT})
    serves = True
    starts_within = 300.0
    # Each flag's name, by its other spellings.
    aliases: Mapping[str, str] = {}

    def __init__(self, argv: list[str], options_at: int, spec: JobSpec) -> None:
        self.python = words.interpreter(argv[0])
        given = self._options(argv[options_at:])
        self._given = {**self._options(_from_file(given.get("config", ""))), **given}
        super().__init__(argv, self._shape(spec))

    def command(self, placement: Placement) -> Command:
        return Command(self.argv)

    def _shape(self, spec: JobSpec) -> JobSpec:
        raise NotImplementedError

    def _options(self, options: Sequence[str]) -> dict[str, str]:
        found = {}
        for word, following in zip(options, [*options[1:], ""], strict=False):
            flag, equals, value = word.partition("=")
            if flag.startswith("-"):
                name = flag.lstrip("-").replace("-", "_")
                found[self.aliases.get(name, name)] = value if equals else following
        return found

    def _number(self, name: str, default: int = 1) -> int:
        flag = f"the server's --{name.replace('_', '-')}"
        return whole_number(flag, self._given.get(name, str(default)))

    def _use(self, spec: JobSpec, places: Sequence[int]) -> JobSpec:
        """These of the visible GPUs. If there are too few, the server says so best."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",") if listed else list(map(str, range(gpus.visible_count())))
        if places and all(0 <= place < len(visible) for place in places):
            self.gpus = ",".join(visible[place] for place in places)
        return replace(spec, nproc=max(len(places), 1))

    def _on_nodes(self, spec: JobSpec, host: str, port: int) -> JobSpec:
        """The server's own port and those next to it must stay free."""
        nnodes, node_rank = self._number("nnodes"), self._number("node_rank", 0)
        ours = 10000 + (port + 5000) % 10000
        return replace(spec, nnodes=nnodes, node_rank=node_rank, master_addr=host, master_port=ours)


class Vllm(Server):
    aliases = {  # noqa: RUF012
        "tp": "tensor_parallel_size",
        "pp": "pipeline_parallel_size",
        "pcp": "prefill_context_parallel_size",
        "dp": "data_parallel_size",
        "dpl": "data_parallel_size_local",
        "dpn": "data_parallel_rank",
        "dpb": "data_parallel_backend",
        "n": "nnodes",
        "r": "node_rank",
    }

    def _shape(self, spec: JobSpec) -> JobSpec:
        given, number = self._given, self._number
        nnodes = max(number("nnodes"), 1)
        # With a rank, each replica has a command of its own.
        replicas = 1 if "data_parallel_rank" in given else number("data_parallel_size")
        if nnodes > 1:
            spec = self._on_nodes(spec, given.get("master_addr", "127.0.0.1"), number("master_port", 29501))
        else:
            replicas = number("data_parallel_size_local", replicas)
        sizes = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
        count = replicas * number(sizes[0]) * number(sizes[1]) * number(sizes[2]) // nnodes
        if "ray" in (given.get("distributed_executor_backend"), given.get("data_parallel_backend")):
            # Ray picks the GPUs, on any of its nodes.
            return replace(spec, nproc=max(min(count, gpus.visible_count()), 1))
        chosen = given.get("device_ids", "").split(",")
        if all(each.startswith("GPU-") for each in chosen):
            self.gpus = ",".join(chosen[:count])
            return replace(spec, nproc=max(count, 1))
        return self._use(
            spec, list(map(int, chosen))[:count] if all(map(str.isdecimal, chosen)) else range(count)
        )


class Sglang(Server):
    aliases = {  # noqa: RUF012
        **dict.fromkeys(("tp", "tensor_parallel_size"), "tp_size"),
        **dict.fromkeys(("pp", "pipeline_parallel_size"), "pp_size"),
        **dict.fromkeys(("dp", "data_parallel_size"), "dp_size"),
        "nccl_init_addr": "dist_init_addr",
    }

    def _shape(self, spec: JobSpec) -> JobSpec:
        given, number = self._given, self._number
        nnodes, tp, pp = (max(number(name), 1) for name in ("nnodes", "tp_size", "pp_size"))
        base, step = number("base_gpu_id", 0), number("gpu_id_step")
        if nnodes > 1 and "dist_init_addr" in given:
            spec = self._on_nodes(spec, *split_address(given["dist_init_addr"], 0))
        # With DP attention, the replicas are parts of the tensor-parallel group.
        replicas = 1 if "enable_dp_attention" in given else number("dp_size")
        stages, shards = max(pp // nnodes, 1), tp // max(nnodes // pp, 1)
        places = [
            base + replica * tp * pp * step + stage * shards + shard * step
            for replica in range(replicas)
            for stage in range(stages)
            for shard in range(shards)
        ]
        return self._use(spec, places)


def named(program: str, arguments: Sequence[str]) -> type[Server] | None:
    serves = list(arguments[:1]) == ["serve"]
    if (program in ("vllm", "vllm.entrypoints.cli.main") and serves) or re.fullmatch(
        r"vllm\..*api_server", program
    ):
        return Vllm
    return Sglang if (program == "sglang" and serves) or program == "sglang.launch_server" else None


def _from_file(path: str) -> list[str]:
    """The flags that a YAML file stands for."""
    if not path:
        return []
    import yaml

    try:
        config = yaml.safe_load(Path(path).read_bytes()) or {}
    except OSError as error:
        raise UsageError(f"cannot read the server's --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"the server's --config {path} is no YAML: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"the server's --config {path} must map flags to values")
    values = {
        name: ",".join(map(str, each)) if isinstance(each, list) else each for name, each in config.items()
    }
    return [f"--{name}={value}" for name, value in values.items() if value not in (None, False)]
