from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield workaround(
        "If other nodes get an answer, run without this one. Else keep the job's files somewhere else.",
        cost="another node, or a copy of the data",
    )
    yield fix("Have the file system's server checked, and the file system mounted again on this host.")
    yield confirm(
        "On that host, ask it yourself, and see what else waits for it.",
        command=f"timeout 10 stat -f {facts.word('path', 'directory')}; ps -eo stat,pid,cmd | grep ^D",
    )


CAUSE = Cause(
    id=CauseId.STORAGE_STALLED,
    title="A file system does not answer",
    about="A mount gives no answer on this host, or says that its server has gone. A rank that reads data "
    "or writes a checkpoint there would hang or fail, and hold up the others. This is a warning, not "
    "a failure: the job may never touch it.",
    advise=_advise,
    cure=Cure.NODE,
)
