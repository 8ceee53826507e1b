"""Advice for an error in code that is not the user's: do without that part, or change its release."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rankup.causes.advice import Facts, fix, workaround
from rankup.report import Remedy

_INNERMOST = 3  # frames. Those further out are in every traceback of a model.
_MOST_PARTS = 2  # where two meet, doing without either may cure it

# What a part's files and errors are called, and how to do without it: in vLLM, in SGLang and elsewhere.
_PARTS = (
    (r"\baiter\b", "AMD's AITER kernels", "VLLM_ROCM_USE_AITER=0", "SGLANG_USE_AITER=0", ""),
    (
        r"_dynamo\.exc|BackendCompilerFailed|_inductor|_dynamo/(?!eval_frame)|/compilation/(?!cuda_graph)"
        r"|expected size \d+==\d+, stride",
        "torch.compile",
        "--enforce-eager",
        "leave out --enable-torch-compile",
        "set TORCHDYNAMO_DISABLE=1",
    ),
    (
        r"graph ?capture|stream is capturing|capturing (?:\w+ )?stream|during capture|StreamCapture"
        r"|Workspace is locked",
        "the capture of CUDA graphs",
        "--enforce-eager",
        "--disable-decode-cuda-graph (before 1.0, --disable-cuda-graph)",
        "run without CUDA graphs, or keep synchronisation and unfinished async_op work out of them",
    ),
    (
        r"custom_all_reduce|quick_all_reduce",
        "the engine's own all-reduce",
        "--disable-custom-all-reduce",
        "--disable-custom-all-reduce",
        "",
    ),
    (
        r"symm(?:etric)?_?mem",
        "symmetric memory",
        "VLLM_ALLREDUCE_USE_SYMM_MEM=0",
        "leave out --enable-symm-mem",
        "",
    ),
    (
        r"dp_att(?:ention|n)",
        "data-parallel attention",
        "",
        "leave out --attn-dp-size (before 1.0, --enable-dp-attention)",
        "",
    ),
    (
        r"device_allocator/cumem|memory_saver",
        "sleep mode",
        "leave out --enable-sleep-mode",
        "leave out --enable-memory-saver",
        "",
    ),
    (r"/lora/", "the engine's LoRA", "leave out --enable-lora", "leave out --enable-lora", ""),
    (
        r"radix_cache|prefix.cach",
        "the prefix cache",
        "--no-enable-prefix-caching",
        "--disable-radix-cache",
        "",
    ),
    (
        r"kv.cache.dtype(?:=(?!auto|None)| not)|kv.cache is not supported",
        "the KV cache's own type",
        "leave out --kv-cache-dtype",
        "leave out --kv-cache-dtype",
        "",
    ),
    (
        r"userbuffers",
        "the overlap of tensor-parallel transfers",
        "",
        "",
        "leave out --tp-comm-overlap, or keep it off multicast with UB_SKIPMC=1",
    ),
    (r"hipblaslt", "hipBLASLt", *["TORCH_BLAS_PREFER_HIPBLASLT=0"] * 3),
    (r"\bxet_get|hf_xet", "Hugging Face's Xet client", *["HF_HUB_DISABLE_XET=1"] * 3),
    (r"liger_kernel", "Liger's kernels", "", "", "turn use_liger_kernel off"),
    (
        r"transformer_engine.*fused_attn",
        "Transformer Engine's fused attention",
        "",
        "",
        "set NVTE_FUSED_ATTN=0",
    ),
    (r"\beplb", "the balancing of experts", "leave out --enable-eplb", "leave out --enable-eplb", ""),
    (r"deep_?ep\b", "DeepEP", "another --all2all-backend", "--moe-a2a-backend none", ""),
    (
        r"(?<![a-z])moe(?:[_/.]| backend)|FusedMoE|MoEMethod",
        "the experts' kernels",
        "another --moe-backend",
        "another --moe-runner-backend",
        "",
    ),
    (
        r"flashinfer/sampling|topk_topp",
        "FlashInfer's sampler",
        "VLLM_USE_FLASHINFER_SAMPLER=0",
        "--sampling-backend pytorch",
        "",
    ),
    (
        r"\b(?:b?mm|gemm)_fp[48]",
        "the quantised matrix kernels",
        "another --linear-backend",
        "another --fp8-gemm-backend or --fp4-gemm-backend",
        "",
    ),
    (r"deep_?gemm", "DeepGEMM", "VLLM_USE_DEEP_GEMM=0", "SGLANG_ENABLE_JIT_DEEPGEMM=0", ""),
    (
        r"flashinfer(?!/(?:sampling|fused_moe|gemm))|flash_?attn|flash.?attention|attention(?:/|.backend)"
        r"|xformers|\bsinks\b|batch_(?:prefill|decode)|paged.?attention|Selected backend",
        "the attention kernels",
        "another --attention-backend",
        "another --attention-backend",
        "in transformers, attn_implementation='sdpa'",
    ),
    (
        r"compressed.tensors|marlin|\bawq|gptq|modelopt|/quantization/|cutlass.(?:gemm|scaled|fp4)"
        "|Invalid thread config",
        "the kernels or the loader of this quantisation",
        "another --quantization, or weights in another format",
        "another --quantization, or weights in another format",
        "",
    ),
    (
        r"kv_connector|lmcache|hicache|hiradix",
        "the offloading or transfer of the KV cache",
        "leave out --kv-transfer-config",
        "leave out --enable-hierarchical-cache",
        "",
    ),
    (
        r"\beagle(?!/)|_mtp\b|\bmtp_|spec_decode|speculative",
        "speculative decoding",
        "leave out --speculative-config",
        "leave out --speculative-algorithm",
        "",
    ),
)


def without_the_part(facts: Facts) -> list[Remedy]:
    """If the error arose in a part that can be turned off or exchanged."""
    frames = re.findall(r'File "[^"\n]*|\S+\.py:\d+ ', facts.said)[-_INNERMOST:]
    # Users name their directories moe and lora too. Only an engine is often run from its source tree.
    frames = [
        each.rpartition("-packages" if "-packages" in each or facts.engine else "/")[2] for each in frames
    ]
    places = (facts.message, *reversed(frames), "" if frames else facts.said)
    return next(filter(None, (list(_parts_in(place, facts)) for place in places)), [])[:_MOST_PARTS]


def _parts_in(place: str, facts: Facts) -> Iterator[Remedy]:
    for mark, part, vllm, sglang, elsewhere in _PARTS:
        if not re.search(mark, place, re.IGNORECASE):
            continue
        # An excerpt may not show its engine, but only engines have most of these parts.
        ways = [elsewhere, vllm and f"in vLLM, {vllm}", sglang and f"in SGLang, {sglang}"]
        if vllm and vllm == sglang:
            ways[1:] = [f"in vLLM or SGLang, {vllm}"]
        how = {"vllm": vllm, "sglang": sglang}.get(facts.engine) or "; ".join(
            filter(None, ways[:1] if facts.frameworks or vllm == elsewhere else ways)
        )
        if how and not _is_already_so(how, facts):
            how = re.sub(r"(?<=another )--[\w-]+", lambda flag: facts.with_value(flag[0]), how)
            yield workaround(f"It arose in {part}, so do without: {how}.", cost="speed")


def _is_already_so(how: str, facts: Facts) -> bool:
    """An engine's modules are in its tracebacks even when their feature is off."""
    first, _, rest = how.partition(" ")
    if first == "leave":
        flag = rest.split()[1]
        return flag in facts.options and not facts.is_on(flag)
    name, _, value = first.partition("=")
    return facts.in_force({name: value}) if value else facts.is_on(first)


def another_stack(facts: Facts) -> Remedy:
    """For a fault in native code that nothing places."""
    return fix(
        f"Try a newer image, with its PyTorch and {'ROCm' if facts.on_amd else 'CUDA'}, or go back to the "
        "last one that worked."
    )


def another_release_of_it(facts: Facts) -> list[Remedy]:
    """Of the library that raised the error, or of the engine, which runs no code of the user's."""
    engine = facts.engine if facts.serves else ""
    elsewhere = facts.shows('File "') and not facts.shows(engine)  # in a program that runs the engine
    if engine and facts.library in ("", engine) and not elsewhere:
        return [fix(f"Update the engine, {engine}, or go back to the last release of it that worked.")]
    if not facts.library:
        return []
    return [
        fix(
            f"It was raised inside {facts.library}. Install the release of it that "
            f"{engine or 'the project'} asks for, or else a newer one."
        )
    ]
