import torch
from faults import commit_fault, finish
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        commit_fault(args.process_index, state.global_step)


torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (64, 8))]
arguments = TrainingArguments("out", use_cpu=True, max_steps=4, save_strategy="no", report_to="none")
Trainer(model, arguments, train_dataset=texts, callbacks=[Fault]).train()
finish(model)
