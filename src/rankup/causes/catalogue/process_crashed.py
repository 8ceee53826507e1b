from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes import exceptions
from rankup.causes.advice import Facts, confirm, fix, without_cumem, workaround
from rankup.causes.engines import without_custom_kernels
from rankup.causes.libraries import another_stack, without_the_part
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.releases import another_release
from rankup.causes.shell import ended_by
from rankup.report import Remedy

_RULES = (
    Rule(
        "segfault",
        "A process died of a segmentation fault.",
        phrases=(
            "Segmentation fault",
            "SIGSEGV",
            "return code = -11",
            "exit code -11",
            "exit code 139",
            "terminated with code -11",
            "signal 11",
            "segfault at",
            "Segfault encountered",
            "fatal exception: access violation",
            "3221225477",
            "exitcode: -11",
            "exitcode  : -11",
        ),
        unless="handlers? for|potential root|unexpectedly due to SIGSEGV",
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "illegal-instruction",
        "A process ran an illegal instruction.",
        phrases=(
            "Illegal instruction",
            "SIGILL",
            "exitcode: -4",
            "return code = -4",
            "exit code 132",
        ),
        unless="was encountered|handlers? for|Xid|Warp",
        weight=Weight.SYMPTOM,
        variant="illegal-instruction",
    ),
    Rule(
        "arithmetic-fault",
        "Native code made an arithmetic fault, such as a division by zero.",
        phrases=("Floating point exception", "SIGFPE", "exitcode: -8", "return code = -8"),
        unless="handlers? for",
        weight=Weight.SYMPTOM,
        variant="arithmetic",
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
    ),
    Rule(
        "abort",
        "A process aborted, and the log does not say why.",
        phrases=(
            "SIGABRT",
            "Fatal Python error",
            "exitcode: -6",
            "return code = -6",
            "exit code 134",
            "signal 6",
            ": Aborted",
            "terminate called",
            "core dumped",
        ),
        # ABORTED is a status of gRPC, and "aborted" is said of a request.
        unless="handlers? for|Segmentation|Bus error|Illegal|Floating|(?-i:: (?:ABORTED:|aborted))",
        weight=Weight.ABORT,
        confidence="likely",
        variant="abort",
    ),
    Rule(
        "failed-check",
        "Native code aborted at a check of its own.",
        phrases=(
            "Check failed: ",
            "Check failure stack trace",
            ": Assertion `",
            "GGML_ASSERT(",
            ": fatal error",
            "LLVM ERROR: ",
            "pure virtual method called",
        ),
        # At the fatal level of glog and of Ray, or with no level. An exception may have the same words.
        pattern=r"^(?-i:\[?F\d* |C \d+ \d+\]).*Check failed|^\*+ Check failure|: Assertion `.*' failed\.$"
        r"|\.\w{1,3}:\d+: (?:GGML_ASSERT|fatal error$)|^LLVM ERROR|^pure virtual",
        weight=Weight.ABORT,
        confidence="likely",
        variant="check",
        survived_by=Milestone.PROGRESS,  # as when it was a worker that compiles or tunes kernels
    ),
    Rule(
        "own-backtrace",
        "A process printed its native stack, as programs do when they abort.",
        phrases=("(__libc_start_main+",),
        pattern=r"^/\S+\(",
        weight=Weight.AFTERMATH,
        confidence="possible",
        variant="abort",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "abort-by-shell",
        "A process aborted, and the log does not say why.",
        phrases=("Aborted", "Trace/breakpoint trap", "Bad system call"),
        pattern=ended_by("Aborted|Trace/breakpoint trap|Bad system call"),
        unless=r"core dumped|: Aborted",
        weight=Weight.ABORT,
        confidence="likely",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    is_illegal = facts.variant == "illegal-instruction"
    in_nccl = facts.library in ("libnccl", "librccl")
    if facts.variant in ("check", "abort"):
        yield from exceptions.cures(facts)
    if facts.variant == "arithmetic" and not facts.library:
        blas = "rocBLAS, with ROCm" if facts.on_amd else "cuBLAS (nvidia-cublas), or PyTorch with it"
        yield fix(
            f"A library most often divides by zero on a GPU that it does not know, or on an empty tensor. "
            f"Update {blas}, and look for a batch with nothing in it."
        )
    # With no backtrace, what the process did last is the best lead.
    after_nccl = facts.at_start and not (is_illegal or facts.library) and facts.shows("nccl")
    if in_nccl and facts.shows("cuMem"):
        yield from without_cumem(facts)
    if after_nccl and facts.shows("NET.plugin|NET/OFI|libfabric"):
        yield workaround("Try without NCCL's network plugin.", NCCL_NET_PLUGIN="none", cost="its network")
    if in_nccl or after_nccl:
        yield another_release(facts)
        yield workaround(
            "If it crashes inside NCCL, try without its plugin, RDMA and P2P, and then turn each back on.",
            NCCL_NET_PLUGIN="none",
            NCCL_IB_DISABLE="1",
            NCCL_P2P_DISABLE="1",
            cost="slower transports",
        )
    if not in_nccl:
        yield from without_the_part(facts)
        yield from _for_other_code(facts, is_illegal)
    yield from without_custom_kernels(facts)
    if not facts.shows("Fatal Python error"):
        yield confirm("Have Python print each thread's stack when it crashes.", PYTHONFAULTHANDLER="1")
    if not (facts.library or facts.serves):
        yield workaround("Turn compiled extensions and DataLoader workers off, one by one.", cost="speed")


def _for_other_code(facts: Facts, is_illegal: bool) -> Iterator[Remedy]:
    if facts.library:
        trap = " A library also ends itself so, by a trap, where it meets what it does not support."
        yield fix(
            f"Update {facts.library}, or build it again for this PyTorch and this machine."
            + (trap if is_illegal else "")
        )
        yield workaround(f"Turn off what uses {facts.library}.", cost="what it provides")
    elif is_illegal:
        yield fix(
            "Install builds that suit this CPU: one library uses instructions, such as AVX, that it lacks."
        )
    else:
        yield fix("Rebuild compiled extensions for this PyTorch, and update the library that crashes.")
        yield another_stack(facts)


CAUSE = Cause(
    id=CauseId.PROCESS_CRASHED,
    title="A process crashed",
    about="A rank died of a segmentation fault, an abort or an illegal instruction, and the log has nothing "
    "more specific. The fault is in native code, often a library built for another version.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "E0301 10:00:02.000000 77 api.py:869] failed (exitcode: -11) local_rank: 1 (pid: 81) of binary: "
        "python",
        "Fatal Python error: Illegal instruction",
        "free(): invalid pointer",
    ),
    ends_one_process=True,
)
