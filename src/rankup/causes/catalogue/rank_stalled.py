from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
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
        example="rankup.backend.errors.PeerTimeoutError: rankup: timed out after 30 s in barrier(), "
        "collective 7 of group 0: rank 1 did not call it",
        near_miss="rankup.backend.errors.PeerTimeoutError: rankup: timed out after 30 s in barrier(), "
        "collective 7 of group 0: rank 1 did not answer",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield fix(
        "Mend what holds the rank up: a blocked data loader, a lock, a slow file system, or long work that "
        "only this rank does."
    )
    yield workaround(
        "If it is only slow, raise init_process_group's timeout.", cost="a real hang is noticed later"
    )
    yield confirm("See where it stands.", command="py-spy dump --nonblocking --pid <pid>")


CAUSE = Cause(
    id="rank-stalled",
    title="A rank never reached the collective that the others wait in",
    about="The rank is alive, but busy, blocked or stopped outside communication. The ranks that time out "
    "are the innocent ones.",
    advise=_advise,
    rules=_RULES,
    explains=("collective-timeout",),
)
