"""Trains the inference network with Accelerate.

    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py DATASET FOLDER

A checkpoint goes to FOLDER after each epoch, and the same command goes on from it.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

import tracestore as ts
from tracestore.inference import InferenceNetwork


def train(dataset: ts.OfflineDataset, folder: Path, epochs: int, batch_size: int) -> None:
    some_heads_rest = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(cpu=True, kwargs_handlers=[some_heads_rest])
    network = InferenceNetwork(dataset)
    optimizer = torch.optim.Adam(network.parameters(), 0.005, fused=True)
    network, optimizer = accelerator.prepare(network, optimizer)

    # The loader stays out of prepare(): it already gives each rank its share, on its device.
    loader = ts.make_loader(
        dataset,
        batch_size,
        seed=0,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
        device=accelerator.device,
    )
    accelerator.register_for_checkpointing(loader)
    if any(folder.glob("*")):
        accelerator.load_state(folder)

    while loader.epoch < epochs:  # Finishing an epoch advances it.
        for batch in loader:
            loss = network(batch)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
        accelerator.print(f"epoch {loader.epoch} of {epochs}, loss {loss.item():.3f}")
        accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.end_training()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the inference network with Accelerate.")
    parser.add_argument("dataset")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    options = parser.parse_args()
    train(ts.OfflineDataset(options.dataset), options.folder, options.epochs, options.batch_size)


if __name__ == "__main__":
    main()
