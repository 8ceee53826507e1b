from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "variable-unset",
        "{variable} is not set: the script was started without the launcher that it expects.",
        phrases=(
            "expected, but not set",
            "KeyError: 'RANK'",
            "KeyError: 'LOCAL_RANK'",
            "KeyError: 'WORLD_SIZE'",
            "KeyError: 'MASTER_",
            "KeyError: 'LOCAL_WORLD_SIZE'",
            "KeyError: 'SLURM_",
            "KeyError: 'OMPI_",
            "KeyError: 'NODE_RANK'",
            "Error initializing torch.distributed using",
            "Unable to determine rank and size from environment",
        ),
    ),
    Rule(
        "deepspeed-without-launcher",
        "DeepSpeed found no launcher's variables, and so looked for MPI.",
        phrases=("No module named 'mpi4py'",),
        during="in mpi_discovery",
        confidence="likely",
    ),
    Rule(
        "local-rank-flag",
        "The launcher passes --local-rank, and the script does not accept it.",
        phrases=("--local-rank", "--local_rank"),
        pattern="(?:unrecognized|not used by|no such option|unknown|unexpected|required:|"
        "Could not (?:consume|parse)|LexerNoViable).{0,300}--local.rank",
        variant="local-rank",
    ),
    Rule(
        "no-process-group",
        "A distributed call was made without a process group.",
        phrases=(
            "process group has not been initialized",
            "process group is not initialized",
            "Horovod has not been initialized",
            "model parallel group is not initialized",
            "DeepSpeed backend not set",
            "data parallel group is not initialized",
        ),
        variant="no-group",
    ),
    Rule(
        "initialised-twice",
        "The process group was initialised twice.",
        phrases=("default process group twice",),
        variant="no-group",
    ),
    Rule(
        "backend-absent",
        "This build of PyTorch lacks the backend that the script asks for.",
        phrases=(
            "package doesn't have",
            "Invalid backend:",
            "Unknown c10d backend",
            "has no attribute 'init_process_group'",
            "No rendezvous handler for",
            "torch.distributed is not available",
        ),
        unless="warning",
        variant="no-backend",
    ),
    Rule(
        "tensor-on-other-device",
        "A collective got a tensor on a kind of device that its group has no backend for.",
        phrases=("No backend type associated with",),
        unless="warning",
        variant="other-device",
    ),
    Rule(
        "mpi-refuses",
        "Open MPI refuses to start the job in this way.",
        phrases=(
            "appears to have been direct launched",
            "detected an attempt to run as root",
            "unable to launch the specified application",
            "unable to find the specified executable",
            "would result in binding more",
        ),
        variant="mpi",
    ),
    Rule(
        "mpi-init",
        "MPI could not start. Most often it does not fit the launcher, or cannot use its network.",
        phrases=(
            "error occurred in MPI_Init",
            "Fatal error in MPI_Init",
            "Fatal error in PMPI_Init",
            "in internal_Init",
        ),
        weight=Weight.HINT,
        confidence="possible",
        variant="mpi",
    ),
    Rule(
        "slurm-refuses",
        "Slurm refuses the resources that were asked for.",
        phrases=("Unable to create step for job", "Unable to allocate resources", "job submission failed"),
        pattern="Invalid|Requested|More processors|Memory spec|required by task|violates|not available",
        variant="slurm",
    ),
    Rule(
        "srun-settings",
        "srun cannot start the tasks with these settings.",
        phrases=(
            "Unable to satisfy cpu bind request",
            "SLURM_MEM_PER_NODE are mutually",
            "Invalid MPI type",
            "srun: error: Invalid --",
            "sbatch: error: Invalid",
            "set by two different environment variables",
        ),
        variant="srun",
    ),
    Rule(
        "no-container",
        "Pyxis could not start the job's container.",
        phrases=(
            "pyxis: couldn't start container",
            "pyxis: failed to import docker image",
            "spank_pyxis.so: task_init() failed",
        ),
        variant="container",
    ),
    Rule(
        "ray-node-address",
        "The job asks Ray for a node by an address that Ray does not know it by.",
        phrases=(
            "No available node types can fulfill resource",
            "Every node should have a unique IP address",
        ),
        pattern=r"resource requests? \{[^}]*'node:|unique IP",
        weight=Weight.HINT,
        confidence="likely",
        variant="ray",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "nccl-algorithm",
        "NCCL_ALGO or NCCL_PROTO cannot be read, or leaves NCCL no way to run a collective.",
        phrases=(
            "no algorithm/protocol available",
            "Unrecognized element token",
            "Unrecognized prefix token",
            "except the first must have a prefix",
        ),
        pattern="NCCL_(?:ALGO|PROTO) was set|must have a prefix|when parsing",
        variant="algorithm",
    ),
    Rule(
        "no-libuv",
        "This build of PyTorch lacks libuv, which the store uses by default.",
        phrases=("use_libuv was requested",),
        variant="no-libuv",
    ),
    Rule(
        "invalid-launch-settings",
        "The launch settings are invalid, or contradict each other.",
        phrases=(
            "Invalid rank",
            "rank must be",
            "world_size must be",
            "port number",
            "Unsupported nproc_per_node",
            "MIN:MAX",
            "Port could not be cast",
            "Port out of range",
            "rank < size",
            "configured in SLURM",
            "not enough slots available",
            "is not divisible by",
            "is not equal to tensor",
            "Mesh should not be bigger than",
            "Invalid NCCL_COMM_ID",
            "hostname of the rendezvous endpoint",
        ),
        pattern=r"invalid rank|\brank (?:must|should|<)|world.size|port number (?:missing|of the rendez|"
        "must)|nproc_per|nnodes|MIN:MAX|Port could|Port out|slurm|slots avail|group size|NCCL_COMM_ID|"
        "rendezvous endpoint",
        unless="warning|heads|batch|LoRA|dropped",
        confidence="likely",
    ),
    Rule(
        "empty-variable",
        "A launcher's variable is empty, or is no number.",
        phrases=("invalid literal for int()", "int() argument must be"),
        during="(?:RANK|WORLD_SIZE|MASTER_PORT|master_port|nnodes|nproc_per_node|"
        r"SLURM_\w+)\b[^\n]*\n[^\n]*$",
        confidence="likely",
    ),
    Rule(
        "script-needs-launcher",
        "The script asks for a launcher's settings, and did not get them.",
        phrases=("WORLD_SIZE", "MASTER_ADDR", "LOCAL_RANK"),
        pattern=r"^\S{0,80}(?:Error|Exception): .{0,200}(?:not set|be set|not defined|not found in|"
        "missing|environ)",
        unless="positional|NameError|KeyError|expected, but",
        weight=Weight.EXCEPTION,
        confidence="likely",
    ),
)


