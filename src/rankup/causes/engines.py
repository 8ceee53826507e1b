"""Advice for an inference engine's error that does not show which of its parts is at fault."""

from __future__ import annotations

from rankup.causes.advice import ENGINES, Facts, fix, workaround
from rankup.report import Remedy

_WITHOUT_GRAPHS = {
    "vllm": "--enforce-eager",
    "sglang": "--disable-decode-cuda-graph --disable-prefill-cuda-graph, or before SGLang 1.0 "
    "--disable-cuda-graph",
}
_EAGER = ("--enforce-eager", "--disable-cuda-graph", "--disable-decode-cuda-graph")
_DIED = r"\bEngine ?(?:core|Dead|process|loop)|WorkerProc init|sigquit|scheduler is dead|Background loop"
# Those of vLLM and SGLang that are off by default, the youngest and least tried first.
_FEATURES = (
    *("--speculative-config", "--speculative-algorithm"),
    *("--kv-transfer-config", "--kv-offloading-size", "--enable-hierarchical-cache"),
    *("--enable-dbo", "--enable-two-batch-overlap", "--enable-eplb", "--enable-symm-mem"),
    *("--enable-torch-compile", "--enable-dp-attention", "--attn-dp-size", "--moe-a2a-backend"),
    *("--enable-expert-parallel", "--ep-size", "--data-parallel-size", "--dp-size"),
    *("--pipeline-parallel-size", "--pp-size", "--enable-lora", "--kv-cache-dtype"),
)


def without_options(facts: Facts) -> list[Remedy]:
    if not facts.serves:
        return []
    if not facts.options:
        which = "speculative decoding, the offloading of the KV cache, data or expert parallelism, LoRA"
    elif not (which := ", ".join(flag for flag in _FEATURES if facts.is_on(flag))):
        return []
    return [
        workaround(
            "Engines fail most often where two features meet. Leave out those that you turned on, one by "
            f"one: {which}.",
            cost="that feature",
        )
    ]


def without_custom_kernels(facts: Facts) -> list[Remedy]:
    """Inference engines communicate through kernels and CUDA graphs of their own."""
    if facts.engine not in _WITHOUT_GRAPHS and (facts.engine or facts.variant != "serving"):
        return []
    ways = [] if facts.is_on("--disable-custom-all-reduce") else ["with --disable-custom-all-reduce"]
    if not any(map(facts.is_on, _EAGER)):
        graphs = _WITHOUT_GRAPHS.get(facts.engine) or " or ".join(_WITHOUT_GRAPHS.values())
        ways.append(f"without CUDA graphs ({graphs})")
    return [workaround(f"Start the engine {', and '.join(ways)}.", cost="slower decoding")] if ways else []


def after_its_death(facts: Facts) -> list[Remedy]:
    """The usual cures, for when only an engine's notice of its worker's end is left."""
    if not facts.says(_DIED):
        return []
    flags = ENGINES[facts.engine or ("sglang" if facts.says("sigquit|scheduler") else "vllm")]
    return [
        workaround(
            f"An engine most often dies for lack of GPU memory. Shorten {facts.with_value(flags.length)}. "
            f"Lower {facts.with_value(flags.share)} if the GPU ran out, and raise it if the KV cache did.",
            cost="a smaller KV cache",
        ),
        fix("Update the engine and its kernels together, or go back to the last image that worked."),
    ]
