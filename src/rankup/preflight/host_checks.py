"""The checks of one host. Each gives a result, or None where it does not apply."""

from __future__ import annotations

from dataclasses import replace

from rankup.cause_id import CauseId
from rankup.causes import Facts
from rankup.causes.releases import unsupported_gpu
from rankup.host.choice import nccl_list_admits
from rankup.host.limits import UNLIMITED, Limit
from rankup.host.rdma import Port
from rankup.phrases import byte_size, count, listing
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.static_checks import CheckResult, HostCheck, hint, not_checked, ok, warning
from rankup.report import Remedy

# Less than this cannot hold the batches that DataLoader workers have in flight.
_LOADER_SHM = 32 << 20
# A ring on two channels: each rank has one incoming and one outgoing connection on each.
_NCCL_SHM_PER_RANK = 2 * (9_637_888 + 4096)
# The size of ncclProxyOpsPool from each release on. Every rank that uses the network keeps one.
_NCCL_PROXY_POOL = {
    (2, 26): 33_030_528,
    (2, 25): 31_850_880,
    (2, 24): 14_156_128,
    (2, 23): 10_486_112,
    (2, 21): 7_340_384,
    (2, 12): 4_194_656,
}
_RDMA_MEMLOCK = 1 << 30
_MOST_PEERS = 8


def descriptors_needed(inventory: Inventory) -> int:
    """The store holds one for each rank, and Gloo one for each peer in each group. The rest is for files."""
    return 256 + 3 * inventory.world_size


def short_of_descriptors(member: SurveyedNode, inventory: Inventory) -> bool:
    return member.survey.nofile.soft < descriptors_needed(inventory)


def short_of_memlock(member: SurveyedNode, inventory: Inventory) -> bool:
    return inventory.spans_hosts and bool(rdma_in_use(member)) and member.survey.memlock.soft < _RDMA_MEMLOCK


def rdma_in_use(member: SurveyedNode) -> list[Port]:
    return [port for port in rdma_admitted(member) if port.active]


def rdma_admitted(member: SurveyedNode) -> list[Port]:
    """The ports that the job's settings leave to NCCL."""
    if member.settings.get("NCCL_IB_DISABLE", "0") != "0":
        return []
    wanted = member.settings.get("NCCL_IB_HCA", "")
    ports = member.survey.rdma_ports
    return [port for port in ports if nccl_list_admits(wanted, port.device, port.number)]


def _descriptors(member: SurveyedNode, inventory: Inventory) -> CheckResult:
    limit = member.survey.nofile
    if not short_of_descriptors(member, inventory):
        return ok(f"{limit.soft} open files")
    detail = (
        f"a process may open only {limit.soft} files, and this job may need {descriptors_needed(inventory)}"
    )
    return _low_limit(CauseId.FD_LIMIT, detail, limit)


def _low_limit(cause: str, detail: str, limit: Limit) -> CheckResult:
    stuck = limit.soft == limit.hard
    if stuck:
        detail += "; that is the hard limit"
    return CheckResult("warning", detail, cause, no_workaround=stuck)


def _shared_memory(member: SurveyedNode, inventory: Inventory) -> CheckResult:
    shm = member.survey.shm
    if shm is None:
        return not_checked(member.survey.unread.get("shm", ""))
    if shm.free < _LOADER_SHM:
        return warning(
            CauseId.SHM_EXHAUSTED,
            f"/dev/shm has only {byte_size(shm.free)} free of {byte_size(shm.size)}: DataLoader workers, "
            "which pass every batch through it, would die of a bus error",
            variant="loader",
        )
    return ok("no limit" if shm.size == UNLIMITED else byte_size(shm.size))


def _settings(member: SurveyedNode, inventory: Inventory) -> CheckResult:
    config = member.survey.config
    if "config" in member.survey.unread:
        return not_checked(member.survey.unread["config"])
    mistakes = list(config.mistakes)
    if member.settings.get("TORCH_DIST_USE_NCCL2") == "0" and member.torch_release >= (2, 16):
        mistakes.append("TORCH_DIST_USE_NCCL2=0 has no effect: from 2.16 torch ships only nccl2")
    if mistakes:
        remedy = Remedy("Correct or remove the setting: the library does not complain about it.", kind="fix")
        return CheckResult("warning", "; ".join(mistakes), CauseId.SETTINGS_MISMATCH, remedy=remedy)
    return ok(f"{len(config.known)} set" if config.known else "none set")


