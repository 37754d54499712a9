"""Trains the inference network with Lightning.

    python examples/with_lightning.py DATASET FOLDER --devices 2

Checkpoints go to FOLDER, and the same command goes on from the last one.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import tracestore as ts
from tracestore.inference import InferenceNetwork


class Inference(lightning.LightningModule):
    def __init__(self, dataset: ts.OfflineDataset, batch_size: int) -> None:
        super().__init__()
        self.dataset, self.batch_size = dataset, batch_size
        self.network = InferenceNetwork(dataset)

    def train_dataloader(self):
        # This is no DataLoader, so Lightning leaves its sampler alone. It saves the loader's state.
        return ts.make_loader(self.dataset, self.batch_size, seed=0)

    def training_step(self, batch: ts.Batch) -> torch.Tensor:
        loss = self.network(batch)
        # Lightning can't work out the size of a Batch by itself.
        self.log("loss", loss, prog_bar=True, batch_size=len(batch))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.005, fused=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the inference network with Lightning.")
    parser.add_argument("dataset")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--checkpoint-every", type=int, metavar="STEPS", help="default: an epoch")
    options = parser.parse_args()

    saver = ModelCheckpoint(
        options.folder, every_n_train_steps=options.checkpoint_every, save_last=True
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=options.devices,
        strategy="ddp_find_unused_parameters_true",  # A batch uses only some of the heads.
        max_epochs=options.epochs,
        callbacks=[saver],
        logger=False,
    )
    last = options.folder / "last.ckpt"
    module = Inference(ts.OfflineDataset(options.dataset), options.batch_size)
    trainer.fit(module, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
