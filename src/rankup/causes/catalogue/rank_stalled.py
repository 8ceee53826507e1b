from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, start_up_tests, workaround
from rankup.causes.engines import without_custom_kernels
from rankup.causes.model import Cause, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "backend-not-called",
        "A rank was alive, but never made the call that the others waited in.",
        phrases=("rankup: timed out after",),
        pattern="did not call",
        blames=r"ranks? ([\d,\s-]+) did not call",
        weight=Weight.SYMPTOM,
    ),
    Rule(
        "desync-report",
        "PyTorch's desync report names ranks that never joined the collective that timed out. They are "
        "numbered within its group.",
        phrases=("but didn't join collective", "They never joined any collectives"),
        blames=r"\[([\d,\s]+)\] (?:finished collective|are the lagging)",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "gpu":
        yield confirm("On that rank's host, look for an error of its GPU.", command="dmesg -T | grep -i xid")
        yield confirm("If there is none, find the kernel that never ends.", CUDA_LAUNCH_BLOCKING="1")
        yield workaround("Run the job without that GPU or host.", cost="fewer GPUs until it is reset")
        return
    if facts.variant == "debugger":
        yield fix(
            "Remove the breakpoint, or answer its prompt. torch.distributed.breakpoint(rank) stops one rank "
            "and holds the others."
        )
        return
    # The launcher may have ended that rank before it could report. If it finished one, the links work.
    if facts.in_first_collective and not facts.shows("finished collective #[1-9]"):
        yield from start_up_tests(facts)[:1]
    if facts.variant == "loader":
        yield fix("Fix what the DataLoader's worker waits for: often a file system, a lock or a download.")
        yield workaround(
            "Give the DataLoader a timeout, so that it raises.", cost="a slow read then fails the job"
        )
    elif facts.serves:
        yield fix(
            "Remove what holds that worker up: most often the compiling of a kernel, a lock that an earlier "
            "compile left in its cache, or a slow read of the weights."
        )
        yield from without_custom_kernels(facts)
    else:
        yield fix(
            "Remove what holds the rank up: a blocked data loader, a lock, a slow file system, or long work "
            "that only this rank does."
            + (
                " Saving and evaluating often hold collectives, which every rank must call."
                if facts.said
                else ""
            )
        )
    yield workaround(
        f"If it is only slow, raise {facts.timeout_setting}.", cost="a real hang is noticed later"
    )
    yield confirm("See where that rank is stuck.", command="rankup run -- <the job's command>")


CAUSE = Cause(
    id=CauseId.RANK_STALLED,
    title="A rank never reached the collective that the others wait in",
    about="The rank is alive, but busy, blocked or stopped outside communication, or its GPU has stopped. "
    "The ranks that time out only waited for it.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "rankup.backend.errors.PeerTimeoutError: rankup: timed out after 30 s in barrier(), collective 7 of "
        "group 0: rank 1 did not call it",
        "[1, 5] finished collective #2, but didn't join collective #3 (count from 1)",
    ),
    explains=(CauseId.COLLECTIVE_TIMEOUT,),
    blames_reporter=False,
)
