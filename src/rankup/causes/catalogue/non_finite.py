from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "scale-exhausted",
        "The gradients overflow at every loss scale, down to the smallest.",
        phrases=("loss scale already at minimum", "Minimum loss scale reached", "grad_scale is too small"),
        variant="fp16",
        example="Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
        near_miss="[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to "
        "32768",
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
        example="[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 1, reducing to 1",
        near_miss="[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 2, reducing to 1",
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
            "gradient norm is not finite",
            "inf/nan detected",
            "Loss became infinite or NaN",
            "gradients are Nan/Inf",
            "diverged with loss = NaN",
            "Loss is nan",
            "Loss is inf",
            "loss is not finite",
            "NaN loss",
            "non-finite loss",
            "NaN detected in",
        ),
        pattern=r"(?:Error|Exception): |stopping|aborting",
        unless=r"skipping|^(?:raise|assert)\s",
        example="RuntimeError: Rank 3, node gpu1, device 3, iteration 812: Unexpected result nan (message="
        "'found NaN in local forward loss calculation')",
        near_miss="Loss or gradient norm is not finite; skipping step 812",
    ),
    Rule(
        "own-check",
        "The job stopped because its loss or gradients were NaN or infinite.",
        phrases=(
            *(
                "NaN or Inf",
                "Inf or NaN",
                "NaN/Inf",
                "Inf/NaN",
                "infinite or NaN",
                CauseId.NON_FINITE,
                "not finite",
            ),
            *(
                "had NaN",
                "has NaN",
                "contains NaN",
                "is NaN",
                "became NaN",
                "NaN grad",
                "NaN in",
                "NaN values",
            ),
        ),
        # Scripts word it in any way. Data and metrics can be NaN too, so it must be about the training.
        pattern=r"^(?=.{0,300}(?:loss|grad|diverged))[\w.]{0,80}(?:Error|Exception): ",
        unless="skipping",
        confidence="likely",
        example="FloatingPointError: Predicted boxes or scores contain Inf/NaN. Training has diverged.",
        near_miss="ValueError: Input y_true contains NaN.",
    ),
    Rule(
        "collective-input",
        "A rank passed NaN to a collective, and PyTorch's check for that ended it.",
        phrases=("isnan(",),
        pattern=r"(?:checkForNaN|checkChunk|CheckBytePack|NanCheck).{0,300}Assertion",
        explains=(CauseId.CUDA_ERROR,),
        example="NanCheck.cu:28: checkForNaN: block: [0,0,0], thread: [3,0,0] Assertion `!isnan(data[i])` "
        "failed.",
        near_miss="Checking isnan(loss) every 10 steps",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "fp16" or not facts.shows("bf16|bfloat16"):
        yield fix("If the job uses fp16, train in bf16 (bfloat16), or in fp32 on GPUs that lack it.")
    yield fix(
        "Lower the learning rate or lengthen its warm-up, and clip the gradients. If it is so from the first "
        "step, look at the initial weights, and for batches in which every label is masked."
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
    blames_reporter=False,
    in_script=True,
)
