"""The `deepspeed` launcher, on one host or, with `--no_ssh`, on each of several."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from rankup.host import gpus
from rankup.job.spec import JobSpec
from rankup.launchers import words
from rankup.launchers.flags import STATIC_PORT, whole_number
from rankup.launchers.launcher import Command, Launcher, Placement

_SWITCHES = (
    "bind_cores_to_rank elastic_training force_multi module no_local_rank no_python no_ssh no_ssh_check "
    "q quiet save_pid"
)
_SHORT = {"H": "hostfile", "i": "include", "e": "exclude", "num_accelerators": "num_gpus"}
_DEFAULT_HOSTFILE = "/job/hostfile"


class DeepSpeed(Launcher):
    is_agent = True

    def __init__(self, argv: list[str], options_at: int, spec: JobSpec) -> None:
        given, script_at = words.leading_options(argv[options_at:], _SWITCHES.split())
        given = {_SHORT.get(name, name): value for name, value in given.items()}
        self._script_at = options_at + script_at
        self.python = words.interpreter(argv[0])

        def number(name: str, default: int) -> int:
            return whole_number(f"deepspeed's --{name}", given.get(name, str(default)))

        hosts = _hosts(given)
        if number("num_nodes", 0) > 0:
            hosts = hosts[: number("num_nodes", 0)]
        node_rank = max(number("node_rank", 0), 0)
        devices = hosts[node_rank][1] if node_rank < len(hosts) else []
        self.gpus = ",".join(devices) if ":" in given.get("include", "") else ""
        nproc = max(number("num_gpus", 0), 0) or len(devices) or gpus.visible_count() or 1
        port = number("master_port", STATIC_PORT)
        spec = replace(spec, nproc=nproc, master_port=port if len(hosts) <= 1 else 0)
        if len(hosts) > 1 and "no_ssh" in given:
            host = given.get("master_addr") or hosts[0][0]
            spec = replace(spec, nnodes=len(hosts), node_rank=node_rank, master_addr=host, master_port=port)
        super().__init__(argv, spec)

    def command(self, placement: Placement) -> Command:
        moved = []
        if placement.store_port != self.spec.master_port:
            moved.append(f"--master_port={placement.store_port}")
        return Command([*self.argv[: self._script_at], *moved, *self.argv[self._script_at :]])


def _hosts(given: dict[str, str]) -> list[tuple[str, list[str]]]:
    """Each host with its devices, from the hostfile (`a slots=8`) and the filters (`a:0,1@b`)."""
    try:
        rows = [
            row.split() for row in Path(given.get("hostfile", _DEFAULT_HOSTFILE)).read_text().splitlines()
        ]
    except (OSError, UnicodeError):
        rows = []
    slots = {row[0]: row[1].removeprefix("slots=") for row in rows if len(row) > 1 and row[0][0] != "#"}
    hosts = {name: [str(i) for i in range(int(count))] for name, count in slots.items() if count.isdecimal()}
    if included := _filter(given.get("include", "")):
        hosts = {name: devices or hosts.get(name, []) for name, devices in included.items()}
    for name, devices in _filter(given.get("exclude", "")).items():
        kept = [device for device in hosts.get(name, []) if devices and device not in devices]
        hosts = {**hosts, name: kept} if kept else {each: hosts[each] for each in hosts if each != name}
    return list(hosts.items())


def _filter(text: str) -> dict[str, list[str]]:
    parts = (part.partition(":") for part in text.split("@") if part)
    return {name: devices.split(",") if devices else [] for name, _, devices in parts}
