import re
from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Cure, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.causes.releases import another_release
from rankup.report import Remedy

_RULES = (
    Rule(
        "cray-gtl",
        "Cray's MPI is asked to use GPUs, and the program was not linked with its library for that.",
        phrases=("but GTL library is not linked",),
    ),
    Rule(
        "versions-differ",
        "The ranks loaded different versions of NCCL.",
        phrases=("Mismatched NCCL version", "NCCL version mismatch"),
        blames=r"rank (\d+) version \d+ rank",
    ),
    Rule(
        "bootstrap-size",
        "A start-up message had the wrong size, as happens between different versions of NCCL.",
        phrases=("Message truncated : received",),
        confidence="likely",
    ),
    Rule(
        "symbol-missing",
        "The library that loaded is not the one that this build was made for: a symbol is missing.",
        phrases=("undefined symbol", "undefined reference to", "symbol lookup error"),
        pattern=r"(?:symbol:? |to .)_?p?nccl|lib[nr]ccl\.so|ImportError|OSError|NotFoundError|"
        "symbol lookup error|Could not load library",
        unless=f"{NOT_FATAL}|Plugin|nvml|warn",
        survived_by=Milestone.READY,
    ),
    Rule(
        "library-missing",
        "NCCL's library cannot be found or loaded.",
        phrases=(
            "libnccl.so",
            "librccl.so",
            "NCCL library",
            "NCCL is not",
            "nccl.h: No such",
            "cannot find -lnccl",
        ),
        pattern="cannot open|not found|No such file|Failed to (?:find|load)|(?:not|n't) (?:be )?(?:find|"
        "load|install|enabled|available|configured)|cannot find|need to install",
        unless=f"{NOT_FATAL}|libnccl-|invalid usage",
        survived_by=Milestone.NETWORK,
    ),
    Rule(
        "cuda-library-missing",
        "A library for the GPU or the network, which this build needs, cannot be loaded.",
        phrases=("cannot open shared object file",),
        pattern="(?:(?:Import|OS|NotFound)Error|loading shared libraries):.{0,200}"
        "lib(?:cu|nv|hccl|mpi|amdhip|hip|roc|hsa|MIOpen|fabric|ibverbs|uc[pstx])",
        unless="libnvidia-ml",
        survived_by=Milestone.READY,
        weight=Weight.EXCEPTION,
        confidence="likely",
    ),
    Rule(
        "cudnn-part",
        "cuDNN could not load one of its parts, or loaded one of another release.",
        phrases=("CUDNN_STATUS_SUBLIBRARY_", "Cannot load symbol cudnn", "Unable to load any of {libcudnn"),
        weight=Weight.EXCEPTION,
        confidence="likely",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "built-for-other-cuda",
        "Parts of the job were built for different versions of CUDA.",
        phrases=(
            "mismatches the version that was used to compile",
            "does not match the version torch was compiled with",
            "compiled with different CUDA",
            "cuDNN version incompatibility",
        ),
        pattern="Error|Exception",
        weight=Weight.EXCEPTION,
        confidence="likely",
    ),
    Rule(
        "ray-versions-differ",
        "This process has another Ray or Python than the cluster.",
        phrases=("Version mismatch: The cluster was started",),
        pattern="Error: ",
        variant="ray",
    ),
    Rule(
        "nccl-too-old",
        "The job uses a feature that the NCCL which loaded is too old for.",
        phrases=("requires NCCL 2.", "require NCCL 2."),
        pattern="Error: ",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.says("GTL library"):
        yield fix("Build the program, or mpi4py, with the craype-accel module of this GPU loaded.")
        yield workaround("NCCL does not need it.", MPICH_GPU_SUPPORT_ENABLED="0", cost="MPI on GPU memory")
    if facts.variant == "ray":
        yield fix("Install the same Ray and Python on the client and on every node, and start Ray again.")
    elif missing := re.search(r"\b(lib(?![nr]ccl)[\w+-]+\.so[.\d]*): cannot open", facts.said):
        yield fix(
            f"Install {missing[1]}, or mount it into the container, and put its directory in "
            "LD_LIBRARY_PATH. If another version of it is installed, take the package's build for that one."
        )
    elif facts.says(r"lib[nr]ccl\.so[.\d]*: cannot open") and not facts.shows("torch|ImportError"):
        yield fix("Install NCCL on every node, and put its directory in LD_LIBRARY_PATH.")
    elif facts.shows(r"undefined symbol:\s+_ZNK?(?:3c10|2at|5torch)|torch_extensions"):
        yield fix(
            "The extension was built for another PyTorch. Build it again against this one, or install the "
            "wheel for this torch, CUDA and C++ ABI.",
            command="pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir <package>",
        )
    elif facts.says("undefined symbol: (?!_?p?nccl)") and not facts.says("cuDNN"):
        yield fix(
            "Two libraries are of releases that do not fit. Install the versions that were built together, "
            "and keep other copies out of LD_LIBRARY_PATH."
        )
    elif facts.says("was used to compile|torch was compiled with|compiled with different"):
        yield fix(
            "Point CUDA_HOME at a toolkit of torch.version.cuda, or install packages built for one CUDA."
            + (
                " Within a major release, DS_SKIP_CUDA_CHECK=1 does."
                if facts.says("torch was compiled")
                else ""
            )
        )
    elif facts.says("cuDNN"):
        yield fix("Take the other cuDNN out of LD_LIBRARY_PATH, so that PyTorch loads its own.")
    elif facts.says(r"undefined symbol: _?p?nccl|requires? NCCL 2"):
        yield fix(
            "The NCCL that loads is older than the one that this was built for. Upgrade it, and keep older "
            "copies out of LD_LIBRARY_PATH and LD_PRELOAD.",
            command=another_release(facts).command,
        )
    if facts.said and not facts.shows("[nr]ccl|Message truncated"):
        yield workaround("Install the project's pinned versions into a new environment.", cost="its set-up")
        yield confirm("On every node, look for packages that do not fit.", command="pip check")
        return
    yield fix(
        "Use one environment on every node, with the NCCL that PyTorch was built for. Reinstalling torch "
        "installs that NCCL again."
    )
    yield workaround(
        "Take other copies of NCCL and CUDA out of LD_LIBRARY_PATH and LD_PRELOAD, or preload the right one.",
        command="LD_PRELOAD=<path of libnccl.so.2> ...",
        cost="none",
    )
    yield confirm(
        "On every node, see which library loads.",
        command="LD_DEBUG=libs python -c 'import torch' 2>&1 | grep 'init.*nccl'; pip list | grep -i nccl",
    )


CAUSE = Cause(
    id=CauseId.LIBRARY_MISMATCH,
    title="A library such as NCCL is missing, or its versions differ",
    about="Ranks loaded different NCCL releases, which cannot talk to each other, or the library that loaded "
    "is not the one that the framework was built against.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "gpu1:20:44 [0] init.cc:100 NCCL WARN Mismatched NCCL version detected : rank 8 version 22304 rank 0"
        " version 22602",
        "gpu1:20:44 [0] bootstrap.cc:100 NCCL WARN Message truncated : received 1024 bytes instead of 512",
        "ImportError: libtorch_cuda.so: undefined symbol: ncclCommRegister",
    ),
    cure=Cure.NONE,
)
