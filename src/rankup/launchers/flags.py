"""torchrun's flags and `PET_*` variables, read without importing torch."""

from __future__ import annotations

import argparse
import math
import os
from typing import Any

from rankup.errors import UsageError
from rankup.host import gpus
from rankup.job.spec import JobSpec, split_address

STATIC_PORT, C10D_PORT = 29500, 29400
_STATIC_TIMEOUT, _C10D_TIMEOUT = 900.0, 600.0

_SPEC_FLAGS = {
    "nnodes": ("N", "the number of nodes, or MIN:MAX"),
    "nproc-per-node": ("N", "ranks on this node: a number, gpu, cpu or auto"),
    "node-rank": ("N", "this node's place, from 0"),
    "master-addr": ("HOST", "the address of node 0"),
    "master-port": ("PORT", f"the port on node 0 ({STATIC_PORT})"),
    "rdzv-backend": ("NAME", "static or c10d"),
    "rdzv-endpoint": ("HOST:PORT", "where the nodes meet"),
    "rdzv-id": ("ID", "the job's name"),
    "rdzv-conf": ("KEY=VALUE,...", "settings of the rendezvous"),
}
# These only pass through. They are listed so that their values are not taken for the script.
_VALUE_FLAGS = (
    "max-restarts monitor-interval start-method event-log-handler role log-dir redirects tee "
    "local-ranks-filter duplicate-stdout-filters duplicate-stderr-filters local-addr logs-specs "
    "numa-binding signals-to-handle shutdown-timeout exit-barrier-timeout log-line-prefix-template"
)
_SWITCHES = "module no-python run-path virtual-local-rank"
_SHORT = {"module": "-m", "redirects": "-r", "tee": "-t"}


def add_spec_options(parser: argparse.ArgumentParser) -> None:
    """The flags that say how many nodes and ranks there are, and where they meet."""
    group = parser.add_argument_group("torchrun's flags (each also read from PET_<NAME>)")
    for name, (metavar, text) in _SPEC_FLAGS.items():
        _add_flag(group, name, metavar=metavar, help=text)
    _add_flag(group, "standalone", action="store_true", help="one node, on any free port")
    parser.add_argument(
        "--join-timeout", type=seconds, metavar="S", help="give up on missing nodes (default: as torchrun)"
    )


def add_passing_options(parser: argparse.ArgumentParser) -> None:
    """The rest of torchrun's flags, so that its command lines are accepted as they are."""
    for name in _VALUE_FLAGS.split():
        _add_flag(parser, name, help=argparse.SUPPRESS)
    for name in _SWITCHES.split():
        _add_flag(parser, name, action="store_true", help=argparse.SUPPRESS)


def torchrun_arguments(args: argparse.Namespace, **changes: object) -> list[str]:
    """The flags that were given, as torchrun takes them. `changes` replace some."""
    given = {**vars(args), **changes}
    words = []
    for name in (*_SPEC_FLAGS, "standalone", *_VALUE_FLAGS.split(), *_SWITCHES.split()):
        value = given.get(name.replace("-", "_"))
        if value is True:
            words.append(f"--{name}")
        elif value is not None and value is not False:
            words.append(f"--{name}={value}")
    return words


def setting(args: argparse.Namespace, name: str, default: str = "") -> str:
    """A flag's value, else its `PET_` variable's. A switch that is on reads "1"."""
    value = getattr(args, name, None)
    if value is None or value is False:
        return os.environ.get(f"PET_{name.upper()}", default)
    return "1" if value is True else str(value)


def is_on(args: argparse.Namespace, switch: str) -> bool:
    return setting(args, switch, "0") != "0"


def places_nodes(args: argparse.Namespace) -> bool:
    """Whether the user placed the nodes by hand, so that a scheduler's variables do not count."""
    return any(setting(args, name) for name in ("nnodes", "rdzv_endpoint")) or is_on(args, "standalone")


def recovers(args: argparse.Namespace) -> bool:
    return getattr(args, "recover", False)


def max_restarts(args: argparse.Namespace) -> int:
    if (most := whole_number("--max-restarts", setting(args, "max_restarts", "0"))) < 0:
        raise UsageError(f"--max-restarts must be 0 or more, not {most}")
    return most


