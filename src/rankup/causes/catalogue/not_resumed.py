from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Rule
from rankup.report import Remedy

_RULES = (
    Rule(
        "fresh-start",
        "After a restart the script would have trained from nothing, so rankup stopped it.",
        phrases=("the script has not resumed from its checkpoint",),
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    path = repr(facts.path) if facts.path else "PATH"
    if facts.variant == "Trainer":
        yield fix(
            "Give Trainer the same output_dir on every start, and turn save_only_model off. To go on from "
            f"this checkpoint: trainer.train(resume_from_checkpoint={path})"
        )
    elif facts.variant == "Lightning":
        yield fix(
            "Give ModelCheckpoint the same local dirpath on every start, and turn save_weights_only off. To "
            f"go on from this checkpoint: trainer.fit(model, ckpt_path={path})"
        )
    else:
        yield fix(
            f"Load the checkpoint before the loop, if it is there: saved = torch.load({path}); "
            "model.load_state_dict(saved['model']); optimizer.load_state_dict(saved['optimizer']). "
            "Begin the loop at its step."
        )
    yield workaround(
        "If the job is meant to start over, use --max-restarts in place of --recover.",
        cost="each restart trains from the beginning, and overwrites the checkpoints",
    )
    yield confirm("Run the script again by hand, and see at which step it begins.")


CAUSE = Cause(
    id=CauseId.NOT_RESUMED,
    title="A restart would train from nothing",
    about="The job has saved a checkpoint, and after a restart the script did not load it. Its next "
    "saves would overwrite it or rotate it away, so --recover stops the job before its first step.",
    advise=_advise,
    rules=_RULES,
    examples=("rankup: Stopping: the script has not resumed from its checkpoint.",),
    cure=Cure.NONE,
    blames_reporter=False,
    in_script=True,
)
