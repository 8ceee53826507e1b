"""A GPU machine without GPUs, on which real libnccl and CUDA builds of torch run unmodified.

    torch: process groups, watchdogs, recorders      real    its operators compute with their CPU kernels
    libnccl: bootstrap, topology, settings, RAS,     real    the one that torch brings, or another release
        transports, proxy threads, sockets, log
    native/: CUDA, NVML, and NCCL's kernels          ours    on threads and shared memory
    native/verbs/: libibverbs                        ours    writes into the peer's process
    sysfs                                            ours    mounted on a test host

A test describes a `Machine` and its fault. Nothing here reads an NCCL_* setting: a broken link loses the
writes to a peer's memory, and whether NCCL uses that link is its own decision. `simulator.mk` sets it up.
"""

from tests.gpu.simulator.cards import Card
from tests.gpu.simulator.machine import Machine, every_link
from tests.gpu.simulator.node import SimulatedNode
from tests.gpu.simulator.software import torch_releases, why_not_set_up

__all__ = ["Card", "Machine", "SimulatedNode", "every_link", "torch_releases", "why_not_set_up"]
