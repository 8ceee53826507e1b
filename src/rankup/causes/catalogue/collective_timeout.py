from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield confirm(
        "The ranks that report a timeout are the ones that waited. Rerun under rankup to see who did not come.",
        command="rankup run -- <the job's command>",
    )
    if facts.backend in ("", "nccl"):
        yield confirm(
            "Or have PyTorch dump its Flight Recorder, and give the dumps to 'rankup explain'.",
            TORCH_NCCL_TRACE_BUFFER_SIZE="2000",
            TORCH_NCCL_DUMP_ON_TIMEOUT="1",
        )
    now = f" (now {facts.timeout_s} s)" if facts.timeout_s else ""
    yield workaround(
        f"If one rank is only slow, as when it saves or preprocesses, raise init_process_group's timeout{now}.",
        cost="a real hang is noticed later",
    )
    yield fix("Move long work on one rank out from between collectives, and keep all ranks' calls in step.")


CAUSE = Cause(
    id="collective-timeout",
    title="A collective timed out",
    about="Some ranks waited in a collective until the timeout, and the log does not say why. A rank was "
    "slow, stuck or dead, took another path through the code, or the network dropped the traffic.",
    advise=_advise,
)
