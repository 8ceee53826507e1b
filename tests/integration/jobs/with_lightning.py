import lightning
import torch
from faults import commit_fault, finish
from lightning.pytorch.plugins.environments import LightningEnvironment


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, step):
        commit_fault(self.global_rank, step)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
model = Model()
# Lightning would otherwise start MPI to look for a cluster, since mpi4py is installed, and that can hang.
place = {"accelerator": "cpu", "devices": 2, "plugins": [LightningEnvironment()]}
trainer = lightning.Trainer(**place, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=4))
finish(model)
