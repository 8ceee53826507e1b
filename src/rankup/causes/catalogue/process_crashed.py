from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Rule, Weight
from rankup.causes.shell import ended_by
from rankup.report import Remedy

_RULES = (
    Rule(
        "segfault",
        "A process died of a segmentation fault.",
        phrases=(
            "Segmentation fault",
            "SIGSEGV",
            "exitcode: -11",
            "exitcode : -11",
            "return code = -11",
            "exit code -11",
            "exit code 139",
            "signal 11",
            "segfault at",
            "Segfault encountered",
            "fatal exception: access violation",
            "3221225477",
        ),
        unless="handlers? for|potential root|unexpectedly due to SIGSEGV",
        weight=Weight.SYMPTOM,
        example="E0301 10:00:02.000000 77 api.py:869] failed (exitcode: -11) local_rank: 1 (pid: 80) of "
        "binary: python",
        near_miss="Installed a handler for SIGSEGV",
    ),
    Rule(
        "illegal-instruction",
        "A process ran an instruction that this CPU does not have, or made an arithmetic fault.",
        phrases=(
            "Illegal instruction",
            "SIGILL",
            "exitcode: -4",
            "return code = -4",
            "exit code 132",
            "Floating point exception",
            "SIGFPE",
            "exitcode: -8",
            "return code = -8",
        ),
        unless="was encountered|handlers? for|Xid|Warp",
        weight=Weight.SYMPTOM,
        variant="illegal-instruction",
        example="Fatal Python error: Illegal instruction",
        near_miss="RuntimeError: CUDA error: an illegal instruction was encountered",
    ),
    Rule(
        "heap-corrupt",
        "A process corrupted its own memory, and aborted.",
        phrases=(
            "double free or corruption",
            "free(): invalid",
            "free(): double free",
            "malloc():",
            "corrupted size vs",
            "corrupted double-linked list",
            "munmap_chunk():",
            "stack smashing detected",
            "malloc_consolidate():",
            "realloc(): invalid",
        ),
        weight=Weight.SYMPTOM,
        example="free(): invalid pointer",
        near_miss="Freed 3 invalid cache entries",
    ),
    Rule(
        "abort",
        "A process aborted, and the log does not say why.",
        phrases=(
            "SIGABRT",
            "Fatal Python error",
            "Aborted (core dumped)",
            "exitcode: -6",
            "return code = -6",
            "exit code 134",
            "signal 6",
            "signal: Aborted",
            ": Aborted",
            "terminate called",
            "core dumped",
        ),
        unless="handlers? for|Segmentation|Bus error|Illegal|Floating",
        weight=Weight.ABORT,
        confidence="likely",
        example="Fatal Python error: Aborted",
        near_miss="gpu1:20:20 [0] NCCL INFO comm 0x55d1 rank 0 nranks 2 cudaDev 0 busId 1000 - Abort "
        "COMPLETE",
    ),
    Rule(
        "abort-by-shell",
        "A process aborted, and the log does not say why.",
        phrases=("Aborted", "Trace/breakpoint trap", "Bad system call"),
        pattern=ended_by("Aborted|Trace/breakpoint trap|Bad system call"),
        unless=r"core dumped|: Aborted",
        weight=Weight.ABORT,
        confidence="likely",
        example="run.sh: line 9: 8112 Aborted                 python train.py",
        near_miss="12 aborted downloads were tried again",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield confirm("Have Python print where each thread stands when it crashes.", PYTHONFAULTHANDLER="1")
    if facts.variant == "illegal-instruction":
        yield fix(
            "Install builds that suit this CPU: one library uses instructions, such as AVX, that it lacks."
        )
    else:
        yield fix(
            "Rebuild compiled extensions for this PyTorch and CUDA, and update the library that crashes."
        )
    if facts.at_start and facts.variant != "illegal-instruction" and facts.shows("nccl"):
        yield workaround(
            "If it crashes inside NCCL, try without its plugin, RDMA and P2P, and then turn each back on.",
            NCCL_NET_PLUGIN="none",
            NCCL_IB_DISABLE="1",
            NCCL_P2P_DISABLE="1",
            cost="slower transports",
        )
    yield workaround("Turn compiled extensions and DataLoader workers off, one by one.", cost="speed")


CAUSE = Cause(
    id=CauseId.PROCESS_CRASHED,
    title="A process crashed",
    about="A rank died of a segmentation fault, an abort or an illegal instruction, and the log has nothing "
    "more specific. The fault is in native code, often a library built for another version.",
    advise=_advise,
    rules=_RULES,
    ends_one_process=True,
)
