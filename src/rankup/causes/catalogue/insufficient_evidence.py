from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "no-log":
        yield confirm(
            "Give rankup the job's own output, standard error included.",
            command="<the job's command> 2>&1 | tee job.log; rankup explain job.log",
        )
    elif facts.variant == "launcher":
        yield confirm(
            "The rank's own error is printed before the launcher's summary. Keep all output, and read that.",
            command="PYTHONFAULTHANDLER=1 <the job's command> 2>&1 | tee job.log; rankup explain job.log",
        )
    else:
        start = "mpirun -n 1 -x NCCL_DEBUG=INFO <program>" if facts.launcher == "mpirun" else ""
        yield confirm(
            "Rerun with NCCL's own log, first with one rank, which rules out the network and P2P. "
            "The first 'NCCL WARN' line names the cause.",
            NCCL_DEBUG="INFO",
            command=(start or "NCCL_DEBUG=INFO <the job's command>")
            + " 2>&1 | tee job.log; rankup explain job.log",
        )
        yield confirm(
            "If nccl-tests work on this machine, check that the job loads the same library as they do.",
            command="LD_DEBUG=libs <the job's command> 2>&1 | grep 'init.*nccl'",
        )
    yield workaround(
        "Run under rankup, which tests the machines first and collects the evidence itself.",
        command="rankup run -- <the job's command>",
        cost="a few seconds at the start",
    )


CAUSE = Cause(
    id="insufficient-evidence",
    title="The log does not show the cause",
    about="Something failed, but the line that says why is missing. NCCL's 'unhandled system error' and its "
    "kin are only error classes; the reason is printed when NCCL_DEBUG is set.",
    advise=_advise,
)
