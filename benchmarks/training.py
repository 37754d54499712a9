"""CPU time for the example network to reach a fixed validation loss, by view and by mix.

    python -m benchmarks.training

The untrained network proposes the prior, and the target is GAIN below the prior's loss.
"""

import argparse
import statistics
from collections import Counter
from itertools import islice
from pathlib import Path
from time import process_time

import torch

import tracestore as ts
from benchmarks import harness
from examples.network import VIEWS, InferenceNetwork

GAIN = 0.5
LEARNING_RATE = 0.005
STEPS_BETWEEN_VALIDATIONS = 10
METHOD = """\
CPU seconds on one thread, without validation. Training runs by_address, and the step that reaches
the target is interpolated between validations. Both views have the same gradients, so the seconds
for sub_batches are an estimate: those of by_address times the ratio of the two views' step times
on a sample of the same batches. Loading is the share of a step spent reading the batch, making
its tensors and making its distributions; the last two are timed on that sample, by asking a second
copy of each batch for all that the step asks for."""


class Run:
    """One seed and one mix on their way to the target."""

    def __init__(self, training, seed, mix):
        torch.manual_seed(seed)
        self.network = InferenceNetwork(training)
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, fused=True)
        self.training, self.seed, self.mix = training, seed, mix
        self.batches = self.endless_batches()
        self.losses, self.seconds, self.reading = [], [0.0], 0.0

    def endless_batches(self):
        loader = ts.make_loader(self.training, harness.BATCH_SIZE, seed=self.seed, mix=self.mix)
        while True:
            yield from loader

    def step(self, batch, view):
        self.optimizer.zero_grad()
        self.network(batch, view).backward()
        self.optimizer.step()

    def advance(self):
        start = process_time()
        for _ in range(STEPS_BETWEEN_VALIDATIONS):
            before = process_time()
            batch = next(self.batches)
            self.reading += process_time() - before
            self.step(batch, "by_address")
        self.seconds.append(self.seconds[-1] + process_time() - start)

    @torch.no_grad()
    def validate(self, batch):
        self.losses.append(float(self.network(batch)))

    @property
    def steps(self):
        return (len(self.seconds) - 1) * STEPS_BETWEEN_VALIDATIONS

    @property
    def arrived(self):
        return self.losses[-1] <= self.losses[0] - GAIN

    def outcome(self):
        """Steps and seconds to the target; for a run that was cut off, those that it was given."""
        before, after = self.losses[-2:]
        spare = (self.losses[0] - GAIN - after) / (before - after) if self.arrived else 0
        return {
            "arrived": self.arrived,
            "steps": self.steps - spare * STEPS_BETWEEN_VALIDATIONS,
            "seconds": self.seconds[-1] - spare * (self.seconds[-1] - self.seconds[-2]),
            "losses": [round(loss, 3) for loss in self.losses],
        }

    def sample_costs(self, count):
        """For each view, the mean seconds of a step and of its parts."""
        reading = self.reading / self.steps
        costs = {view: Counter(step=reading, reading=reading) for view in VIEWS}
        # A batch remembers some of what it has decoded, so each use gets its own copy.
        for copies in islice(zip(*(self.endless_batches() for _ in range(2 * len(VIEWS)))), count):
            for view, trained, touched in zip(VIEWS, copies[::2], copies[1::2]):
                start = process_time()
                self.step(trained, view)
                costs[view]["step"] += (process_time() - start) / count
                for part, seconds in touch(touched, view, self.network.observed).items():
                    costs[view][part] += seconds / count
        return costs


def touch(batch, view, observed):
    """The seconds that it takes to make what InferenceNetwork asks of a batch."""
    start = process_time()
    made = [batch[key] for key in observed]
    made += batch.mean_length_controlled, batch.log_importance_weights
    if view == "by_address":
        groups = batch.by_address().values()
        made += [(group.rows, group.positions, group.values) for group in groups]
        middle = process_time()
        made += [group.distribution for group in groups]
    else:
        subs = [(sub, sub.addresses, sub.rows, sub.latents()) for sub in batch.sub_batches]
        middle = process_time()
        made += [sub.distribution(address) for sub, addresses, *_ in subs for address in addresses]
    return {"tensors": middle - start, "distributions": process_time() - middle}


def measure(dataset, options):
    training, held_out = dataset.split([0.9, 0.1], seed=0)
    [validation] = ts.make_loader(held_out, len(held_out))
    outcomes, costs = ({mix: [] for mix in options.mixes} for _ in range(2))
    for seed in range(options.seeds):
        runs = [Run(training, seed, mix) for mix in options.mixes]
        for run in runs:
            run.validate(validation)
        # The mixes take turns, so that the machine's changing load falls on all alike.
        while going := [run for run in runs if not run.arrived and run.steps < options.max_steps]:
            for run in going:
                run.advance()
                run.validate(validation)
        for run in runs:
            outcomes[run.mix].append(run.outcome())
            costs[run.mix].append(run.sample_costs(options.sampled_steps))
            print(f"  seed {seed}, mix {run.mix}: {run.losses[-1]:.3f} at step {run.steps}")
    prior = runs[0].losses[0]
    mixes = {mix: summarize(outcomes[mix], costs[mix]) for mix in options.mixes}
    return {"prior_loss": prior, "target_loss": prior - GAIN, "mixes": mixes}


def summarize(outcomes, costs):
    summary = {
        "seeds_arrived": sum(outcome["arrived"] for outcome in outcomes),
        "steps": harness.spread([outcome["steps"] for outcome in outcomes]),
        "runs": dict(enumerate(outcomes)),
    }
    totals = {view: sum((cost[view] for cost in costs), Counter()) for view in VIEWS}
    for view, total in totals.items():
        ratio = total["step"] / totals["by_address"]["step"]
        summary[view] = {
            "seconds": harness.spread([ratio * outcome["seconds"] for outcome in outcomes]),
            "step_seconds": statistics.mean(ratio * o["seconds"] / o["steps"] for o in outcomes),
            "loading": {
                p: total[p] / total["step"] for p in ("reading", "tensors", "distributions")
            },
        }
    return summary


def show(name, result, seeds):
    print("{}: from {prior_loss:.2f} to {target_loss:.2f}".format(name, **result))
    print("  mix  view         steps  seconds (range)        reading  tensors  distributions")
    for mix, summary in result["mixes"].items():
        missed = seeds - summary["seeds_arrived"]
        note = f"  at least: {missed} of {seeds} seeds were cut off" if missed else ""
        for view in VIEWS:
            seconds = "{median:7.1f} ({min:.1f} to {max:.1f})".format(**summary[view]["seconds"])
            shares = "  ".join(f"{share:7.1%}" for share in summary[view]["loading"].values())
            steps = summary["steps"]["median"]
            print(f"  {mix:3}  {view:11}  {steps:5.0f}  {seconds:23}{shares}{note}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--results", type=Path, default=harness.RESULTS)
    parser.add_argument("--workloads", nargs="+", default=["decay", "grammar"])
    parser.add_argument("--mixes", nargs="+", type=int, default=[1, 4, 8, 64])
    parser.add_argument("--traces", type=int, default=8000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-steps", type=int, default=250)
    parser.add_argument("--sampled-steps", type=int, default=6)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)

    print(METHOD)
    results = {"method": " ".join(METHOD.split())}
    for name in options.workloads:
        dataset = ts.OfflineDataset(harness.sorted_copy(options.data, name, options.traces))
        results[name] = measure(dataset, options)
        show(name, results[name], options.seeds)
        harness.save(options, "training", results)


if __name__ == "__main__":
    main()
