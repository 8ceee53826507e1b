from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield fix("Mend the exception. The connection errors and timeouts on other ranks follow from it.")
    yield confirm("See whether it fails in one process too.", command="torchrun --nproc-per-node 1 <script>")
    yield workaround(
        "If it is a passing fault, such as a failed download, restart on failure.",
        command="torchrun --max-restarts 3 ...",
        cost="the work since the last checkpoint",
    )


CAUSE = Cause(
    id="user-exception",
    title="The job's own code raised an exception",
    about="An ordinary exception ended one rank, and the launcher then ended the rest. Communication is not "
    "at fault.",
    advise=_advise,
)