_ENVIRONMENT = confirm(
    "See what each process is given.", command="env | grep -E '^(RANK|LOCAL_RANK|WORLD_SIZE|MASTER_)'"
)
_BY_VARIANT = {
    "local-rank": (
        fix("Read os.environ['LOCAL_RANK'] in the script, or accept both --local-rank and --local_rank."),
        workaround("Start it with torchrun, which passes no such flag.", cost="none"),
        _ENVIRONMENT,
    ),
    "no-backend": (
        fix("Install a CUDA build of PyTorch on Linux. Windows, macOS and CPU builds have no NCCL."),
        workaround("Pass 'gloo' to init_process_group.", cost="slower than NCCL on GPUs"),
        _ENVIRONMENT,
    ),
    "no-libuv": (
        workaround(
            "Use PyTorch's older rendezvous store, which needs no libuv.",
            USE_LIBUV="0",
            cost="slower start on large jobs",
        ),
        fix("Install a PyTorch build that has libuv."),
        _ENVIRONMENT,
    ),
    "algorithm": (
        fix("Unset NCCL_ALGO and NCCL_PROTO on every node, so that NCCL chooses."),
        workaround(
            "Force an algorithm only for the collective that has it. Broadcast and others have no tree.",
            NCCL_ALGO="allreduce:tree",
            cost="none",
        ),
        confirm("See where they are set.", command="env | grep NCCL_; cat /etc/nccl.conf ~/.nccl.conf"),
    ),
    "no-group": (
        fix("Call init_process_group once in every process, before the first distributed call."),
        workaround(
            "In a single process, guard such calls with dist.is_initialized(), and use BatchNorm in place "
            "of SyncBatchNorm.",
            cost="none",
        ),
        _ENVIRONMENT,
    ),
    "other-device": (
        fix("Move the tensor to the rank's GPU first. A metric or a count is often left on the CPU."),
        workaround("Pass 'cpu:gloo,cuda:nccl' to init_process_group.", cost="none"),
        _ENVIRONMENT,
    ),
    "slurm": (
        fix("Ask srun for no more than the allocation has, and sbatch for no more than the nodes have."),
        workaround("Leave --gres, --mem and --cpus-per-task to the #SBATCH lines.", cost="none"),
        confirm("See what each partition's nodes have.", command="sinfo -o '%P %G %c %m'"),
    ),
    "ray": (
        fix(
            "On each node, give Ray and the engine the same address of that node.",
            VLLM_HOST_IP="<address>",
            command="ray start --node-ip-address <address> ...",
        ),
        workaround("On one node, do without Ray: --distributed-executor-backend mp.", cost="one node only"),
        confirm("See the addresses and the GPUs that Ray knows.", command="ray list nodes"),
    ),
    "container": (
        fix(
            "Enroot's lines above say why. Check the image's name (REGISTRY#IMAGE:TAG) and the credentials "
            "for it, and that every mount's source is on every node. Import a damaged image again."
        ),
        workaround("If only some nodes fail, exclude them.", cost="those nodes"),
        confirm("Start the container alone.", command="srun --container-image <image> true"),
    ),
}
# The error's words, and the fix for them.
_BY_WORDS = {
    "direct launched": "Start it with mpirun inside the allocation, or with srun --mpi=pmix if Open MPI has "
    "PMIx.",
    "binding more": "Give mpirun --bind-to none, or ask for as many CPUs as there are ranks.",
    "run as root": "Run it as another user. In a container, give mpirun --allow-run-as-root.",
    "the specified (?:application|executable)": "Put the program, and the working directory, at the same "
    "path on every node.",
    "cpu bind request|SLURM_MEM_PER|two different": "A job that is submitted from inside another inherits "
    "its SLURM_ variables. Before srun, unset those that the error names, or SLURM_CPU_BIND. Or pass "
    "--cpu-bind=none.",
    "(?:srun|sbatch): error: Invalid": "Correct the option that the error names, or leave it out: this "
    "site's Slurm may not have it.",
    "slots avail": "Give each host its number of slots, as in -H node0:8,node1:8, or pass --oversubscribe.",
    "configured in SLURM": "Make --ntasks-per-node equal Lightning's devices, and --nodes its num_nodes; "
    "start with srun.",
    "not divisible|not equal to tensor|Mesh should": "Make the product of the parallel sizes fit the number "
    "of ranks: change either.",
    "Port could not be cast|port number": "Write the address as HOST:PORT, with an IPv6 address in brackets, "
    "and the port in digits. Or give node 0 by its name.",
}


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.says("Invalid backend|Unknown c10d backend"):
        yield fix("Correct the backend's name, or import the package that registers it first.")
    if facts.variant in _BY_VARIANT:
        yield from _BY_VARIANT[facts.variant]
        return
    known = [fix(advice) for words, advice in _BY_WORDS.items() if facts.says(words)][:1]
    if facts.variant in ("mpi", "srun"):
        yield from known or [
            fix(
                "Start the job with the mpirun of the MPI that it was built with, or with a kind that srun "
                "--mpi=list shows. If MPI's own lines name a setting or a network, change that."
            )
        ]
        yield workaround("On one node, start it without that launcher.", cost="one node only")
        yield confirm(
            "See whether the launcher starts any program.", command="<the launcher and its flags> hostname"
        )
        return
    yield from known
    if facts.serves:
        yield fix(
            "Make the engine's parallel sizes fit its GPUs and the model, and give every node the same."
        )
    else:
        yield fix(
            f"Start the script through a launcher, which sets {facts.variable or 'RANK and WORLD_SIZE'} and "
            "the rest, and check that its flags agree with the script and the scheduler.",
            command=facts.torchrun(f"--nproc-per-node {facts.gpus or '<gpus>'}"),
        )
    if not (known or facts.serves):
        yield workaround(
            "To run one process without a launcher, set the variables yourself.",
            cost="one process only",
            RANK="0",
            LOCAL_RANK="0",
            WORLD_SIZE="1",
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT="29500",
        )
    yield _ENVIRONMENT


CAUSE = Cause(
    id=CauseId.LAUNCH_CONFIG,
    title="The job was launched with missing or invalid settings",
    about="The script and its launcher do not fit: RANK, WORLD_SIZE or MASTER_ADDR is unset or invalid, the "
    "script rejects --local-rank, no process group was made, or this PyTorch lacks the backend.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable "
        "WORLD_SIZE expected, but not set",
        "train.py: error: unrecognized arguments: --local-rank=1",
        "ValueError: Default process group has not been initialized, please make sure to call "
        "init_process_group.",
    ),
    explains=(CauseId.MASTER_UNREACHABLE, CauseId.RANK_MISSING),
    cure=Cure.NONE,
)
