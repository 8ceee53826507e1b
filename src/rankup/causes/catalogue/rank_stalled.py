from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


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
)
