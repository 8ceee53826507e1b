"""An ordinary Trainer script, with dropout and ragged batches. See faults.py, and --help."""

import argparse
import os
import re
import time

import faults
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="out")
parser.add_argument("--steps", type=int, default=22)
parser.add_argument("--every", type=int, default=4)
parser.add_argument("--keep", type=int, help="save_total_limit")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--evaluate", type=int, help="every so many steps")
parser.add_argument("--pace", type=float, default=0.0, help="seconds that stand for a step's work")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--asks", action="store_true", help="resume from get_last_checkpoint, as the examples do")
options = parser.parse_args()


class Faults(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        self.first_step = state.global_step + 1
        first = next(each for each in model.parameters() if each.requires_grad)
        first.register_hook(lambda _: faults.strike(state.global_step + 1, "backward"))

    def on_step_begin(self, args, state, control, **_):
        time.sleep(options.pace)
        faults.strike(state.global_step + 1, "forward")

    def on_optimizer_step(self, args, state, control, **_):
        faults.strike(state.global_step + 1, "update")

    def on_step_end(self, args, state, control, **_):
        if os.environ.get("TIMES") and state.global_step == self.first_step:
            print(f"rank {faults.RANK} trains as process {os.getpid()}\n", end="", flush=True)
        if os.environ.get("TIMES") and faults.RANK == 0:
            print(f"step {state.global_step} at {time.time()}\n", end="", flush=True)

    def on_prediction_step(self, args, state, control, **_):
        faults.strike(state.global_step, "evaluation")

    def on_train_end(self, args, state, control, **_):
        faults.strike(state.global_step, "end")


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


faults.before_each_write(lambda path: (re.findall(r"checkpoint-(\d+)", path) or [""])[-1])
set_seed(0)
data = [torch.randint(1, 64, (4 + index % 13,)) for index in range(40)]
config = GPT2Config(
    vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
if options.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(
        model, LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    )
arguments = TrainingArguments(
    options.out,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    max_steps=options.steps,
    learning_rate=1e-2,
    lr_scheduler_type="inverse_sqrt",
    warmup_steps=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=options.accumulate,
    save_steps=options.every,
    save_total_limit=options.keep,
    eval_strategy="steps" if options.evaluate else "no",
    eval_steps=options.evaluate,
    disable_tqdm=True,
)
trainer = Trainer(
    model, arguments, data_collator=collate, train_dataset=data, eval_dataset=data[:4], callbacks=[Faults()]
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(options.out) if options.asks else None)
if faults.RANK == 0:
    print(f"weights {faults.digest(model)}", flush=True)
torch.distributed.barrier()
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
torch.distributed.destroy_process_group()
