from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, for_platform, workaround
from rankup.causes.model import Cause, Cure
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "processes":
        yield fix(
            "Raise the limit: docker run --pids-limit, the kubelet's podPidsLimit or systemd's TasksMax."
        )
    else:
        yield for_platform(
            facts,
            slurm=fix("Under Slurm, ask for a few CPUs for each rank with --cpus-per-task, also of srun."),
            kubernetes=fix("In Kubernetes, raise resources.limits.cpu, or remove it."),
            docker=fix("In Docker, raise --cpus, or widen --cpuset-cpus."),
        )
    yield workaround("Start fewer ranks or workers on each node.", cost="a slower job")
    yield confirm(
        "Inside the job, read its limits.", command="taskset -cp $$; grep . /sys/fs/cgroup/{cpu.max,pids.max}"
    )


CAUSE = Cause(
    id=CauseId.CPU_LIMITED,
    title="The job may use too few CPUs or processes",
    about="A CPU quota or an affinity leaves the job less than one CPU for each rank, or its cgroup lets it "
    "start too few processes and threads. Ranks then take turns, or fail to start their workers. This "
    "is a warning, not a failure.",
    advise=_advise,
    cure=Cure.NONE,
)
