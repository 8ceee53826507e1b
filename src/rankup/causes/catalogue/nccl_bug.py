from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.releases import another_release
from rankup.report import Remedy

_RULES = (
    Rule(
        "stray-connection",
        "Something connected to one of NCCL's ports and hung up, as a port scan or a health check does. "
        "Before 2.27.3 that ends NCCL's set-up.",
        phrases=("INFO bootstrap.cc",),
        # Accepting a connection passes through four functions of socket.cc, and receiving through two.
        during=r"\A(?=.*closed by remote peer).*(?:\n(?=.*socket\.cc:).*){4}\n.*$",
        weight=Weight.SYMPTOM,
        confidence="likely",
        variant="stray-connection",
        survived_by=Milestone.PROGRESS,
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "stray-connection":
        yield workaround(
            "Until NCCL is 2.27.3 or later, keep port scanners and health checks away from the nodes.",
            cost="none",
        )
    yield another_release(facts)
    if not facts.variant:
        yield workaround("Go back to the last release that worked for this job.", cost="its older features")
    yield confirm(
        "See which library loads.", command="LD_DEBUG=libs python -c 'import torch' 2>&1 | grep 'init.*nccl'"
    )


CAUSE = Cause(
    id=CauseId.NCCL_BUG,
    title="A known fault of this NCCL release",
    about="The log shows a fault that a later release of NCCL fixes. The known ones are listed at the end of "
    "the reference; one that is only a suspect appears in another cause's advice.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] misc/socket.cc:100 NCCL WARN socketProgress: Connection closed by remote peer",
        "gpu1:20:44 [0] NCCL INFO bootstrap.cc:701 -> 6",
    ),
    blames_reporter=False,
)
