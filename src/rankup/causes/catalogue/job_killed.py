from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "hangup":
        yield fix("Start the job in tmux or screen. nohup is not enough: torchrun handles SIGHUP itself.")
        yield workaround(
            "Detach it from the terminal.", command="setsid torchrun ... >job.log 2>&1", cost="none"
        )
    else:
        limit = " (#SBATCH --time)" if facts.platform == "slurm" else ""
        yield fix(
            f"Ask for more time{limit} or for machines that are not preempted, or find who sent the signal."
        )
        yield workaround("Save checkpoints often, and resume.", cost="the work since the last checkpoint")
    commands = {
        "kubernetes": "kubectl get events",
        "slurm": "sacct -j <job> -o JobID,State,Elapsed,Timelimit",
    }
    yield confirm(
        "See who ended it.",
        command=commands.get(facts.platform, "journalctl --since '1 hour ago' -p warning"),
    )


CAUSE = Cause(
    id="job-killed",
    title="The job was ended from outside",
    about="The scheduler's time limit, preemption, a closed terminal or a person stopped the job. Errors "
    "after that moment are only its ranks going down.",
    advise=_advise,
)