def _driver(member: SurveyedNode, inventory: Inventory) -> CheckResult:
    nvml = member.survey.nvml
    if "nvml" in member.survey.unread:
        return not_checked(member.survey.unread["nvml"])
    if nvml is None and member.survey.visible_gpus and not member.runtime.cuda:
        return not_checked("the GPUs are not NVIDIA's")
    if nvml is None:
        return warning(CauseId.INVALID_DEVICE, "there is no NVIDIA driver")
    if "mismatch" in nvml.error.lower():
        return warning(CauseId.DRIVER_MISMATCH, f"NVML fails: {nvml.error}", variant="reload")
    if nvml.error:
        return warning(CauseId.GPU_VISIBILITY, f"NVML fails: {nvml.error}", variant="nvml")
    if lost := [f"GPU {index}: {gpu.fault}" for index, gpu in enumerate(nvml.devices) if gpu.fault]:
        return warning(CauseId.GPU_FAULT, f"NVML cannot open {listing(lost)}")
    return ok(f"{nvml.driver}, for CUDA up to {_cuda_text(nvml.cuda)}")


def _gpu_count(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    survey = member.survey
    if not survey.visible_gpus and (survey.nvml is None or survey.nvml.error):
        return None
    ranks, gpus = member.first_gpu + len(member.ranks), len(survey.visible_gpus)
    if not member.has_enough_gpus:
        return warning(CauseId.INVALID_DEVICE, f"{ranks} ranks need a GPU each, and the job can see {gpus}")
    return ok(f"{len(member.ranks)} of {gpus} visible")


def _mig(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    split = [
        f"GPU {index} into {count(len(gpu.instances), 'instance')}"
        for index, gpu in inventory.gpus_in_use(member).items()
        if gpu.mig
    ]
    if not split:
        return None
    detail = f"MIG splits {listing(split)}"
    if inventory.world_size == 1:
        return ok(detail)
    remedy = Remedy("Use whole GPUs, or have MIG turned off.", kind="fix", command="nvidia-smi -mig 0")
    detail += ", and NVIDIA does not support NCCL on those"
    return CheckResult("warning", detail, CauseId.INVALID_DEVICE, remedy=remedy, disproved_by="nccl")


def _libraries(member: SurveyedNode, inventory: Inventory) -> CheckResult:
    runtime, nvml = member.runtime, member.survey.nvml
    if runtime.nccl is None:
        return not_checked("no libnccl was loaded")
    nccl = runtime.nccl
    loaded = f"NCCL {nccl.version} {f'from {nccl.path}' if nccl.path else 'inside torch'}"
    if not (nvml and nvml.cuda):
        return not_checked(f"{loaded}; the driver's version is unknown")
    # Within one major release, CUDA runs on older drivers.
    for what, cuda in ((loaded, nccl.cuda), (f"torch {runtime.torch}", runtime.cuda)):
        if cuda and int(cuda.partition(".")[0]) > nvml.cuda // 1000:
            return warning(
                CauseId.DRIVER_MISMATCH,
                f"{what} needs CUDA {cuda}, and driver {nvml.driver} goes up to {_cuda_text(nvml.cuda)}",
            )
    for gpu in nvml.devices:
        if fault := unsupported_gpu(Facts(nccl_version=nccl.version, gpu=gpu.name)):
            detail = f"{loaded} is older than the {gpu.name}, which needs {fault.cured}"
            return hint(CauseId.NCCL_BUG, detail, gpu=gpu.name, cuda=nccl.cuda, said=loaded)
    if runtime.built_for_nccl not in ("", nccl.version):
        return hint(
            CauseId.LIBRARY_MISMATCH, f"{loaded} loads, but torch was built with {runtime.built_for_nccl}"
        )
    return ok(loaded)


def _sysfs(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    if not member.survey.devices:
        return None
    if "bus" in member.survey.unread:
        return not_checked(member.survey.unread["bus"])
    if missing := member.survey.bus.missing:
        return hint(
            CauseId.GPU_VISIBILITY, f"/sys does not show the GPU at {listing(missing)}", variant="sysfs"
        )
    return ok("shows every GPU")


def _acs_and_iommu(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    if inventory.gpu_distances(member) <= {"NVL"}:
        return None
    bus = member.survey.bus
    problems = []
    if bus.acs_bridges:
        problems.append(f"PCIe ACS redirects peer-to-peer traffic at {listing(bus.acs_bridges)}")
    if bus.translated:
        problems.append("the IOMMU translates the GPUs' addresses")
    if problems:
        return hint(CauseId.P2P_HANG, ", and ".join(problems))
    if bus.missing or "bus" in member.survey.unread:
        return not_checked("/sys does not show the GPUs")
    return ok("both are off") if bus.acs_readable else not_checked("the IOMMU is off; only root can read ACS")


def _peer_limit(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    gpus = inventory.gpus_in_use(member)
    if len(gpus) < 2:
        return None
    if len(gpus) <= _MOST_PEERS or inventory.gpu_distances(member) == {"NVL"}:
        return ok(f"{len(gpus)} GPUs")
    detail = f"the job takes {len(gpus)} GPUs, and CUDA allows each {_MOST_PEERS} peers over PCIe"
    if any(gpu.display_processes for gpu in member.survey.devices):
        detail += ", of which a display server may hold some"
    return hint(CauseId.P2P_LIMIT, detail)


def _fabric_manager(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    states = {gpu.fabric_ready for gpu in inventory.gpus_in_use(member).values()}
    if False in states:
        return warning(
            CauseId.FABRIC_MANAGER, "the fabric manager has not registered the GPUs", variant="not-running"
        )
    if True in states:
        return ok("the GPUs are registered")
    return not_checked("NVML does not report its state") if member.survey.bus.nvswitches else None


def _nccl_shared_memory(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    shm, need = member.survey.shm, _nccl_shm_needed(member, inventory)
    if shm is None or not need:
        return None
    if shm.free >= need:
        return ok(f"{byte_size(need)} or more needed")
    detail = f"/dev/shm has {byte_size(shm.free)} free, and NCCL needs {byte_size(need)} by estimate"
    return replace(warning(CauseId.SHM_EXHAUSTED, detail, size=need, backend="nccl"), disproved_by="nccl")


def _nccl_shm_needed(member: SurveyedNode, inventory: Inventory) -> int:
    ranks, settings = sum(len(each.ranks) for each in inventory.beside(member)), member.settings
    on_nvlink = inventory.gpu_distances(member) == {"NVL"} and settings.get("NCCL_P2P_DISABLE", "0") == "0"
    each = 0
    if ranks > 1 and not on_nvlink and settings.get("NCCL_SHM_DISABLE", "0") == "0":
        each += _NCCL_SHM_PER_RANK
    if ranks < inventory.world_size:
        each += next((size for since, size in _NCCL_PROXY_POOL.items() if member.nccl_release >= since), 0)
    return ranks * each


def _locked_memory(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    if not (inventory.spans_hosts and rdma_in_use(member)):
        return None
    soft = member.survey.memlock.soft
    if short_of_memlock(member, inventory):
        detail = f"a process may lock only {byte_size(soft)}, and RDMA pins its buffers"
        return replace(_low_limit(CauseId.MEMLOCK_LIMIT, detail, member.survey.memlock), disproved_by="rdma")
    return ok("unlimited" if soft == UNLIMITED else byte_size(soft))


def _rdma(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    if "rdma_ports" in member.survey.unread:
        return not_checked(member.survey.unread["rdma_ports"])
    every, ports, settings = member.survey.rdma_ports, rdma_in_use(member), member.settings
    if not (every and inventory.spans_hosts) or settings.get("NCCL_IB_DISABLE", "0") != "0":
        return None
    if not any(port.active for port in every):
        return warning(CauseId.SLOW_TRANSPORT, f"no RDMA port is active ({listing(map(str, every))})")
    if not ports:
        return warning(CauseId.IB_CONFIG, f"NCCL_IB_HCA={settings['NCCL_IB_HCA']} matches no active port")
    if len({port.link for port in ports}) > 1:
        return hint(
            CauseId.IB_CONFIG, f"NCCL would mix InfiniBand and RoCE ports ({listing(map(str, ports))})"
        )
    # Before 2.21.5 NCCL takes entry 0, which is RoCE v1 and cannot be routed.
    default = "0" if () < member.nccl_release < (2, 21, 5) else "-1"
    index = settings.get("NCCL_IB_GID_INDEX", default).strip()
    for port in ports if index.isdecimal() else ():
        gid = next((gid for gid in port.gids if gid.index == int(index)), None)
        if port.link == "Ethernet" and gid is None:
            return warning(CauseId.IB_CONFIG, f"GID {index} of {port} is empty", device=port.device)
        if gid and port.routable_gids and gid.index not in port.routable_gids:
            detail = f"GID {index} of {port} is not RoCE v2 and routable, as GID {port.routable_gids[0]} is"
            return hint(CauseId.IB_CONFIG, detail, device=port.device)
    return ok(f"{listing(map(str, ports))} ({ports[0].link})")


def _cuda_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


EVERY_JOB: dict[str, HostCheck] = {
    "ulimit -n": _descriptors,
    "/dev/shm": _shared_memory,
    "settings": _settings,
}
NCCL_JOB: dict[str, HostCheck] = {
    "GPU driver": _driver,
    "GPUs for the ranks": _gpu_count,
    "MIG": _mig,
    "libnccl": _libraries,
    "/sys": _sysfs,
    "ACS and IOMMU": _acs_and_iommu,
    "P2P peer limit": _peer_limit,
    "fabric manager": _fabric_manager,
    "/dev/shm for NCCL": _nccl_shared_memory,
    "memlock limit": _locked_memory,
    "RDMA ports": _rdma,
}
