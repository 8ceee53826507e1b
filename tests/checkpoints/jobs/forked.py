"""`forked.py SCRIPT [ARGS]`: two ranks by torch.multiprocessing, forked after the imports to save time."""

import ast
import os
import runpy
import socket
import sys
from pathlib import Path

import torch._dynamo
import torch.multiprocessing

# Trainer would import them for nothing.
for package, asked_by in (("deepspeed", "deepspeed"), ("peft", "--lora")):
    if asked_by not in sys.argv:
        sys.modules[package] = None
sys.argv = sys.argv[1:]
for statement in ast.parse(Path(sys.argv[0]).read_text()).body:
    if isinstance(statement, ast.ImportFrom):
        exec(ast.unparse(statement))


def rank(number, port):
    ranks = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({name: str(value) for name, value in {**ranks, **place}.items()})
    runpy.run_path(sys.argv[0], run_name="__main__")


with socket.create_server(("127.0.0.1", 0)) as probe:
    free_port = probe.getsockname()[1]
torch.multiprocessing.start_processes(rank, (free_port,), nprocs=2, start_method="fork")
