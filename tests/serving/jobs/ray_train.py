"""ray_train.py FAULT [MAX_FAILURES]: Ray Train with a worker on each node. Rank 1 meets the fault once."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import ray
import ray.train
import ray.train.torch
import torch


def load_batch(step, fault, marker):
    if step == 20 and ray.train.get_context().get_world_rank() == 1 and not marker.exists():
        marker.write_text(socket.gethostname())
        if fault == "raise":
            raise ValueError(f"corrupt sample at {os.environ['DATA_API_KEY']}")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(9999)
    return torch.randn(16, 32)


def train(config):
    assert os.environ["MINE"] == "kept"
    model = ray.train.torch.prepare_model(torch.nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(30):
        model(load_batch(step, config["fault"], config["marker"])).pow(2).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.1)


alone = {} if "RAY_ADDRESS" in os.environ else {"num_cpus": 3, "include_dashboard": False}
ray.init(runtime_env={"env_vars": {"MINE": "kept"}}, **alone)
ray.train.torch.TorchTrainer(
    train,
    train_loop_config={"fault": sys.argv[1], "marker": Path("fault-host").absolute()},
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(
        storage_path=os.path.abspath("results"),
        failure_config=ray.train.FailureConfig(max_failures=int(sys.argv[2]) if sys.argv[2:] else 0),
    ),
).fit()
print("driver: finished")
