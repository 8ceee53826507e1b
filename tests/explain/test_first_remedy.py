"""The first remedy follows what the error says, and whose code it arose in."""

import pytest

from tests.explain.samples import (
    ILLEGAL,
    OOM,
    STEPS,
    SYSTEM_ERROR,
    explained,
    inside,
    nccl,
    raised,
    timed_out,
    warning,
)

NO_ROUTE = warning(0, "Call to ibv_modify_qp failed with 110 Connection timed out")
EXITED = "srun: error: gpu1: task 0: Exited with exit code 127\n"


def fragmented(unused):
    return raised(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity "
        f"of 40.00 GiB of which 12.00 MiB is free. {39 - unused} GiB is allocated by PyTorch, and {unused} "
        "GiB is reserved by PyTorch but unallocated."
    )


CASES = {
    "its own request": (
        raised("ValueError: No room. Please pass --zap 2. Thanks."),
        "says: Please pass --zap 2.",
    ),
    "a request on its next line": (raised("ValueError: No room.\nSet zap=2 to go on."), "says: Set zap=2"),
    "a request for a report": (raised("ValueError: No room. Please report this."), "Fix the exception"),
    "a request without please": (raised("ValueError: No room. Lower zap."), "says: Lower zap."),
    "a noun that looks like a request": (raised("ValueError: Call to zap failed."), "Fix the exception"),
    "a failed step that looks like one": (raised("ValueError: Update failed on 3"), "Fix the exception"),
    "its own request, before a broad kind": (
        raised("FileNotFoundError: No vocabulary. Run prepare.py first."),
        "says: Run prepare.py",
    ),
    "two limits that clash": (
        raised("ValueError: max_tokens (4) must be greater than or equal to max_seqs (8)."),
        "Change max_tokens or max_seqs",
    ),
    "an argument that a release lacks": (
        raised("TypeError: load() got an unexpected keyword argument 'trust_remote_code'"),
        "another release of what it calls",
    ),
    "an option of JAX": (raised("AttributeError: Unrecognized config option: jax_zap"), "Fix the exception"),
    "a request for ROCr's variable": (
        raised("RuntimeError: Two architectures. Please use ROCR_VISIBLE_DEVICES to choose one."),
        "says: Please use ROCR",
    ),
    "a missing ptxas": (raised("RuntimeError: ptxas not found: /opt/ptxas"), "Fix the exception"),
    "a file that is pickled": (raised("PicklingError: Cannot pickle closed files"), "Fix the exception"),
    "a compiled model's names": (raised("KeyError: '_orig_mod.head.weight'"), "torch.compile puts"),
    "a job that was cancelled": (
        "slurmstepd: error: *** JOB 5 ON gpu1 CANCELLED AT 2025-03-01T10:00:00 ***\n",
        "ran scancel",
    ),
    "a job out of time": (
        "slurmstepd: error: *** JOB 5 ON gpu1 CANCELLED AT 2025-03-01T10:00:00 DUE TO TIME LIMIT ***\n",
        "Ask for more time",
    ),
    "a kernel's own check": (raised("ValueError: Expert tensors must be contiguous"), "Fix the exception"),
    "its own request, under a cause that is guessed": (
        raised("ValueError: The GPU has not enough memory for zap. Pass --small-zap."),
        "says: Pass --small-zap.",
    ),
    "a setting that NCCL offers": (
        warning(
            0, "P2P is disabled between NVLINK connected GPUs 1 and 0. Or set NCCL_IGNORE_DISABLED_P2P=1."
        ),
        "offers this setting",
    ),
    "a refused DMA-BUF": (
        warning(0, "Call to ibv_reg_dmabuf_mr failed with error Invalid argument"),
        "through the peer memory module",
    ),
    "a refused direct path": (
        warning(0, "Call to mlx5dv_reg_dmabuf_mr failed with error Unknown error 524"),
        "direct path",
    ),
    "torch.distributed's own error": (
        inside("torch/distributed/distributed_c10d.py", "RuntimeError: The socket is not initialized."),
        "not NCCL's error",
    ),
    "its symmetric memory": (
        inside("torch/distributed/distributed_c10d.py", "RuntimeError: symm_mem.get: offset is odd"),
        "symmetric memory",
    ),
    "a hint": (raised("ValueError: No room. HINT: Use zap."), "says: HINT: Use zap."),
    "too many mappings": (
        raised("RuntimeError: unable to mmap 64 bytes from file </torch_1_2>: Cannot allocate memory (12)"),
        "one mapping",
    ),
    "Triton's ptxas": (raised("RuntimeError: Triton Error [CUDA]: device kernel image is invalid"), "ptxas"),
    "Triton's libcuda": (raised("AssertionError: libcuda.so cannot found!"), "TRITON_LIBCUDA_PATH"),
    "a display": (raised("RuntimeError: CUDA error: the launch timed out and was terminated"), "display"),
    "another cuDNN": (
        "Could not load library libcudnn_a.so.8. Error: /lib/libcudnn_a.so.8: undefined symbol: _Z1f\n",
        "other cuDNN",
    ),
    "Docker without the toolkit": (
        'docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]].\n',
        "Container Toolkit",
    ),
    "an old GPU": (raised("ValueError: Bfloat16 is only supported on newer GPUs."), "--dtype half"),
    "a segment that grew": (raised("RuntimeError: !handles_.at(i) INTERNAL ASSERT FAILED"), "expandable"),
    "a worker of map": (
        raised("RuntimeError: One of the subprocesses has abruptly died during map operation."),
        "num_proc",
    ),
    "a topology file": (warning(0, "XML Topology has wrong version 2, 1 needed"), "NCCL_TOPO_FILE"),
    "a cache of another system": (
        raised("ImportError: libc.so.6: version `GLIBC_2.34' not found (required by /a/.triton/cache/b.so)"),
        "Delete Triton's cache",
    ),
    "a class that did not load": (
        raised("RuntimeError: Tried to instantiate class 'a.B', but it does not exist! Ensure that it is."),
        "compiled operators",
    ),
    "a known kind": (raised("ValueError: Set trust_remote_code=True."), "If you trust"),
    "a kind in a later exception": (
        raised("requests.HTTPError: no")
        + "The above exception was the direct cause of the following exception:\n"
        + raised("OSError: You are trying to access a gated repo."),
        "HF_TOKEN",
    ),
    "other weights": (raised("KeyError: 'model.layers.0.mlp.weight'"), "The weights do not fit"),
    "a refused option": (raised("ValueError: zap does not support fp8"), "Turn off or replace"),
    "a library's slip": (inside("zap/a.py", "AttributeError: no b"), "raised inside zap"),
    "a library's refusal": (inside("zap/a.py", "ValueError: bad b"), "Fix the exception"),
    "torch, for its caller": (inside("torch/nn/a.py", "TypeError: bad b"), "Fix the exception"),
    "an engine's slip": (inside("vllm/a.py", "KeyError: 1"), "Update the engine, vllm"),
    "the engine that it names": ("sglang is absent\n" + inside("vllm/a.py", "KeyError: 1"), "engine, vllm"),
    "a program around an engine": ("vllm 0.9\n" + raised("KeyError: 1"), "Fix the exception"),
    "an engine's part": (inside("sglang/srt/layers/attention/a.py", ILLEGAL), "--attention-backend"),
    "a library's kernel": (inside("zap/a.py", ILLEGAL), "raised inside zap"),
    "an index": (inside("zap/a.py", "RuntimeError: CUDA error: device-side assert triggered"), "token id"),
    "an engine's weights": (inside("vllm/a.py", OOM, "load_model"), "more GPUs"),
    "an engine's step": (inside("vllm/a.py", OOM), "lower --gpu-memory-utilization"),
    "an engine known by its prefix": (f"[2026-01-01 10:00:00 TP0] {OOM}\n", "--mem-fraction-static"),
    "a trainer beside an engine": ("vllm 0.9\n" + inside("verl/a.py", OOM), "smaller batch"),
    "a GPU that was full at once": (
        inside("torch/distributed/a.py", "RuntimeError: CUDA error: out of memory", "barrier"),
        "full before the job",
    ),
    "much that is unused": (fragmented(9), "grow its segments"),
    "little that is unused": (fragmented(2), "smaller batch"),
    "Intel's GPUs": (STEPS + raised("RuntimeError: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"), "smaller batch"),
    "the compiler's memory": ("ninja: build stopped\nKilled\n", "Compile fewer"),
    "a missing library": (
        raised("ImportError: libcudart.so.12: cannot open shared object file"),
        "libcudart.so.12",
    ),
    "a crash after the plugin": (
        "NCCL INFO NET/OFI Selected efa\nSegmentation fault\n",
        "without NCCL's network",
    ),
    "a request before a broad kind": (raised("ImportError: needs zap>=2. Please pass --no-zap."), "--no-zap"),
    "a name that has moved": (raised("ImportError: cannot import name 'a' from 'zap.b'"), "release of zap"),
    "a module that has moved": (
        raised("ModuleNotFoundError: No module named 'torch._six'"),
        "of torch lacks",
    ),
    "a Service's variable": (raised("ValueError: ZAP_PORT 'tcp://10.4.0.2:80' is a URI"), "ServiceLinks"),
    "half a download": (raised("SafetensorError: Error while deserializing header"), "fetch them again"),
    "a capture": (inside("vllm/a.py", "RuntimeError: no copy during CUDA graph capture"), "--enforce-eager"),
    "a part's assertion": (
        inside("zap/eagle.py", "RuntimeError: CUDA error: device-side assert triggered"),
        "speculative",
    ),
    "an assertion with no message": (
        inside("sglang/a.py", "AssertionError").replace("step(batch)", "assert heads % tp_size == 0"),
        "that divide",
    ),
    "a newer NumPy": (raised("RuntimeError: module compiled against API version 0xf"), "Upgrade NumPy"),
    "a micro batch of 0": (raised("AssertionError: Micro batch size per gpu: 0"), "train_batch_size"),
    "newer data": (raised("ValueError: Feature type 'List' not found."), "newer datasets"),
    "a cut image": (raised("ValueError: Image features and image tokens do not match"), "smaller images"),
    "NCCL missing": (
        "./bench: error while loading shared libraries: libnccl.so.2: cannot open shared object file\n",
        "Install NCCL",
    ),
    "a CUDA error in NCCL's start under Slurm": (
        raised("RuntimeError: NCCL error: unhandled cuda error") + EXITED,
        "--gpus-per-task",
    ),
    "the optimizer's state": (inside("torch/optim/adam.py", OOM, "_init_group"), "optimizer's state"),
    "a checkpoint on one GPU": (inside("torch/serialization.py", OOM), "as a checkpoint loaded"),
    "a build for CPUs": (
        raised("AssertionError: Torch not compiled with CUDA enabled"),
        "build without CUDA",
    ),
    "an actor without a GPU": (
        inside("ray/_private/a.py", "RuntimeError: No CUDA GPUs are available"),
        "num_gpus",
    ),
    "another driver's library": (raised("RuntimeError: forward compatibility was attempted"), "compat/"),
    "an older NCCL": (raised("ImportError: a.so: undefined symbol: ncclCommSplit"), "older than the one"),
    "Docker's address": (
        warning(0, "Connect to 172.17.0.1<4000> failed : Connection timed out"),
        "interface",
    ),
    "a silent peer": (warning(0, "Connect to 10.4.0.2<4000> failed : Connection timed out"), "firewall"),
    "a peer that had answered": (
        STEPS + warning(0, "Connect to 10.4.0.2<4000> failed : Connection timed out"),
        "rank has died",
    ),
    "rails": (f"NCCL version 2.27.7+cuda12.9\n{NO_ROUTE}", "no route"),
    "a GID that NCCL does not pick": (f"NCCL version 2.18.1+cuda12.1\n{NO_ROUTE}", "set its RoCE v2 GID"),
    "a GPU beyond the last": (
        raised("RuntimeError: CUDA error: invalid device ordinal").replace("in main", "in _cuda_setDevice"),
        "Make a GPU visible",
    ),
    "EFA's silent peer": (
        nccl(0, "Using network AWS Libfabric")
        + warning(0, "NET/OFI Request 0x1 completed with error. RC: 103. Error: Unresponsive receiver"),
        "security group",
    ),
    "a division by zero": ("Fatal Python error: Floating point exception\n", "divides by zero"),
    "no fabric manager": (raised("RuntimeError: Error 802: system not yet initialized"), "Run the fabric"),
    "a refused connection": (warning(0, "Connect to 10.4.0.2<41> failed : Connection refused"), "interfaces"),
    "an old driver": (raised("RuntimeError: The NVIDIA driver on your system is too old"), "Install PyTorch"),
    "Ray's lack of GPUs": (
        inside("ray/_private/a.py", "ValueError: Total available GPUs 8 is less than total desired GPUs 16"),
        "Join more nodes",
    ),
    "Ray's port": (raised("ConnectionError: Ray is trying to start at 10.4.0.1:6379"), "End the cluster"),
    "LMDeploy's cache": (inside("lmdeploy/a.py", OOM), "--cache-max-entry-count"),
    "a server that is stopped as it loads": (
        inside("vllm/a.py", "KeyboardInterrupt: terminated"),
        "startupProbe",
    ),
    "an engine's own use of peers": (
        inside("sglang/a.py", "RuntimeError: peer access is not supported between these two devices"),
        "--disable-custom-all-reduce",
    ),
    "quantised weights": (inside("vllm/layers/quantization/a.py", "KeyError: 1"), "another --quantization"),
    "another Dynamo": (inside("dynamo/runtime.py", "KeyError: 1"), "raised inside dynamo"),
    "a request after a colon": (
        raised("RuntimeError: No backend:\nLOCKED. Remove /tmp/lock."),
        "says: Remove",
    ),
    "a network that is absent": (warning(0, "Error: network Zap not found."), "NCCL_NET names"),
    "the job's own line": (raised("KeyError: 1"), "Fix the exception in train.py:41."),
    "a flag that it names": (
        inside("vllm/attention/a.py", "ValueError: --zap is not supported"),
        "replace --zap",
    ),
    "a module by its name": (raised("ModuleNotFoundError: No module named 'zap'"), "package of zap"),
    "a system library": (raised("OSError: libzap.so.1: cannot open shared object file"), "library libzap on"),
    "a verb that is a noun": (raised("ValueError: Run creation has failed."), "Fix the exception"),
    "a broken capture": (
        raised("RuntimeError: CUDA error: capturing stream has unjoined work"),
        "CUDA graphs",
    ),
    "another cuBLAS": (raised("RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE"), "LD_LIBRARY_PATH"),
    "a fork": (
        raised("OSError: [Errno 12] Cannot allocate memory").replace("step(batch)", "pid = os.fork()"),
        "'spawn'",
    ),
    "a CUDA error in NCCL, mid-job": (
        STEPS + raised("RuntimeError: NCCL error: unhandled cuda error"),
        "GPU full",
    ),
    "no peer access": (
        "NCCL version 2.27.5\n" + warning(0, "Cuda failure 217 'peer access is not supported'"),
        "peer-to-peer",
    ),
    "a setting in NCCL's warning": (
        warning(0, "NET/IB: NCCL_IB_SUBNET_PREFIX_LEN=40 is too long, so NCCL_IB_ZAP is unusable"),
        "about NCCL_IB_ZAP",
    ),
    "a timeout that it names": (
        raised("TimeoutError: Timed out waiting for engine core processes (VLLM_ENGINE_READY_TIMEOUT_S)"),
        "raise VLLM_ENGINE_READY_TIMEOUT_S",
    ),
    "a switch with a timeout's name": (
        timed_out(0, 900).strip() + " Set TORCH_NCCL_DUMP_ON_TIMEOUT for more.\n",
        "same calls",
    ),
    "an engine's port": (inside("vllm/a.py", "OSError: [Errno 98] Address already in use"), "VLLM_PORT"),
    "one GPU for two actors": ("(WorkerDict pid=7) Duplicate GPU detected : rank 0 and rank 1\n", "from Ray"),
    "a CUDA error in NCCL, in a backward pass": (
        "ray.exceptions.RayTaskError(DistBackendError): ray::step()\n"
        + inside("zap/a.py", "RuntimeError: NCCL error: unhandled cuda error", "backward"),
        "GPU full",
    ),
    "a compiler's error alone": ("a.c:5:10: fatal error: Python.h: No such file or directory\n", "headers"),
    "a shell's error": ("run.sh: line 3: zap: command not found\n" + EXITED, "do not find zap"),
    "a model's import": (raised("ValueError: Model architectures ['A'] failed to be inspected."), "together"),
    "a slip with no traceback": ("AttributeError: 'Zap' object has no attribute 'a'\n", "If a library"),
    "a node that follows": (raised("AssertionError: a should not be called on follower node"), "--headless"),
    "a locked workspace": (inside("vllm/a.py", "AssertionError: Workspace is locked"), "--enforce-eager"),
    "a GPU that is in use": ("ValueError: Free memory on startup is less than the budget\n", "End them"),
    "a request in a warning": (warning(0, "HSA_ZAP=1 must be set here") + EXITED, "says: HSA_ZAP=1 must"),
    "a hang of AMD's GPU": ("HW Exception by GPU node-1 reason :GPU Hang\n", "firmware"),
    "one in a cluster": ("HW Exception by GPU node-1 reason :GPU Hang\n" + EXITED, "--exclude"),
    "hipBLASLt": (
        raised("RuntimeError: hipBLASLt is unusable here"),
        "without: TORCH_BLAS_PREFER_HIPBLASLT=0.",
    ),
    "llama.cpp's memory": ("ggml_backend_cuda_buffer: cudaMalloc failed: out of memory\n", "--ctx-size"),
    "two settings": (raised("ValueError: the block must be <= max_num_tokens (8)"), "Change max_num_tokens"),
    "an exception's repr": ('ValueError("type fp8e4nv not supported here")\n', "no FP8"),
    "a node's failure": ("srun: error: Node failure on gpu2\n", "--exclude"),
    "FSDP's dtypes": (raised("ValueError: Must flatten tensors with uniform dtype but got two"), "Cast"),
    "Cray's MPI": ("GPU_SUPPORT_ENABLED is requested, but GTL library is not linked\n", "craype-accel"),
    "a backend that is not registered": (raised("ValueError: Invalid backend: 'zap'"), "registers it"),
    "a symbol on the next line": (
        "ImportError: a.so: undefined symbol:\n    _ZN3c103zapEv\n",
        "another PyTorch",
    ),
    "an exception that could not be unpickled": (
        raised("TypeError: BackendCompilerFailed.__init__() missing 1 required positional argument: 'a'"),
        "torch.compile",
    ),
    "AMD's driver": (raised("RuntimeError: amdsmi says: Driver not loaded"), "Load the amdgpu"),
    "SGLang's capture": (
        raised("Exception: Capture cuda graph failed: CUDA error: out of memory"),
        "--mem-frac",
    ),
    "a segment that was removed": (
        warning(0, "unlink shared memory /dev/shm/nccl-k2 failed, error: No such file or directory") + EXITED,
        "RemoveIPC=no",
    ),
    "a plugin's own warning": (warning(0, "NET/Zap failed to start") + EXITED, "the network plugin"),
    "a setting that a plugin insists on": (warning(0, "zap: NCCL_ZAP=1 (expected 2)") + EXITED, "NCCL_ZAP."),
    "a system error on several hosts": (
        nccl(0, "Using network IB") + nccl(8, "Using network IB", host="gpu2") + raised(SYSTEM_ERROR),
        "name the interface",
    ),
    "Transformer Engine's overlap": (raised("RuntimeError: userbuffers.cpp: CUDA Error: 801"), "UB_SKIPMC"),
    "a stride that Inductor assumed": (
        raised("AssertionError: expected size 4==4, stride 1==2"),
        "torch.compile",
    ),
    "no virtual network on Slingshot": (
        warning(0, "NET/OFI Couldn't open a fabric access domain. RC: -38, ERROR: Function not implemented"),
        "virtual network",
    ),
    "a queue of Slingshot's": ("cxi:core: H/W Event Queue overflow detected.\n", "settings that HPE gives"),
    "an adapter's library": (
        "Driver zap does not support the kernel ABI of 8\n" + raised(SYSTEM_ERROR),
        "the host's release",
    ),
    "HIP inside RCCL": (warning(0, "HIP failure 'invalid argument'"), "peer-to-peer"),
    "CUDA that cannot start": (
        raised("RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 304: OS call failed"),
        "UVM",
    ),
    "UCX without a transport": (
        "UCX  ERROR no active messages transport to <no debug data>: Unsupported operation\n" + EXITED,
        "Unset UCX_TLS",
    ),
    "an agent of Ray": (
        "The raylet exited immediately because one Ray agent failed, agent_name = a\n",
        "grpcio",
    ),
    "Docker without its runtime": (
        "docker: Error response from daemon: unknown or invalid runtime name: nvidia.\n",
        "Container Toolkit",
    ),
    "a query that NVML refuses": (raised("pynvml.NVMLError_NotSupported: Not Supported"), "MIG"),
    "DeepSpeed's check of CUDA": (
        raised(
            "Exception: Installed CUDA version 12.1 does not match the version torch was compiled with 11.8"
        ),
        "DS_SKIP_CUDA_CHECK",
    ),
    "NaN in a server": (inside("sglang/a.py", "ValueError: NaN detected in the logits"), "Serve the model"),
    "NaN in a trainer beside an engine": (inside("vllm/a.py", "ValueError: Loss is nan"), "train in bf16"),
    "a queue pair that finds no memory": ("Failed to create QP: Cannot allocate memory\n", "locked memory"),
    "a shell that cannot fork": ("run.sh: fork: retry: Resource temporarily unavailable\n", "ulimit -u"),
    "an option that Slurm lacks": ("sbatch: error: Invalid --segment specification\n", "leave it out"),
    "IBGDA": ("init failed for transport: IBGDA\n", "NVSHMEM does not fall back"),
    "peer access in NCCL's shared memory": (
        nccl(0, "transport/shm.cc:9 NCCL WARN Cuda failure 217 'peer access is not supported between these'"),
        "without cuMem",
    ),
    "the GPU's memory on EFA": (
        warning(0, "NET/OFI Unable to register memory (type = 2) for device 4. RC: -22"),
        "the EFA installer",
    ),
    "a quantised matrix kernel": (
        inside("vllm/a.py", "RuntimeError: flashinfer's bmm_fp8 broke"),
        "--linear-backend",
    ),
    "a part of a package that is installed": (
        raised("ModuleNotFoundError: No module named 'zap.zip'"),
        "release of zap",
    ),
    "a rank that finished one": (
        timed_out(0, 2) + "[1] finished collective #2, but didn't join collective #3\n",
        "holds the rank up",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_remedy(name):
    text, has = CASES[name]
    assert has in explained(text).findings[0].remedies[0].summary


@pytest.mark.parametrize(
    ("text", "has"),
    [
        (raised("RuntimeError: DeepEP error: timeout (dispatch CPU)"), "compile_deep_gemm"),
        (raised(f"{OOM}, with 2.24 GiB allocated in private pools"), "CUDA graphs hold"),
        (raised("RuntimeError: NCCL error: internal error"), "without NCCL's plugins"),
        (
            inside("vllm/a.py", "RuntimeError: The client socket has timed out, to (10.4.0.1, 4000)"),
            "vLLM guesses",
        ),
        ("HW Exception by GPU node-1 reason :GPU Hang\n", "custom kernel"),
    ],
)
def test_a_likely_remedy_is_among_the_first_four(text, has):
    assert any(has in each.summary for each in explained(text).findings[0].remedies[:4])


def test_a_system_error_tries_the_network_before_p2p():
    names = [name for each in explained(raised(SYSTEM_ERROR)).findings[0].remedies for name in each.env]
    assert names.index("NCCL_SOCKET_IFNAME") < names.index("NCCL_P2P_DISABLE")


def test_an_address_that_is_scoped_by_number_names_no_interface():
    said = warning(0, "Connect to fe80::a480:7fff:fecf:1ed9%13<45166> failed : Network is unreachable")
    assert "in place of" not in explained(said).findings[0].remedies[0].summary


@pytest.mark.parametrize(
    ("said", "may_pass"), [("KeyError: 'a'", False), ("OSError: Stale file handle", True)]
)
def test_a_restart_is_offered_only_for_what_may_pass(said, may_pass):
    remedies = explained(raised(said)).findings[0].remedies
    assert any("--max-restarts" in each.command for each in remedies) == may_pass


@pytest.mark.parametrize("said", ["Address already in use", "zmq.error.ZMQError: Address already in use"])
def test_a_servers_own_port_is_not_the_rendezvous(said):
    assert "not the port of the rendezvous" in explained(f"{said}\n").findings[0].summary


@pytest.mark.parametrize(
    "file", ["/work/moe/train.py", "/lus/eagle/lora/env/site-packages/vllm/v1/engine/core.py"]
)
def test_the_name_of_a_directory_is_no_part_of_an_engine(file):
    (finding,) = explained(raised("RuntimeError: it broke", file=file)).findings
    assert not any("It arose in" in each.summary for each in finding.remedies)
