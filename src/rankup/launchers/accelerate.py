"""`accelerate launch`, with its flags and its config file."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from rankup.errors import UsageError
from rankup.host import gpus
from rankup.job.spec import JobSpec
from rankup.launchers import words
from rankup.launchers.flags import STATIC_PORT, whole_number
from rankup.launchers.launcher import Command, Launcher, Placement

_SWITCHES = (
    "cpu debug downcast_bf16 dynamo_use_dynamic dynamo_use_fullgraph dynamo_use_regional_compilation "
    "enable_cpu_affinity fp8_use_autocast_during_eval ipex m module multi_gpu no_python q quiet same_network "
    "tpu tpu_cluster tpu_use_sudo no_tpu_cluster use_deepspeed use_fsdp use_megatron_lm "
    "use_parallelism_config use_xpu"
)


class Accelerate(Launcher):
    is_agent = True
    movable = True

    def __init__(self, argv: list[str], options_at: int, spec: JobSpec) -> None:
        given, script_at = words.leading_options(argv[options_at:], _SWITCHES.split())
        self._script_at = options_at + script_at
        settings = {**_read_config(given), **given}
        self.python = words.interpreter(argv[0])
        self.gpus = "" if settings.get("gpu_ids", "all") == "all" else settings["gpu_ids"]

        def number(name: str, default: int) -> int:
            return whole_number(f"accelerate's {name}", settings.get(name, str(default)))

        machines = max(number("num_machines", 1), 1)
        nproc = max(number("num_processes", gpus.visible_count() * machines) // machines, 1)
        port = number("main_process_port", STATIC_PORT if nproc * machines > 1 else 0)
        spec = replace(spec, nproc=nproc, master_port=port if machines == 1 else 0)
        if machines > 1 and not _reaches_other_machines_itself(settings):
            spec = replace(
                spec,
                nnodes=machines,
                node_rank=None if settings.get("rdzv_backend") == "c10d" else number("machine_rank", 0),
                master_addr=settings.get("main_process_ip", "127.0.0.1"),
                master_port=port,
            )
        super().__init__(argv, spec)

    def command(self, placement: Placement) -> Command:
        moved = []
        if placement.store_port != self.spec.master_port:
            moved.append(f"--main_process_port={placement.store_port}")
        if placement.restartable and self.spec.nnodes > 1:
            moved.append(f"--machine_rank={placement.node_rank}")
        return Command([*self.argv[: self._script_at], *moved, *self.argv[self._script_at :]])


def _reaches_other_machines_itself(settings: dict[str, str]) -> bool:
    deepspeed = "use_deepspeed" in settings or settings.get("distributed_type") == "DEEPSPEED"
    by_ssh = settings.get("deepspeed_multinode_launcher", "pdsh") not in ("standard", "nossh")
    return "mpirun_hostfile" in settings or (deepspeed and by_ssh)


def _read_config(given: dict[str, str]) -> dict[str, str]:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = Path(os.environ.get("HF_HOME", f"{cache}/huggingface")).expanduser()
    path = Path(given.get("config_file", home / "accelerate" / "default_config.yaml"))
    if "config_file" not in given and ("cpu" in given or not path.is_file()):
        return {}
    import yaml

    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read accelerate's config file {path}: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"accelerate's config file {path} holds no settings")
    sections = [*(value for value in config.values() if isinstance(value, dict)), config]
    return {name: str(value) for section in sections for name, value in section.items() if value is not None}
