"""Gives torch's CUDA operators kernels that run here. It is installed beside each CUDA build of torch."""

import ctypes
import os
from pathlib import Path


def load():
    if "SIMULATED_MACHINE" not in os.environ:
        return
    import torch

    ctypes.CDLL(Path(__file__).with_name("simulated_kernels.so")).replace_cuda_kernels()
    # The operators that these would choose have no CPU kernel.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
