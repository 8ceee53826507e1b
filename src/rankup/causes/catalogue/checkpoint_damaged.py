from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "no-whole-checkpoint",
        "No checkpoint of the job is whole, and can be read by every rank.",
        phrases=("no whole checkpoint to resume from",),
    ),
    Rule(
        "torn-archive",
        "torch.load cannot open a file, which was cut short or never finished.",
        phrases=("PytorchStreamReader failed reading zip archive",),
    ),
    Rule(
        "torn-safetensors",
        "A file of weights is cut short, is still being written, or is only a pointer of Git LFS.",
        phrases=("Error while deserializing header",),
        pattern="Error: ",
        confidence="possible",
        variant="weights",
    ),
    Rule(
        "short-archive",
        "torch.load cannot open a file, which is empty or was cut short.",
        phrases=("OSError: [Errno 22] Invalid argument", "EOFError"),
        during=r"PyTorchFileReader|in _legacy_load",
        confidence="likely",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if "cannot see" in facts.said:
        yield fix("Keep the checkpoints on a file system that every node mounts at the same path.")
    if facts.variant == "weights":
        yield fix("If the weights were downloaded, fetch them again. A clone of them needs git lfs pull.")
    yield workaround(
        "Move the damaged checkpoint away, and start the job again from an earlier one if there is any.",
        cost="the work since that one",
    )
    if facts.at_start and facts.says("PytorchStreamReader"):
        yield fix("If it was downloaded or copied, fetch it again, and compare its size with the original's.")
    yield fix(
        "Keep two checkpoints or more. In a save of your own, write to another name and then call os.replace."
    )
    yield confirm("See whether the disk was full.", command=f"df -h {facts.word('path', 'directory')}")


CAUSE = Cause(
    id=CauseId.CHECKPOINT_DAMAGED,
    title="No whole checkpoint is left to resume from",
    about="A save was cut short, and there is no earlier checkpoint, or a node cannot see it. A restart "
    "would fail in the same way, or train on from a part of the state.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory",
    ),
    blames_reporter=False,
    in_script=True,
)
