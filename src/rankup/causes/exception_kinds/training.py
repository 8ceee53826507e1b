"""Errors of autograd, DDP, FSDP, DeepSpeed, Megatron and the trainers."""

KINDS = (
    (
        "batch related parameters|Micro batch size per gpu",
        "Make DeepSpeed's train_batch_size the micro batch times the accumulation steps times the ranks, or "
        "leave it out.",
    ),
    (
        "batch.{0,80}divisible by (?:the )?(?:micro|data.parallel|dp|world|n_gpus)|only support equal chunk",
        "Make the batch a multiple of the micro batch times the data-parallel ranks.",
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
        "With several forward passes before one backward, give DDP forward_sync_buffers=False (before 2.13, "
        "broadcast_buffers=False), or use SyncBatchNorm.",
    ),
    (
        "backward through the graph a second time",
        "A tensor that is kept between steps still has the last step's graph. Detach it, or add the losses "
        "up and call backward once.",
    ),
    (
        "Inplace update to inference tensor|Inference tensors (?:cannot|do not)",
        "A tensor that was made under inference_mode is used outside it. Use torch.no_grad() there, or clone "
        "the tensor.",
    ),
    (
        "empty parameter list|No inf checks were recorded",
        "No parameter of the optimizer gets a gradient. Create it after the model is moved, wrapped and "
        "unfrozen.",
    ),
    (
        "device type for generator",
        "The default device is the GPU, and the sampler's generator is the CPU's. Leave the default device "
        "alone, or give the DataLoader generator=torch.Generator('cuda').",
    ),
    (
        "Invalid device string: 'cuda:-1'",
        "The local rank was left at -1. Read it from os.environ['LOCAL_RANK'], and start the script with "
        "torchrun.",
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
        "still have inflight params|'status': '(?:NOT_AVAILABLE|INFLIGHT)'",
        "ZeRO-3 fetches parameters in the order of the first step, and this step ran other modules. Turn its "
        "prefetching off (stage3_prefetch_bucket_size 0), try another DeepSpeed, or use ZeRO-2.",
    ),
    (
        "Communication call has not been issued",
        "Some parameters got no gradient in this step, so Megatron's overlapped reduction never began. Turn "
        "overlap_grad_reduce off, or freeze them.",
    ),
    (
        "class input value .{0,40}checkpoint ?value",
        "The schedule differs from the checkpoint's. Pass --override-opt_param-scheduler for the new one, or "
        "--use-checkpoint-opt_param-scheduler for the old.",
    ),
    (
        "used a DP world",
        "A ZeRO checkpoint resumes only on as many ranks as wrote it. Use that many, or convert it with "
        "ds_to_universal.",
    ),
    (
        "flatten tensors with uniform dtype|uniform original parameter dtype",
        "FSDP needs one dtype in each unit. Cast the whole model, adapters included, or wrap those apart.",
    ),
    (
        "flatten tensors with uniform .requires_grad",
        "To mix frozen and trained parameters, give FSDP use_orig_params=True.",
    ),
    (
        "flatten integer dtype",
        "FSDP shards only floats. Store quantised weights as the model's dtype (bnb_4bit_quant_storage), or "
        "leave integer parameters out with ignored_states.",
    ),
    (
        "find the transformer layer class",
        "Name this model's own decoder layer in FSDP's transformer_layer_cls_to_wrap.",
    ),
    (
        "(?:^|: )Tensors must be (?:CUDA and dense|contiguous|non-overlapping)",
        "Give the collective tensor.cuda().contiguous(). For DDP, move the whole model to the GPU first.",
    ),
    (
        "CUDA-aware MPI support",
        "Use the nccl backend for the GPUs' tensors, or build PyTorch against an MPI that knows CUDA.",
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
        r"copying a param with shape torch\.Size\(\[0\]\)",
        "The checkpoint was saved under ZeRO-3 without gathering its weights. Convert it with "
        "zero_to_fp32.py, or save with stage3_gather_16bit_weights_on_model_save.",
    ),
    (
        r"'weight' must be 2-D|mat2 must be a matrix, got 1-D|size of tensor . \(0\)|torch\.Size\(\[0\]\)"
        "|storage of size 0|data is not allocated yet",
        "Under ZeRO-3 or FSDP a parameter is flat or empty outside its module's forward pass. Gather it, "
        "checkpoint activations with use_reentrant=False under FSDP, or use ZeRO-2.",
    ),
    (
        "DDPOptimizer backend",
        "Set torch._dynamo.config.optimize_ddp = False.",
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
