"""An ordinary Lightning script, which starts its second rank itself. See faults.py, and --help."""

import argparse
import time

import faults
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--every", type=int, help="save every so many steps, and keep all")
parser.add_argument("--resume")
options = parser.parse_args()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch, _):
        faults.strike(self.global_step + 1, "forward")
        return (self.net(batch) - batch.sum(1, keepdim=True)).square().mean()

    def on_save_checkpoint(self, _):
        faults.strike(self.global_step, "save")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


lightning.seed_everything(0)
model = Model()
keep_all = ModelCheckpoint("own", "{step}", every_n_train_steps=options.every, save_top_k=-1)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    plugins=[LightningEnvironment()],  # or it starts MPI, since mpi4py is installed, and that can hang
    max_epochs=4,
    accumulate_grad_batches=2,
    enable_progress_bar=False,
    enable_model_summary=False,
    callbacks=[keep_all] if options.every else [],
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=4), ckpt_path=options.resume)
if trainer.is_global_zero:
    print(f"weights {faults.digest(model)}", flush=True)
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
