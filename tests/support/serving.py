"""Real vLLM with a tiny model, on test hosts, and the commands that the manual shows."""

import json
import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = ROOT / ".cache/serving"
MODEL = {
    "architectures": ["TinyForCausalLM"],
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 256,
    "dtype": "float32",
}
READY = "Application startup complete"
FOR_THE_TINY_MODEL = ("--skip-tokenizer-init", "--enforce-eager", "--host=127.0.0.1")


def from_the_manual(containing):
    """The words after `rankup run` of the one command in docs/launchers.md that has this in it."""
    text = (ROOT / "docs/launchers.md").read_text()
    (command,) = re.findall(rf"(?m)^\$ rankup run (.*{re.escape(containing)}.*)$", text)
    return shlex.split(command)


def install_tiny_model(directory):
    """As `./model`. Returns the variables that vLLM needs for it."""
    (directory / "model").mkdir()
    (directory / "model/config.json").write_text(json.dumps(MODEL))
    package = directory / "plugins/tiny-0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny\nVersion: 0\n")
    (package / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\ntiny = tiny_model:register\n"
        "[vllm.general_plugins]\ntiny = tiny_model:register_model\n"
    )
    (package.parent / "tiny_model.py").symlink_to(ROOT / "tests/serving/jobs/tiny_model.py")
    return {"PYTHONPATH": str(package.parent), "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}


def completion(token):
    """A command that asks for five tokens after this one."""
    body = {"prompt": [1, token], "max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
    return ("curl", "-sS", "--noproxy", "*", "--json", json.dumps(body), "127.0.0.1:8000/v1/completions")
