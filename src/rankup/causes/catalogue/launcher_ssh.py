from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_NOT_A_NODE = r"git@|github|gitlab|hf\.co"

_RULES = (
    Rule(
        "login-refused",
        "The launcher cannot log in to a node over ssh without a password or a prompt.",
        phrases=(
            "Permission denied (publickey",
            "Permission denied (gssapi",
            "Permission denied (password",
            "Permission denied (keyboard",
            "Permission denied, please try again",
            "Host key verification failed",
            "Too many authentication failures",
            "Bad owner or permissions on",
            "UNPROTECTED PRIVATE KEY FILE",
        ),
        unless=_NOT_A_NODE,
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "no-server",
        "The launcher's ssh cannot connect to a node.",
        phrases=("ssh: connect to host", "_exchange_identification:"),
        unless=_NOT_A_NODE,
        variant="no-server",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "ssh-failed",
        "The launcher could not run a command on another node over ssh.",
        phrases=(
            "ssh exited with exit code 255",
            "non-zero exit status 255",
            "was not reachable via ssh",
            "could not connect to some hosts via ssh",
        ),
        pattern=r"\bssh\b",
        weight=Weight.SYMPTOM,
        confidence="likely",
    ),
    Rule(
        "no-client",
        "The launcher has no working program to log in to the other nodes with.",
        phrases=(
            "launcher 'pdsh' not installed",
            "rcmd: socket: Permission denied",
            "plm_rsh_agent",
            "No such rcmd module",
            "ssh: not found",
            "ssh: command not found",
        ),
        unless="-mca|OMPI_MCA",
        variant="no-client",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "daemon-not-started",
        "MPI could not start its daemon on another node: the login failed, or MPI is not on the path there.",
        phrases=(
            "unable to reliably start one or more daemons",
            "orted: command not found",
            "orted: not found",
        ),
        weight=Weight.SYMPTOM,
        confidence="possible",
        variant="daemon",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "no-client":
        yield fix(
            "Install the ssh client and pdsh on every node, and have pdsh use ssh.", PDSH_RCMD_TYPE="ssh"
        )
    elif facts.variant == "no-server":
        yield fix(
            "Run sshd on every node of the host file, this one too, and inside the container if there is "
            "one. For another port, use ~/.ssh/config, deepspeed --ssh_port or mpirun --mca plm_rsh_args '-p "
            "PORT'."
        )
    elif facts.variant == "daemon":
        yield fix("Install the same MPI at one path on every node, and give mpirun --prefix <that path>.")
    yield fix(
        "Set up ssh without a password from this node to every node of the host file, itself included, and "
        "accept each host key once.",
        command="ssh-copy-id <node>",
    )
    yield workaround(
        "Avoid ssh: start the job on each node yourself, with torchrun or deepspeed --no_ssh.",
        command="torchrun --nnodes <nodes> --node-rank <this one's> --master-addr <node 0> ...",
        cost="one command for each node",
    )
    yield confirm(
        "This must print the node's name and ask nothing.", command="ssh -o BatchMode=yes <node> hostname"
    )


CAUSE = Cause(
    id=CauseId.LAUNCHER_SSH,
    title="The launcher cannot log in to a node",
    about="deepspeed, mpirun and horovodrun start the other nodes' ranks over ssh, where nobody can type a "
    "password or accept a host key. No rank has started yet.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu2: me@gpu2: Permission denied (publickey,password).",
        "ssh: connect to host gpu2 port 22: Connection refused",
        "pdsh@gpu1: gpu2: ssh exited with exit code 255",
    ),
    explains=(CauseId.PEER_UNREACHABLE, CauseId.MASTER_UNREACHABLE, CauseId.RANK_MISSING),
    blames_reporter=False,
    at_launch=True,
)
