"""Trains an inference network on a dataset, alone or on many ranks.

    python examples/train.py DATASET FOLDER
    torchrun --standalone --nproc-per-node 2 examples/train.py DATASET FOLDER

If it is stopped in any way, the same command goes on from the checkpoint in FOLDER.
"""

import argparse
import os
from pathlib import Path

import tracestore as ts
from tracestore.inference import InferenceNetwork, train


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", help="a dataset's folder or URL")
    parser.add_argument("folder", type=Path, help="one that every rank can read")
    parser.add_argument("--num-traces", type=int, default=500_000, help="on all ranks together")
    parser.add_argument("--batch-size", type=int, default=256, help="for each rank")
    options = parser.parse_args()

    training, validation = ts.OfflineDataset(options.dataset).split([0.95, 0.05])
    network = InferenceNetwork(training)
    history = train(
        network,
        training,
        validation=validation,
        num_traces=options.num_traces,
        batch_size=options.batch_size,
        checkpoint=options.folder / "checkpoint.pt",
    )
    if os.environ.get("RANK", "0") == "0":  # Every rank has the same weights.
        network.save(options.folder / "network.pt")
        print(f"validation loss {min(entry.validation for entry in history):.3f}")


if __name__ == "__main__":
    main()
