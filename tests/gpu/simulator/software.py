"""Where `make simulator` has put things."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
HOME = CHECKOUT / ".cache/gpu"
LIBRARIES = HOME / "lib"


def torch_releases():
    """Those that are set up, oldest first."""
    built = HOME.glob("torch-*/packages/simulated_kernels.so")
    releases = [path.parents[1].name.removeprefix("torch-") for path in built]
    return sorted(releases, key=lambda release: [int(number) for number in release.split(".")])


def programs(torch_release):
    return HOME / f"torch-{torch_release}/bin"


def why_not_set_up():
    ready = torch_releases() and (LIBRARIES / "libnewer_nccl.so").exists()
    return "" if ready else "the simulated GPUs need `make simulator`"
