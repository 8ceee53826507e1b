from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    limit = {
        "docker": "docker run --memory",
        "kubernetes": "the pod's resources.limits.memory",
        "slurm": "#SBATCH --mem; 0 asks for the whole node",
    }.get(facts.platform, "the container's or the scheduler's limit")
    yield fix(
        f"Give the job more RAM ({limit}), or stop every rank from holding its own copy of the model and "
        "the data."
    )
    yield workaround("Use fewer DataLoader workers, or fewer ranks on each node.", cost="slower training")
    commands = {
        "slurm": "sacct -j <job> -o JobID,State,MaxRSS,ReqMem",
        "kubernetes": "kubectl describe pod <pod> | grep -i oom",
    }
    command = commands.get(facts.platform, "sudo dmesg -T | grep -iE 'out of memory|oom-kill'")
    yield confirm("Look for the kill's record.", command=command)


CAUSE = Cause(
    id="host-oom",
    title="The host ran out of memory",
    about="The kernel or the scheduler killed a rank for using too much RAM. The rank cannot report it, so "
    "often the only trace is SIGKILL (exit code -9 or 137).",
    advise=_advise,
)
