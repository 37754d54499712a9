"""Trains the inference network on a dataset, alone or on many ranks.

    python examples/train.py DATASET checkpoint.pt
    torchrun --standalone --nproc-per-node 2 examples/train.py DATASET checkpoint.pt

If it is stopped in any way, the same command goes on from the last checkpoint.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from network import VIEWS, InferenceNetwork
from torch.nn.parallel import DistributedDataParallel

import tracestore as ts


def train(options: argparse.Namespace) -> None:
    rank = dist.get_rank() if dist.is_initialized() else 0
    dataset = ts.OfflineDataset(options.dataset)
    loader = ts.make_loader(
        dataset, options.batch_size, seed=options.seed, num_workers=options.num_workers
    )
    torch.manual_seed(options.seed)
    network = InferenceNetwork(dataset)
    optimizer = torch.optim.Adam(network.parameters(), options.learning_rate, fused=True)

    # Nothing in a step is random, so these three are the whole state of a run.
    parts = {"loader": loader, "network": network, "optimizer": optimizer}
    if options.checkpoint.exists():
        restore(parts, options.checkpoint)
        say(f"rank {rank} resumes at {position(loader)}")

    loss_of = network
    if dist.is_initialized():
        # A batch uses the heads of its own addresses only, and each rank has other ones.
        loss_of = DistributedDataParallel(network, find_unused_parameters=True)

    while loader.epoch < options.epochs:  # Finishing an epoch advances it.
        for step, batch in enumerate(loader, 1):
            loss = loss_of(batch, options.view)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if rank == 0 and step % options.checkpoint_every == 0:
                save(parts, options.checkpoint)
                say(f"saved {position(loader)}, loss {loss.item():.3f}")
        if rank == 0:
            save(parts, options.checkpoint)

    say(f"rank {rank} ends with weights {digest(network)}")


def save(parts: dict, path: Path) -> None:
    """A kill at any moment leaves either the old checkpoint or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    with draft.open("wb") as file:
        torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def restore(parts: dict, path: Path) -> None:
    checkpoint = torch.load(path, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])


def position(loader) -> str:
    return "epoch {epoch}, step {step}".format_map(loader.state_dict())


def digest(network: torch.nn.Module) -> str:
    weights = torch.nn.utils.parameters_to_vector(network.parameters())
    return hashlib.sha256(weights.detach().numpy()).hexdigest()[:16]


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # One write, so that the lines of ranks never mingle.


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", help="a dataset's folder or URL; a sorted one is quicker")
    parser.add_argument("checkpoint", type=Path, help="a file that every rank can read")
    parser.add_argument("--epochs", type=positive, default=2)
    parser.add_argument("--batch-size", type=positive, default=64, help="for each rank")
    parser.add_argument("--learning-rate", type=float, default=0.005)
    parser.add_argument("--view", choices=VIEWS, default=VIEWS[0])
    parser.add_argument("--checkpoint-every", type=positive, default=50, metavar="STEPS")
    parser.add_argument("--num-workers", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    if "RANK" in os.environ:  # Set by torchrun.
        dist.init_process_group("gloo")
    try:
        train(options)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
