"""What the report shows about each host, so that nobody has to ask for it."""

from __future__ import annotations

from collections import Counter

from rankup.host.limits import UNLIMITED
from rankup.phrases import byte_size
from rankup.preflight.inventory import SurveyedNode
from rankup.report import Host

_MOST_INTERFACES = 16


def describe(member: SurveyedNode) -> Host:
    survey, runtime = member.survey, member.runtime
    models = Counter(gpu.name or "unknown" for gpu in survey.devices)
    addresses = [each for each in survey.addresses if not (each.ip.is_loopback or each.ip.is_link_local)]
    facts = {
        "Python": runtime.python,
        "torch": runtime.torch,
        "CUDA": runtime.cuda or (runtime.nccl.cuda if runtime.nccl else ""),
        "NCCL": runtime.nccl.version if runtime.nccl else "",
        "libnccl": runtime.nccl.path if runtime.nccl else "",
        "rankup backend": member.backend_path,
        "driver": survey.nvml.driver or survey.nvml.error if survey.nvml else "",
        "CPU": f"{survey.models.cpus} x {survey.models.cpu}" if survey.models.cpu else "",
        "GPUs": ", ".join(f"{count} x {model}" for model, count in models.items()),
        "topology": _topology(member),
        "interfaces": ", ".join(
            f"{each.name} {each.address}/{each.prefix} mtu {each.mtu}"
            for each in addresses[:_MOST_INTERFACES]
        ),
        "RDMA": ", ".join(
            f"{port} {port.link}{'' if port.active else ' down'}" for port in survey.rdma_ports
        ),
        "/dev/shm": byte_size(survey.shm.size) if survey.shm and survey.shm.size != UNLIMITED else "",
        "platform": survey.platform,
        "SLURMD_NODENAME": survey.slurm_name if survey.slurm_name != survey.hostname else "",
        **member.settings,
    }
    return Host(member.name, {name: value for name, value in facts.items() if value})


def _topology(member: SurveyedNode) -> str:
    devices = member.survey.devices
    if len(devices) < 2:
        return ""
    rows = [["", *(f"GPU{index}" for index in range(len(devices)))]]
    rows += [[f"GPU{index}", *(far or "-" for far in gpu.distances)] for index, gpu in enumerate(devices)]
    return "\n".join("".join(f"{cell:<6}" for cell in row).rstrip() for row in rows)
