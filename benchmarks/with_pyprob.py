"""The workloads under pyprob, stored pruned."""

import contextlib
import io
import signal
import warnings

import pyprob
import torch
from pyprob.nn import dataset as pyprob_dataset

from benchmarks import workloads
from benchmarks.harness import BATCH_SIZE


class Workload(pyprob.Model):
    def __init__(self, name):
        super().__init__()
        self.function = getattr(workloads, name)

    def forward(self):
        return self.function(_sample, _observe, pyprob.distributions)


def _sample(name, distribution):
    return pyprob.sample(distribution, address=name)


def _observe(name, distribution, value=None):
    # pyprob always draws an observation when it records for training, so a given one is a tag.
    if value is None:
        return pyprob.observe(distribution, name=name, address=name)
    return pyprob.tag(value, name=name, address=name)


@contextlib.contextmanager
def quietly():
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def close_files():
    """pyprob keeps its files open in a class, and the interpreter can't exit until they close."""
    while pyprob_dataset.OfflineDatasetFile.cache:
        pyprob_dataset.OfflineDatasetFile.cache.popitem()[1].close()


def generate(name, path, count):
    with quietly():
        Workload(name).save_dataset(str(path), count, count, prune_traces=True)
    return count


def sort(source, destination):
    """Opening computes the hashes, unless they are there from before."""
    for hashes in source.glob("pyprob_hashes*"):
        hashes.unlink()
    with quietly():
        dataset = pyprob_dataset.OfflineDataset(str(source))
        dataset.save_sorted(str(destination), num_traces_per_file=len(dataset))
    close_files()
    return len(dataset)


def reader(path, observations):
    """A function that reads an epoch into the same per-structure tensors as the other stores."""
    with quietly():
        dataset = pyprob_dataset.OfflineDataset(str(path))
    sampler = pyprob_dataset.TraceBatchSampler(dataset, BATCH_SIZE)

    def epoch():
        count = 0
        for indices in sampler:
            for traces in pyprob.nn.Batch([dataset[index] for index in indices]).sub_batches:
                torch.stack([_latents(trace) for trace in traces])
                for key in observations:
                    torch.stack([trace.named_variables[key].value for trace in traces])
                count += len(traces)
        return count

    return epoch


def _latents(trace):
    return torch.cat([each.value.reshape(-1).float() for each in trace.variables_controlled])


class _OutOfTime(Exception):
    pass


def train(model, path, observations, width, seconds):
    """Runs pyprob's LSTM trainer for so much CPU time, and returns the traces that it has seen."""

    def stop(*details):
        raise _OutOfTime

    with quietly():
        pyprob_dataset.OfflineDataset(str(path))  # The first opening computes hashes.
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    with contextlib.suppress(_OutOfTime), quietly():
        model.learn_inference_network(
            num_traces=10**9,
            inference_network=pyprob.InferenceNetwork.LSTM,
            dataset_dir=str(path),
            observe_embeddings={key: {"dim": width} for key in observations},
            batch_size=BATCH_SIZE,
            learning_rate_init=0.003,
            lstm_dim=width,
        )
    close_files()
    return model._inference_network._total_train_traces


def validation_loss(model, path):
    network = model._inference_network
    with quietly(), torch.no_grad():
        dataset = pyprob_dataset.OfflineDataset(str(path))
        batch = pyprob.nn.Batch([dataset[index] for index in range(len(dataset))])
        network._polymorph(batch)  # Untrained layers for the addresses that are new to it.
        total = float(network._loss(batch)[1])
    close_files()
    return total


def posterior(model, observed, count, network=True):
    engine = pyprob.InferenceEngine["IMPORTANCE_SAMPLING" + "_WITH_INFERENCE_NETWORK" * network]
    with quietly(), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        return model.posterior(count, inference_engine=engine, observe=observed)