def meets_elsewhere(args: argparse.Namespace) -> bool:
    """Nodes that meet through etcd or a file have no master port, so each is watched on its own."""
    known = setting(args, "rdzv_backend", "static") in ("static", "c10d")
    return not is_on(args, "standalone") and (
        not known or _rendezvous_settings(args).get("store_type") == "file"
    )


def _rendezvous_settings(args: argparse.Namespace) -> dict[str, str]:
    return dict(item.strip().partition("=")[::2] for item in setting(args, "rdzv_conf").split(","))


def read_spec(args: argparse.Namespace, script: str = "") -> JobSpec:
    """The spec as torchrun would understand `args`."""
    least, _, most = setting(args, "nnodes", "1").partition(":")
    nnodes = whole_number("--nnodes", least)
    extra_nodes = whole_number("--nnodes", most or least) - nnodes
    backend, endpoint = setting(args, "rdzv_backend", "static"), setting(args, "rdzv_endpoint")
    conf = _rendezvous_settings(args)
    job_id = setting(args, "rdzv_id", "none")
    common: dict[str, Any] = {
        "nproc": count_ranks(setting(args, "nproc_per_node", "1")),
        "job_id": "" if job_id == "none" else job_id[:200],
        "script": os.path.basename(script)[:200],
    }
    if is_on(args, "standalone") or meets_elsewhere(args):
        return JobSpec(**common)
    if backend == "c10d":
        host, port = split_address(endpoint, C10D_PORT)
        is_host = conf["is_host"].lower() in ("1", "true", "t", "yes", "y") if "is_host" in conf else None
        common.update(node_rank=None, is_host=is_host)
        timeout = (
            whole_number("join_timeout", conf["join_timeout"]) if "join_timeout" in conf else _C10D_TIMEOUT
        )
    else:
        # torchrun's static rendezvous waits for the maximum. Only --recover goes on with fewer.
        common.update(shrinks_to=nnodes if recovers(args) else 0)
        nnodes, extra_nodes = nnodes + max(extra_nodes, 0), min(extra_nodes, 0)
        any_port = "0" if nnodes == 1 else str(STATIC_PORT)
        host = setting(args, "master_addr", "127.0.0.1").strip("[]")
        port = whole_number("--master-port", setting(args, "master_port", any_port))
        if endpoint:
            host, port = split_address(endpoint, STATIC_PORT)
        node_rank = whole_number("--node-rank", setting(args, "node_rank", "0"))
        # Slurm and an Indexed Job give one command to all, and number them.
        is_numbered = "SLURM_STEP_ID" in os.environ or "JOB_COMPLETION_INDEX" in os.environ
        surplus = node_rank >= nnodes and recovers(args) and is_numbered
        common.update(node_rank=None if surplus else node_rank, spare=surplus)
        timeout = whole_number("timeout", conf["timeout"]) if "timeout" in conf else _STATIC_TIMEOUT
    timeout = getattr(args, "join_timeout", None) or timeout
    return JobSpec(
        nnodes, extra_nodes, master_addr=host, master_port=port, join_timeout=float(timeout), **common
    )


def count_ranks(nproc_per_node: str) -> int:
    if not nproc_per_node.isalpha():
        return whole_number("--nproc-per-node", nproc_per_node)
    cpus = os.cpu_count() or 1
    if nproc_per_node in ("gpu", "auto") and (visible := gpus.visible_count()):
        return visible
    from rankup.host import torch_devices

    # Only torch knows other makers' devices, and whether its release counts all CPUs or the job's.
    return torch_devices.local_world_size(nproc_per_node) or (
        cpus if nproc_per_node in ("cpu", "auto") else 1
    )


def whole_number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"{name} must be a whole number, not {text!r}") from None


def seconds(text: str) -> float:
    """An argparse type."""
    return _positive(text, "seconds")


def bandwidth(text: str) -> float:
    """An argparse type."""
    return _positive(text, "GB/s")


def _positive(text: str, unit: str) -> float:
    value = float(text)
    if not (value > 0 and math.isfinite(value)):
        raise argparse.ArgumentTypeError(f"must be a number of {unit} above 0, not {text}")
    return value


def _add_flag(parser: argparse._ActionsContainer, name: str, **options: Any) -> None:
    dest = name.replace("-", "_")
    parser.add_argument(*([_SHORT[name]] if name in _SHORT else []), f"--{name}", **options)
    if dest != name:
        parser.add_argument(f"--{dest}", **{**options, "help": argparse.SUPPRESS})
