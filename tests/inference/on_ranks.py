"""Trains as one rank of a job, and saves what came of it: on_ranks.py FOLDER BATCH_SIZE"""

import os
import sys
from dataclasses import astuple
from pathlib import Path

import torch
from torch import nn

import tracestore as ts
from tracestore.inference import InferenceNetwork, train

if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    dataset = ts.OfflineDataset(folder / "traces")
    encoder = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4))
    network = InferenceNetwork(dataset, width=8, encoders={"y": encoder})
    # This stands for a range that each rank has widened in another direction.
    ranges = network.core.statistics.tensors
    name, end = ("highest", 99.0) if rank else ("lowest", -99.0)
    network.register_forward_pre_hook(lambda *_: ranges.update({name: ranges[name].fill_(end)}))
    history = train(network, dataset, batch_size=int(sys.argv[2]), learning_rate=0.03)
    result = (
        list(map(astuple, history)),
        network.state_dict(),
        (ranges["lowest"][0], ranges["highest"][0]),
    )
    torch.save(result, folder / f"{rank}.pt")
