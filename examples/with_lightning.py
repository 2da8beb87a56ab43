"""A Lightning script (`pip install lightning`) that resumes by itself, whichever PC is lost. On each PC:

torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 examples/with_lightning.py

A number after the script's name sets the epochs.
"""

import os
import sys

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import rdzv


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.last_loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        return self.last_loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)

    def on_train_epoch_end(self) -> None:
        self.trainer.save_checkpoint("outputs/last.ckpt", weights_only=False)  # with the optimizer
        rdzv.keep_checkpoint("outputs/last.ckpt")
        print(f"Epoch {self.current_epoch + 1} on {self.trainer.world_size}: loss {self.last_loss:.4f}")


inputs = torch.rand(2048, 2, generator=torch.Generator().manual_seed(0)) * 4 - 2
loader = DataLoader(TensorDataset(inputs, inputs.prod(dim=1, keepdim=True).sin()), batch_size=32, shuffle=True)
devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
trainer = lightning.Trainer(
    max_epochs=int(sys.argv[1]) if sys.argv[1:] else 20,
    devices=devices,
    num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // devices,  # it changes as PCs come and go
    enable_checkpointing=False,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(Regression(), loader, ckpt_path=rdzv.last_checkpoint(), weights_only=True)  # which runs no code from it
