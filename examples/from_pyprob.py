"""An unchanged pyprob model: import its old files, add traces, train pyprob's network, infer."""

import tempfile
from pathlib import Path

import pyprob
from pyprob.distributions import Normal

import tracestore as ts
from tracestore.interop.pyprob import learn_inference_network


class UnknownMean(pyprob.Model):
    def forward(self):
        mean = pyprob.sample(Normal(0.0, 1.0), name="mean")
        pyprob.observe(Normal(mean, 0.5), name="y")
        return mean


def main(folder):
    pyprob.seed(0)
    model = UnknownMean()
    model.save_dataset(str(folder / "old"), 100, 50)  # Stands for the files that you have.

    imported = len(ts.import_dataset(folder / "old", folder / "traces"))
    ts.save_dataset(model, folder / "traces", 500, seed=0)
    dataset = ts.sort_dataset(folder / "traces", folder / "sorted")

    learn_inference_network(
        model,
        dataset,
        num_traces=1200,
        observe_embeddings={"y": {"dim": 16}},
        batch_size=32,
        learning_rate_init=0.01,
        proposal_mixture_components=2,
    )
    posterior = model.posterior_results(
        200,
        inference_engine=pyprob.InferenceEngine.IMPORTANCE_SAMPLING_WITH_INFERENCE_NETWORK,
        observe={"y": 1.5},
    )
    print(f"Trained on {len(dataset)} traces, {imported} of them imported")
    print(f"Posterior mean {float(posterior.mean):.2f}, where the exact one is 1.20")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
