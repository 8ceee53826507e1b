"""What the whole log adds to a conclusion: the facts that its advice is fitted to, and known faults."""

from __future__ import annotations

import dataclasses
import itertools
import os
import re

from rankup.cause_id import CauseId
from rankup.causes import Facts
from rankup.causes.catalogue.insufficient_evidence import UNKNOWN_WARNINGS
from rankup.causes.releases import collective_library, known_faults
from rankup.diagnose.logs.conclusions import Conclusion
from rankup.diagnose.logs.root_cause import is_echo
from rankup.ingest.lines import without_prefixes
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.backtraces import Backtrace
from rankup.ingest.parsers.rules import Observation
from rankup.ingest.quotes import Quote

_MOST_GPUS_ON_A_HOST = 16
_SOURCE_FILE = re.compile(r"((?:\w+/)?\w+\.(?:cc|cpp|cu|c|h):\d+)")
_LATE_COLLECTIVE = re.compile(r"SeqNum=\d{3}")
_CARRIES_ON = re.compile(
    r"(?!Traceback|During handling|The above exc|File |[A-Z]{4}|[WEI]\d{4})[A-Za-z`'][^:]{11}"
)
_PACKAGE = re.compile(r"(?:site|dist)-packages/(\w+)/")
_BYSTANDERS = re.compile(
    r"-packages/(?:torch|numpy|ray|jax|urllib3|requests)/|/python[\d.]+/(?!\w+-packages/)|^<"
)


def facts_for(conclusion: Conclusion, log: JobLog) -> Facts:
    """The conclusion's own facts, and the job's."""
    known, quotes = conclusion.facts, conclusion.quotes
    crash, traceback = _backtrace(conclusion, log), conclusion.traceback or known.said
    said = "\n".join(
        [
            *(text for each in quotes for text in (each.line.text, *each.before, *each.after)),
            traceback,
            *(crash.frames if crash else ()),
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
        vendor="amd" if log.nccl.build.startswith("hip") else log.launch.vendor,
        gpu=log.launch.gpu,
        nccl_version=log.nccl.version,
        cuda=log.nccl.build.partition("cuda")[2],
        ofi_version=log.nccl.ofi_version,
        library=crash.library if crash else _raised_in(traceback),
        place=_own_frame(conclusion.traceback),
        backend=known.backend or ("nccl" if log.nccl.processes or log.nccl.version or "NCCL" in said else ""),
        world_size=known.world_size or log.nccl.size or None,
        interface=known.interface or settings.get("NCCL_SOCKET_IFNAME", ""),
        said=said,
        message="\n".join(map(_message, quotes)),
        trace=tuple(quotes[0].trace) if quotes else (),
        hosts=_hosts(log),
        progressed=any(each.trained for each in log.endings.values()) or bool(_LATE_COLLECTIVE.search(said)),
        network=next((name for name, _ in log.nccl.networks.values()), settings.get("NCCL_NET", "")),
        frameworks=log.launch.frameworks,
        settings=settings,
        options=log.engine_options.at(quotes[0]) if quotes else {},
        ports_tried=known.ports_tried | log.launch.ports,
    )


def _message(quote: Quote) -> str:
    """The line, and those that carry it on. An assertion with no message has only its own code."""
    code = (without_prefixes(text).strip() for text in quote.before)
    if quote.line.body == "AssertionError" and (asserted := [it for it in code if it.startswith("assert ")]):
        return f"AssertionError: {asserted[-1]}"
    following = [without_prefixes(text).strip() for text in quote.after]
    announces = quote.line.body.endswith(":") or "terminate called after throwing" in quote.line.body
    announced = following[:1] if announces else []
    rest = itertools.takewhile(_CARRIES_ON.match, following[len(announced) :])
    return " ".join([quote.line.body, *announced, *rest])


def _raised_in(traceback: str) -> str:
    """The installed package of the innermost frame, leaving out those that raise for their callers."""
    paths = [path for path in re.findall(r'File "([^"]+)"', traceback) if not _BYSTANDERS.search(path)]
    package = _PACKAGE.search(paths[-1]) if paths else None
    return package[1] if package else ""


def _own_frame(traceback: str) -> str:
    frames = re.findall(r'File "([^"]+\.py)", line (\d+)', traceback)
    path, line = frames[-1] if frames else ("", "")
    is_own = path and not (_PACKAGE.search(path) or _BYSTANDERS.search(path))
    return f"{os.path.basename(path)}:{line}" if is_own else ""


def _backtrace(conclusion: Conclusion, log: JobLog) -> Backtrace | None:
    crashed = conclusion.cause == CauseId.PROCESS_CRASHED
    return (
        log.backtraces.first.get(conclusion.quotes[0].line.source) if crashed and conclusion.quotes else None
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
    elif root.facts.variant == "interrupted" and any(each.trained for each in log.endings.values()):
        summary = "The job had made steps, and was interrupted by hand. The log does not show why."
        return Conclusion(CauseId.JOB_KILLED, "possible", summary, root.quotes, facts=root.facts)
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
    elif root.cause == CauseId.INSUFFICIENT_EVIDENCE and log.nccl.version and not root.facts.variant:
        facts = facts_for(root, log)
        for fault in known_faults(root.cause, facts):
            if fault.telling:
                summary = f"This fits a fault in {fault.library} {fault.version(facts)}: {fault.what}."
                return Conclusion(CauseId.NCCL_BUG, "likely", summary, root.quotes)
    elif (crash := _backtrace(root, log)) and crash.quote:
        summary = f"{root.summary} It was inside {crash.library}."
        return dataclasses.replace(root, summary=summary, quotes=[*root.quotes, crash.quote])
    return root


def with_lead(root: Conclusion, failed: list[Observation], log: JobLog) -> Conclusion:
    """Where nothing gives the reason, the first warning that its process did not outlive is the best lead."""
    says_little = root.cause in (CauseId.INSUFFICIENT_EVIDENCE, CauseId.PROCESS_CRASHED)
    warning = next((each for each in failed if each.rule in UNKNOWN_WARNINGS), None)
    if not (warning and says_little) or any(each.first is warning.first for each in failed if is_echo(each)):
        return root
    library = "NVSHMEM"
    if "NCCL WARN" in warning.first.line.body:
        library = f"{collective_library(facts_for(root, log))} {log.nccl.version}".strip()
    place = _SOURCE_FILE.search(warning.first.line.body)
    # PyTorch repeats the last one without its prefix.
    which = "last" if library != "NVSHMEM" and "NCCL WARN" not in warning.first.line.text else "first"
    lead = f"The {which} warning of {library}{f', from {place[1]},' if place else ''} is new to rankup."
    others = [each for each in root.quotes if each is not warning.first]
    if root.cause == CauseId.PROCESS_CRASHED:
        return dataclasses.replace(root, summary=f"{root.summary} {lead}", quotes=[*others, warning.first])
    facts = dataclasses.replace(root.facts, variant=warning.rule.variant)
    return dataclasses.replace(
        root, summary=f"The job failed. {lead}", quotes=[warning.first, *others], facts=facts
    )
