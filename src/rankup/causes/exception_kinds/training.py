"""Errors of autograd, DDP, FSDP, DeepSpeed, Megatron and the trainers."""

KINDS = (
    (
        "batch related parameters|Micro batch size per gpu",
        "Make DeepSpeed's train_batch_size the micro batch times the accumulation steps times the ranks, or "
        "leave it out.",
    ),
    (
        "valid JAX type|as an abstract array",
        "jit takes and returns only arrays and their containers. Register the class as a pytree, or mark the "
        "argument as static.",
    ),
    (
        "Parallel' object has no attribute",
        "Reach the wrapped model's own attributes through model.module.",
    ),
    (
        "modified by an inplace operation",
        "With several forward passes before one backward, give DDP broadcast_buffers=False, or use "
        "SyncBatchNorm.",
    ),
    (
        "unscale FP16 gradients",
        "Keep the trained parameters in fp32 under fp16 autocast, or train in bf16.",
    ),
    (
        "does not require grad and does not have",
        "With frozen inputs, checkpoint with use_reentrant=False.",
    ),
    (
        "no_sync context manager is incompatible",
        "The trainer accumulates gradients under no_sync, which ZeRO-2 and 3 refuse. Upgrade transformers "
        "and accelerate, or go back to a DeepSpeed before 0.16.",
    ),
    (
        "used a DP world",
        "A ZeRO checkpoint resumes only on as many ranks as wrote it. Use that many, or convert it with "
        "ds_to_universal.",
    ),
    (
        "flatten tensors with uniform dtype",
        "FSDP needs one dtype in each unit. Cast the whole model, adapters included, or wrap those apart.",
    ),
    (
        "flatten tensors with uniform .requires_grad",
        "To mix frozen and trained parameters, give FSDP use_orig_params=True.",
    ),
    (
        "find the transformer layer class",
        "Name this model's own decoder layer in FSDP's transformer_layer_cls_to_wrap.",
    ),
    (
        "(?:^|: )Tensors must be (?:CUDA and dense|contiguous)",
        "Give the collective tensor.cuda().contiguous(). For DDP, move the whole model to the GPU first.",
    ),
    (
        "any parameter that requires a gradient",
        "Do not wrap a frozen model in DistributedDataParallel.",
    ),
    (
        "if CUDA is already initialized",
        "Make no call of torch.cuda before the trainer forks, and in a notebook restart the kernel.",
    ),
    (
        "Recomputed values|different number of tensors was saved",
        "The recomputed forward pass differs from the first. Checkpoint with use_reentrant=True, as ZeRO-3 "
        "needs, or turn activation checkpointing off for that part.",
    ),
    (
        "mixed torch.Tensor and DTensor",
        "A plain tensor met a sharded one. Call the module itself, so that FSDP gathers its parameters, or "
        "convert with full_tensor() or distribute_tensor(). Create the optimizer after sharding.",
    ),
    (
        "out of meta tensor|on meta tensors",
        "The model is still on the meta device. Give it storage with to_empty() and load its weights, or "
        "build it without meta initialisation.",
    ),
    (
        r"'weight' must be 2-D|mat2 must be a matrix, got 1-D|size of tensor . \(0\)|torch\.Size\(\[0\]\)",
        "Under ZeRO-3 or FSDP a parameter is flat or empty outside its module's forward pass. Gather it, "
        "checkpoint activations with use_reentrant=False under FSDP, or use ZeRO-2.",
    ),
    (
        "recompile_?limit|cache_size_limit",
        "Raise torch._dynamo.config.recompile_limit, or keep the shapes fixed, or compile without fullgraph.",
    ),
    (
        r"handles_\.at\(",
        "Take expandable_segments:True out of PYTORCH_CUDA_ALLOC_CONF, and leave the GPU more free memory.",
    ),
    (
        "more than 1 value per channel",
        "BatchNorm got a batch of one. Pass drop_last=True, or give each GPU a larger batch.",
    ),
)
