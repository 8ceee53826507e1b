"""Pieces of regular expressions that several rules for NCCL's lines share."""

# NCCL goes on after a line at these levels. It also logs an error at INFO where it has a fallback.
NOT_FATAL = "NCCL (?:INFO|ATTN|TRACE)"

# A CUDA error carries the name of the file whose call met it. These say nothing about that file's transport.
NOT_OF_THE_TRANSPORT = (
    "out of memory|ECC|uncorrectable|device-side assert|launch fail|busy or|no kernel image|driver version"
)
