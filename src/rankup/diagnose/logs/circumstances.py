"""What the whole log adds to a conclusion: the facts that its advice is fitted to, and known faults."""

from __future__ import annotations

import dataclasses
import re

from rankup.cause_id import CauseId
from rankup.causes import Facts
from rankup.causes.releases import known_faults
from rankup.diagnose.logs.conclusions import Conclusion
from rankup.ingest.log import JobLog

_MOST_GPUS_ON_A_HOST = 16
_LATE_COLLECTIVE = re.compile(r"SeqNum=\d{3}")


def facts_for(conclusion: Conclusion, log: JobLog) -> Facts:
    """The conclusion's own facts, and the job's."""
    known, quotes = conclusion.facts, conclusion.quotes
    said = "\n".join(
        [
            *(text for each in quotes for text in (each.line.text, *each.before, *each.after)),
            conclusion.traceback,
        ]
    )
    settings = log.launch.settings_at(quotes[0]) if quotes else {}
    for of_host in log.host_facts.values():
        settings |= {name: value for name, value in of_host.items() if name[1:5] == "CCL_"}
    if log.nccl.has_info:
        settings["NCCL_DEBUG"] = "INFO"
    return dataclasses.replace(
        known,
        platform=log.launch.platform,
        launcher=log.launch.launcher,
        nccl_version=log.nccl.version,
        backend=known.backend or ("nccl" if log.nccl.processes or log.nccl.version or "NCCL" in said else ""),
        world_size=known.world_size or log.nccl.size or None,
        interface=known.interface or settings.get("NCCL_SOCKET_IFNAME", ""),
        said=said,
        hosts=_hosts(log),
        progressed=any(each.trained for each in log.endings.values()) or bool(_LATE_COLLECTIVE.search(said)),
        network=next((name for name, _ in log.nccl.networks.values()), settings.get("NCCL_NET", "")),
        frameworks=log.launch.frameworks,
        settings=settings,
        ports_tried=known.ports_tried | log.launch.ports,
    )


def _hosts(log: JobLog) -> int | None:
    named = {each.host for each in log.nccl.processes.values()} | set(log.rank_hosts.values())
    named = {log.aliases.get(host, host) for host in named} - {""}
    highest = max(log.nccl.size - 1, max(log.rank_hosts, default=0))
    over_network = any(transport.startswith("NET") for transport in log.nccl.links.values())
    if (
        len(named) > 1
        or log.nccl.nodes > 1
        or highest >= _MOST_GPUS_ON_A_HOST
        or (over_network and not log.nccl.nodes)
    ):
        return max(len(named), log.nccl.nodes, 2)
    all_here = len(named) == 1 and 0 < log.nccl.size <= len(log.nccl.processes)
    return 1 if log.nccl.nodes == 1 or log.launch.one_node or all_here else None


def reconsider(root: Conclusion, log: JobLog) -> Conclusion:
    """`root`, unless the platform or NCCL's release gives its lines another meaning."""
    if root.cause == CauseId.GPU_OOM and root.facts.variant == "nccl" and log.launch.platform == "wsl":
        if not log.progressed:
            summary = (
                "CUDA refused NCCL's shareable memory at the start. Under WSL it says 'out of memory' for "
                "that, however much is free."
            )
            facts = dataclasses.replace(root.facts, variant="cumem")
            return Conclusion(CauseId.P2P_UNSUPPORTED, "possible", summary, root.quotes, facts=facts)
    elif root.cause == CauseId.CUDA_ERROR and not log.progressed:
        facts = facts_for(root, log)
        if facts.shows("Test (?:CUDA|HIP|NCCL) failure") and (log.nccl.first_p2p or not log.nccl.links):
            summary = (
                "nccl-tests, which have no kernels of the job's own, failed in their first collective. A GPU "
                "that cannot reach its peer's memory as the driver promised does that."
            )
            quotes = [*root.quotes[:1], *filter(None, [log.nccl.first_p2p])]
            return Conclusion(
                CauseId.P2P_UNSUPPORTED, "likely" if log.nccl.first_p2p else "possible", summary, quotes
            )
    elif root.cause == CauseId.INSUFFICIENT_EVIDENCE and log.nccl.version:
        for fault in known_faults(root.cause, facts_for(root, log)):
            if fault.telling:
                summary = f"This is the mark of a fault in NCCL {log.nccl.version}: {fault.what}."
                return Conclusion(CauseId.NCCL_BUG, "likely", summary, root.quotes)
    return root
