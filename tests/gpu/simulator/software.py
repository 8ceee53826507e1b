"""Where `make simulator` has put things."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
HOME = CHECKOUT / ".cache/gpu"
LIBRARIES = HOME / "lib"
_LIBNCCL = "nvidia/nccl/lib/libnccl.so.2"


def _in_order(releases):
    return sorted(releases, key=lambda release: [int(number) for number in release.split(".")])


def torch_releases():
    """Those that are set up, oldest first."""
    built = HOME.glob("torch-*/packages/simulated_kernels.so")
    return _in_order(path.parents[1].name.removeprefix("torch-") for path in built)


def programs(torch_release):
    return HOME / f"torch-{torch_release}/bin"


def _libnccls():
    wheels = [*HOME.glob("nccl-*/nvidia_nccl_*-info"), *HOME.glob("torch-*/packages/nvidia_nccl_*-info")]
    return {wheel.stem.partition("-")[2]: wheel.parent / _LIBNCCL for wheel in wheels}


def nccl_releases():
    """Those that are set up, with those that torch brings, oldest first."""
    return _in_order(_libnccls())


def libnccl(release):
    return _libnccls()[release]


def libnccl_of(torch_release):
    return HOME / f"torch-{torch_release}/packages" / _LIBNCCL


def why_not_set_up():
    ready = torch_releases() and (LIBRARIES / "libibverbs.so").exists()
    return "" if ready else "the simulated GPUs need `make simulator`"
