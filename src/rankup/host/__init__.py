"""What one machine is like: GPUs, libraries, interfaces, RDMA ports, limits and settings.

Each module reads one thing into frozen records and concludes nothing; `survey` collects what lasts, and
`health` what changes. Whatever can hang or crash, such as NVML, libnccl, a mount or a name server, is asked
in a child or a thread with a deadline. What cannot be read is recorded as unknown, never as absent.
"""
