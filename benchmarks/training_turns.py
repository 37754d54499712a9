"""One contender of `network_costs`: it trains on a dataset for a turn, whenever it reads a line.

    python benchmarks/training_turns.py CHECKOUT DATASET NUM_TRACES

It prints the CPU-seconds that making the network took, and then each turn's traces a second. It
imports tracestore from the checkout, so it must use only calls that older versions have too.
"""

import sys
from pathlib import Path
from time import process_time


def main(checkout, path, num_traces):
    sys.path.insert(0, checkout)
    import torch

    import tracestore as ts
    from tracestore.inference import InferenceNetwork, train

    if Path(ts.__file__).resolve().parents[1] != Path(checkout).resolve():
        sys.exit(f"expected tracestore in {checkout}, but it was imported from {ts.__file__}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset, start = ts.OfflineDataset(path), process_time()
    network = InferenceNetwork(dataset)
    print(process_time() - start, flush=True)
    for seed, _ in enumerate(sys.stdin):
        start = process_time()
        history = train(network, dataset, num_traces=int(num_traces), seed=seed)
        print(history[-1].num_traces / (process_time() - start), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
