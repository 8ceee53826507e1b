from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.libraries import another_stack, without_the_part
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "scale-exhausted",
        "The gradients overflow at every loss scale, down to the smallest.",
        phrases=("loss scale already at minimum", "Minimum loss scale reached", "grad_scale is too small"),
        variant="fp16",
    ),
    Rule(
        "overflow-at-minimum",
        "The gradients overflow even at the smallest loss scale, so every step is skipped.",
        phrases=("OVERFLOW!",),
        pattern=r"loss scale: 1(?:\.0)?, reducing to 1\b",
        weight=Weight.SYMPTOM,
        confidence="likely",
        variant="fp16",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "check-failed",
        "The job stopped because its loss or gradients were NaN or infinite.",
        phrases=(
            "found NaN in local",
            "found Inf in local",
            "Unexpected result nan",
            "Unexpected result inf",
            "is non-finite, so it cannot be clipped",
            "returned nan values in its",
            "NaN found in input tensor",
            "inf/nan detected",
            "Loss became infinite or NaN",
            "gradients are Nan/Inf",
            "Loss is nan",
            "Loss is inf",
            "NaN loss",
        ),
        pattern=r"(?:Error|Exception): |stopping|aborting",
        unless=r"skipping|^(?:raise|assert)\s",
    ),
    Rule(
        "own-check",
        "The job stopped because its loss or gradients were NaN or infinite.",
        phrases=(
            "NaN or Inf",
            "Inf or NaN",
            "NaN/Inf",
            "Inf/NaN",
            "infinite or NaN",
            "non-finite",
            "had NaN",
            "is NaN",
            "NaN grad",
            "NaN in",
            "NaN values",
        ),
        # Scripts word it in any way. Data and metrics can be NaN too, so it must be about the training.
        pattern=r"^(?=.{0,300}(?:loss|grad|diverged))[\w.]{0,80}(?:Error|Exception): ",
        unless="skipping",
        confidence="likely",
    ),
    Rule(
        "collective-input",
        "A rank passed NaN to a collective, and PyTorch's check for that ended it.",
        phrases=("isnan(",),
        pattern=r"(?:checkForNaN|checkChunk|CheckBytePack|NanCheck).{0,300}Assertion",
        explains=(CauseId.CUDA_ERROR,),
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if (facts.serves or facts.says("during sampling")) and not facts.says("loss|grad|backward"):
        yield from without_the_part(facts)
        yield fix("Serve the model in bf16, not fp16, and with a KV cache of that type.")
        yield workaround(
            "A kernel may give NaN on this GPU. Leave out speculative decoding, or choose another backend "
            "for attention, the experts or quantised weights.",
            cost="speed",
        )
        yield another_stack(facts)
        yield confirm(
            "See whether it happens on one GPU too. If not, rankup check tests the copies between them."
        )
        return
    if facts.variant == "fp16" or not facts.shows("bf16|bfloat16"):
        yield fix("If the job uses fp16, train in bf16 (bfloat16), or in fp32 on GPUs that lack it.")
    yield fix(
        "Lower the learning rate or lengthen its warm-up, and clip the gradients. If it is NaN from the "
        "first step, look at the initial weights, and for batches in which every label is masked."
    )
    yield workaround(
        "Resume from the last checkpoint with finite weights, and skip the batches where it began.",
        cost="the work since that checkpoint",
    )
    yield confirm(
        "Find the first operation that gives NaN. If it is always on one GPU, test that GPU.",
        command="torch.autograd.set_detect_anomaly(True)",
    )


CAUSE = Cause(
    id=CauseId.NON_FINITE,
    title="The loss or the gradients stay NaN or infinite",
    about="The job stopped for it, or runs on and learns nothing. One rank's NaN reaches all the others "
    "through the all-reduce. A few overflows that a loss scaler skips are normal, and are not reported.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.",
        "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 1, reducing to 1",
        "RuntimeError: Rank 3, node gpu1, device 3, iteration 812: Unexpected result nan (message='found NaN"
        " in local forward loss calculation')",
    ),
    blames_reporter=False,
    in_script=True,
)
