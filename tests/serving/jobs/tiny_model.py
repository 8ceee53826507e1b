"""A platform plugin for vLLM that stands in for the model alone, since vLLM's published kernels need a GPU.

The server, engine, executor, queues and groups are vLLM's own. The model is two matrices, split over the
workers. A prompt that ends in one of FAULTS makes rank 1 fail.
"""

import os
import signal
import time

FAULTS = {"kill": 13, "raise": 14, "hang": 15}
VOCABULARY, WIDTH = 64, 32
# There the workers add their parts with vLLM's own binding of NCCL, and go on before the GPU has.
ON_GPU = "TINY_ON_GPU" in os.environ


def register():
    return f"{__name__}.TinyPlatform"


def register_model():
    """vLLM asks it only what kind of model it is."""
    import torch
    from vllm import ModelRegistry

    class TinyForCausalLM(torch.nn.Module):
        def __init__(self, vllm_config, prefix=""): ...
        def embed_input_ids(self, input_ids): ...
        def forward(self, input_ids, positions): ...
        def compute_logits(self, hidden_states): ...

    ModelRegistry.register_model("TinyForCausalLM", TinyForCausalLM)


def __getattr__(name):
    # vLLM looks for its platform while it is being imported.
    if name not in ("TinyPlatform", "TinyWorker"):
        raise AttributeError(name)
    globals()[name] = {"TinyPlatform": _platform, "TinyWorker": _worker}[name]()
    globals()[name].__qualname__ = name
    return globals()[name]


def _platform():
    import torch
    from vllm.platforms.interface import Platform, PlatformEnum

    class TinyPlatform(Platform):
        _enum = PlatformEnum.OOT
        device_name = device_type = "cuda" if ON_GPU else "cpu"
        dispatch_key, dist_backend = ("CUDA", "nccl") if ON_GPU else ("CPU", "gloo")

        @classmethod
        def check_and_update_config(cls, config):
            config.parallel_config.worker_cls = f"{__name__}.TinyWorker"

        @classmethod
        def set_device(cls, device):
            if ON_GPU:
                torch.cuda.set_device(device)

        @classmethod
        def import_kernels(cls):
            pass

        @classmethod
        def update_block_size_for_backend(cls, config):
            pass

        @classmethod
        def is_pin_memory_available(cls):
            return False

    return TinyPlatform


def look_up(weights, tokens, rank):
    if rank == 1 and FAULTS["kill"] in tokens:
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1 and FAULTS["raise"] in tokens:
        raise ValueError("bad sampling parameter")
    if rank == 1 and FAULTS["hang"] in tokens:
        time.sleep(9999)
    return weights[tokens]


def _worker():
    import torch
    from vllm import distributed
    from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
    from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
    from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

    class OnItsWay(AsyncModelRunnerOutput):
        def __init__(self, output):
            self.output, self.done = output, torch.cuda.Event()
            self.done.record()

        def get_output(self):
            self.done.synchronize()
            return self.output

        def get_kv_connector_output(self):
            return None

    class TinyWorker(WorkerBase):
        def init_device(self):
            shape = self.parallel_config
            self.device = torch.device(f"cuda:{self.local_rank}" if ON_GPU else "cpu")
            self.current_platform.set_device(self.device)
            distributed.init_distributed_environment(
                shape.world_size,
                self.rank,
                self.distributed_init_method,
                self.local_rank,
                self.current_platform.dist_backend,
            )
            distributed.ensure_model_parallel_initialized(shape.tensor_parallel_size, 1)
            if ON_GPU:
                self.nccl = PyNcclCommunicator(distributed.get_tp_group().cpu_group, self.device)
                self.parts = torch.ones(VOCABULARY, device=self.device)

        def load_model(self, **_):
            random, parts = torch.Generator().manual_seed(0), self.parallel_config.tensor_parallel_size
            first, second = torch.randn(2, VOCABULARY, WIDTH, generator=random)
            self.first, self.second = (each.chunk(parts, 1)[self.rank] for each in (first, second))
            self.last, self.output = {}, None

        def execute_model(self, step):
            for name in step.finished_req_ids:
                self.last.pop(name, None)
            self.last.update((each.req_id, each.prompt_token_ids[-1]) for each in step.scheduled_new_reqs)
            names = list(step.num_scheduled_tokens)
            if not names:
                return ModelRunnerOutput(req_ids=[])
            hidden = look_up(self.first, [self.last[name] for name in names], self.rank)
            logits = hidden.relu() @ self.second.T
            if ON_GPU:
                self.sum = self.nccl.all_reduce(self.parts)
            else:
                logits = distributed.tensor_model_parallel_all_reduce(logits)
            logits[:, list(FAULTS.values())] = -torch.inf
            tokens = logits.argmax(1).tolist()
            self.last.update(zip(names, tokens, strict=True))
            self.output = ModelRunnerOutput(req_ids=names, sampled_token_ids=[[each] for each in tokens])
            return None

        def sample_tokens(self, _):
            output, self.output = self.output, None
            return OnItsWay(output) if ON_GPU and output else output

        def get_supported_tasks(self):
            return ("generate",)

        def get_kv_cache_layer_configs(self):
            return {}

        def get_supported_kv_cache_layouts(self):
            from vllm.v1.kv_cache_layout import KVCacheLayout

            return [each.name for each in KVCacheLayout]

        def initialize_from_config(self, _):
            pass

        def compile_or_warm_up_model(self):
            return CompilationTimes(0.0, 0.0)

    return TinyWorker
