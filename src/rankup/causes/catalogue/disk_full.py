from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "no-space",
        "A write failed because the disk is full, or the quota used up.",
        phrases=(
            "No space left on device",
            "Disk quota exceeded",
            "PytorchStreamWriter failed writing",
            "Not enough disk space",
            "Local disk is full",
        ),
        unless="/dev/shm|shared memory|/torch_|NCCL|inotify|fallocate|NET/OFI",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "short-write",
        "torch.save could not write all of its file. A full disk or quota is the usual reason.",
        phrases=("unexpected pos",),
        pattern=r"inline_container.{0,40}unexpected pos \d+ vs \d",
        confidence="likely",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.says("OutOfDisk|Local disk is full"):
        yield fix("Give Ray a larger disk to spill objects to.", RAY_TMPDIR="<directory>")
    yield fix("Free space or raise the quota" + ("." if facts.serves else ", and keep fewer checkpoints."))
    yield workaround(
        "Send output, caches and temporary files to a larger disk.", TMPDIR="<directory>", cost="none"
    )
    path = f" {facts.word('path', '')}" if facts.path else ""
    yield confirm("Look at both space and inodes.", command=f"df -h{path}; df -i{path}")


CAUSE = Cause(
    id=CauseId.DISK_FULL,
    title="A disk is full",
    about="A write failed for lack of space or quota, most often while saving a checkpoint.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "OSError: [Errno 28] No space left on device: '/data/run/step-300.pt'",
        "RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 8192 vs 8080",
    ),
)
