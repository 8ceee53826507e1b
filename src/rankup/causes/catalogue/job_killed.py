from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.shell import ended_by
from rankup.report import Remedy

_RULES = (
    Rule(
        "scheduler",
        "The scheduler ended the job.",
        phrases=(
            "DUE TO TIME LIMIT",
            "DUE TO PREEMPTION",
            "DUE TO NODE FAILURE",
            "error: Node failure on",
            "DUE TO JOB REQUEUE",
            "job killed: walltime",
            "TERM_RUNLIMIT",
            "TERM_OWNER",
            "Job not requeued because: timed-out",
            "this job is timed-out",
            "this job is preempted",
            "resource allocation expired",
            "The node was low on resource",
            "Job was active longer than specified deadline",
        ),
        weight=Weight.SYMPTOM,
        variant="scheduler",
    ),
    Rule(
        "hangup",
        "The job got SIGHUP: its terminal or SSH session closed.",
        phrases=("SIGHUP", "got signal: 1", "Received 1 death signal", "Hangup", "exitcode: -1)"),
        pattern=r"(?:signal|Received|by) (?:Signals\.)?SIGHUP|\(SIGHUP\)|SIGHUP death|signal: 1\b|"
        r"Received 1 death|\(Hangup\)|exitcode: -1\)|" + ended_by("Hangup"),
        unless="handlers? for",
        weight=Weight.SYMPTOM,
        variant="hangup",
    ),
    Rule(
        "terminated",
        "The job was told to stop from outside, before anything in it had failed.",
        phrases=(
            "death signal",
            "got signal:",
            "CANCELLED AT",
            "Received SIGTERM",
            "SIGTERMException",
            "KeyboardInterrupt: terminated",
        ),
        unless=r"SIGINT|SIGHUP|signal: [12]\b|^raise SignalException|"
        r"Received [12] death|DUE TO (?:TIME|PREE|NODE|JOB)",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "worker-terminated",
        "A process was told to stop from outside, before anything in the job had failed.",
        phrases=("SIGTERM received",),
        unless="Draining requests|please ignore",
        weight=Weight.ECHO,  # Ray also ends the actors that a job no longer needs in this way
        confidence="likely",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "rank-terminated",
        "A rank was ended by SIGTERM, and nothing in this log sent it.",
        phrases=("exitcode: -15", "return code = -15", "exit code 143", "Terminated"),
        pattern="-15|SIGTERM|143|signal 15|^Terminated$",
        unless="VllmWorkerProcess",  # the engine ends its own workers so
        weight=Weight.ABORT,
        confidence="possible",
    ),
    Rule(
        "command-terminated",
        "A command of the job's script was ended by SIGTERM.",
        phrases=("Terminated",),
        pattern=ended_by("Terminated"),
        unless="^Terminated$|serve|^srun",  # a script ends its own servers, and srun the tasks that are left
        weight=Weight.ABORT,
        confidence="possible",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "user-signal",
        "A process died of SIGUSR1 or SIGUSR2, which a scheduler sends as a warning before it ends a job.",
        phrases=("User defined signal", "exitcode: -10)", "exitcode: -12)"),
        pattern=r"exitcode: -1[02]\)|\(User defined|" + ended_by("User defined signal [12]"),
        weight=Weight.SYMPTOM,
        confidence="likely",
        variant="user-signal",
    ),
    Rule(
        "ulimit",
        "A process went past its limit on processor time or on the size of a file.",
        phrases=("CPU time limit exceeded", "File size limit exceeded", "exitcode: -24)", "exitcode: -25)"),
        pattern=r"exitcode: -2[45]\)|" + ended_by("(?:CPU time|File size) limit exceeded"),
        weight=Weight.SYMPTOM,
        variant="ulimit",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "hangup":
        why = " nohup is not enough: torchrun handles SIGHUP itself." if facts.takes_torchruns_flags else ""
        yield fix(f"Start the job in tmux or screen.{why}")
        yield workaround(
            "Detach it from the terminal.", command="setsid <the job's command> >job.log 2>&1", cost="none"
        )
    elif facts.variant == "interrupted":
        yield fix("Start it again." if facts.serves else "Resume it from its last checkpoint.")
        yield confirm("If it had hung, see where each rank waits before you end it.", command="rankup attach")
        return
    elif facts.variant == "ulimit":
        yield fix("Run the job on a compute node: login nodes have such limits. Or raise ulimit -t and -f.")
    else:
        if facts.serves and facts.at_start and facts.variant != "scheduler":
            yield fix(
                "The server was still starting. Give it longer in what waits for it, such as Kubernetes' "
                "startupProbe (failureThreshold)."
            )
        if node_failed := facts.says("node.fail"):
            yield fix("A node has failed. Submit the job again without it (sbatch --exclude).")
        if facts.variant == "user-signal":
            yield fix("Handle the signal in every process that gets it, or drop #SBATCH --signal.")
        if facts.variant != "scheduler" and facts.says(r"JOB \S+ ON \S+ CANCELLED AT \S+ \*"):  # no reason
            yield fix("Most likely a person or a script ran scancel, and sacct says who. Submit it again.")
        elif not node_failed:
            limit = " (#SBATCH --time)" if facts.platform == "slurm" else ""
            yield fix(
                f"Ask for more time{limit} or for machines that are not preempted, or find who sent the "
                "signal."
            )
    if facts.variant != "hangup" and not facts.serves:
        yield workaround("Save checkpoints often, and resume.", cost="the work since the last checkpoint")
    commands = {
        "kubernetes": "kubectl get events",
        "slurm": "sacct -j <job> -o JobID,State%20,Elapsed,Timelimit",
    }
    yield confirm(
        "See who ended it.",
        command=commands.get(facts.platform, "journalctl --since '1 hour ago' -p warning"),
    )


CAUSE = Cause(
    id=CauseId.JOB_KILLED,
    title="The job was ended from outside",
    about="The scheduler's time limit, preemption, a closed terminal or a person stopped the job. Errors "
    "after that moment are only its ranks going down.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "slurmstepd: error: *** JOB 8812 ON gpu1 CANCELLED AT 2025-03-01T10:00:00 DUE TO TIME LIMIT ***",
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 77 got signal: 1",
        "W0301 10:00:00.000000 77 api.py:704] Received Signals.SIGTERM death signal, shutting down workers",
    ),
    blames_reporter=False,
    ends_one_process=True,
)
