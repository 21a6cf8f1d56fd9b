"""A small Lightning job whose callback holds up every step. Needs `pip install lightning`."""

import time

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1))

    def training_step(self, batch):
        return (self.layers(batch) - batch[:, :1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class UploadMetrics(lightning.Callback):
    def on_train_batch_end(self, *_):
        time.sleep(0.05)  # Stands for a request to a tracking server.


def main():
    torch.set_num_threads(1)
    trainer = lightning.Trainer(
        max_epochs=1, callbacks=[UploadMetrics()], logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(Model(), DataLoader(torch.randn(50 * 256, 1024), batch_size=256))


if __name__ == "__main__":
    main()
