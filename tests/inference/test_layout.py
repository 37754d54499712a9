"""What a network decides from its dataset: encoders, shared weights and axes."""

import pytest
import torch
from torch.distributions import Dirichlet, Normal

import tracestore as ts
from benchmarks.exact_models import Clinics, Tracking
from tracestore.inference import InferenceNetwork


def network_for(model, path, count=600, **options):
    return InferenceNetwork(ts.save_dataset(model, path, count, seed=0, vectorize=count), **options)


def observing(function):
    def model(n):
        ts.observe("y", None, function(ts.sample("z", Normal(torch.zeros(n), 1.0))[:, None]))

    return model


def noise(z, *shape):
    return torch.randn(len(z), *shape)


BLOB = (-(torch.arange(24.0) - 9).square() / 20).exp()
OBSERVATIONS = {
    "few numbers": ("vector", lambda z: z + noise(z, 5)),
    "other units": ("vector", lambda z: (z + noise(z, 50)) * torch.logspace(-4, 4, 50)),
    "walk": ("series", lambda z: z + noise(z, 100).cumsum(1)),
    "curve": ("series", lambda z: z * torch.linspace(0, 1, 100) + noise(z, 100)),
    "waves": ("series", lambda z: (z.exp() * torch.arange(200) + 9 * noise(z, 1)).sin()),
    "late channel": (
        "series",
        lambda z: torch.cat([noise(z, 60, 5), noise(z, 60, 1).cumsum(1)], 2),
    ),
    "echo": ("series", lambda z: torch.stack([u := noise(z, 60), z * u.roll(2, 1)], 2)),
    "late signal": ("series", lambda z: z * (torch.arange(1500) > 1200) + noise(z, 1500)),
    "repeated measurements": ("set", lambda z: z + noise(z, 100)),
    "rows": ("set", lambda z: z[..., None] * noise(z, 100, 3)),
    "picture": ("image", lambda z: z[..., None] * BLOB.outer(BLOB) + 0.3 * noise(z, 24, 24)),
    "colours": ("image", lambda z: z[..., None, None] + noise(z, 3, 24, 24)),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_an_encoder_is_chosen_and_shown(name, tmp_path):
    encoder, function = OBSERVATIONS[name]
    assert f": {encoder} encoder" in repr(network_for(observing(function), tmp_path))


SLOPES = {
    "one for all rows": ("set", 1, lambda slopes: slopes),
    "a sum": ("set", 3, lambda slopes: slopes.sum(1, keepdim=True)),
    "one for each row": ("vector", 8, lambda slopes: slopes),
    "one for each half": ("vector", 2, lambda slopes: slopes.repeat_interleave(4, 1)),
    "one for a single row": ("vector", 1, lambda slopes: 1 + slopes * (torch.arange(8) == 3)),
}


@pytest.mark.parametrize("name", SLOPES)
def test_a_small_regression_is_a_set_only_if_its_rows_are_exchangeable(name, tmp_path):
    encoder, count, by_row = SLOPES[name]

    def model(n):
        x = ts.covariate("x", torch.randn(n, 8))
        slopes = by_row(ts.sample("slopes", Normal(torch.zeros(n, count), 1.0)))
        ts.observe("y", None, slopes * x + torch.randn(n, 8))

    assert repr(network_for(model, tmp_path)).count(f": {encoder} encoder") == 2


@pytest.mark.parametrize("encoder", ["series", "set", "image", "vector"])
def test_an_encoder_can_be_named_and_is_saved(encoder, tmp_path):
    model = observing(lambda z: z[..., None] + noise(z, 20, 6))
    network = network_for(model, tmp_path / "data", 50, encoders={"y": encoder})
    network.save(tmp_path / "network.pt")
    loaded = InferenceNetwork.load(tmp_path / "network.pt")
    batch = ts.collate(ts.OfflineDataset(tmp_path / "data"))
    assert f": {encoder} encoder" in repr(loaded)
    assert torch.equal(loaded.log_prob(batch), network.log_prob(batch))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [("lstm", "must be a torch module, 'series'"), ("image", "which the image encoder can't take")],
)
def test_an_encoder_that_does_not_suit_is_refused(encoder, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        network_for(observing(lambda z: z + noise(z, 5)), tmp_path, 20, encoders={"y": encoder})


@pytest.mark.parametrize("kind", [Tracking, Clinics])
def test_the_size_does_not_depend_on_the_length(kind, tmp_path):
    short, long = (network_for(kind(length), tmp_path / str(length), 200) for length in (40, 400))
    assert "shared weights, along y" in repr(short)
    assert [each.shape for each in short.parameters()] == [each.shape for each in long.parameters()]


def test_values_of_many_lengths_share_their_weights(tmp_path):
    def size(longest):
        def model():
            length = int(torch.randint(1, longest + 1, ()))
            ts.observe("y", Normal(ts.sample("z", Normal(torch.zeros(length), 1.0)).mean(), 0.5))

        dataset = ts.save_dataset(model, tmp_path / str(longest), 200, seed=0)
        return sum(each.numel() for each in InferenceNetwork(dataset).parameters())

    assert size(20) == size(200)


@pytest.mark.parametrize("looped", [False, True])
def test_places_that_differ_get_their_own_weights_and_a_good_start(looped, tmp_path):
    signs = torch.where(torch.arange(40) % 4 == 2, -1.0, 1.0)

    def model(n):
        if looped:
            x = torch.stack([ts.sample("x", Normal(torch.zeros(n), 1.0)) for _ in signs], 1)
        else:
            x = ts.sample("x", Normal(torch.zeros(n, 40), 1.0))
        ts.observe("y", Normal(signs * x, 0.5))

    network = network_for(model, tmp_path, 1000)
    assert "own weights, along y" in repr(network)
    exact = 40 * Normal(0.0, 0.2**0.5).entropy()  # The prior is 32 above this.
    assert network(ts.collate(ts.OfflineDataset(tmp_path)[:200])) < exact + 2


def measured(name, mean):
    ts.observe(name, Normal(mean, 0.3))


def latent(name, *shape):
    return ts.sample(name, Normal(torch.zeros(shape), 1.0))


def covariate_first(n):
    for step in range(20):
        dose = ts.covariate(f"dose{step}", torch.randn(n))
        measured(f"y{step}", latent(f"x{step}", n) + dose)


def counting_down(n):
    for step in reversed(range(20)):
        measured(f"y{step}", latent(f"x{step}", n))


def outer_loop_last(n):
    for step in range(10):
        for group in range(2):
            measured(f"y_{group}_{step}", latent(f"x_{group}_{step}", n))


def reversed_value(n):
    measured("y", latent("x", n, 40).flip(1))


def joined_values(n):
    measured("y", torch.cat([latent("x", n, 20), latent("v", n, 20)], 1))


def last_channel(n):
    x = latent("x", n, 40, 1)
    measured("y", torch.cat([torch.zeros(n, 40, 7), x], 2))


@pytest.mark.parametrize(
    "model",
    [covariate_first, counting_down, outer_loop_last, reversed_value, joined_values, last_channel],
)
def test_each_choice_finds_its_own_measurement_from_the_start(model, tmp_path):
    network = network_for(model, tmp_path, 2000)
    batch = ts.collate(ts.OfflineDataset(tmp_path)[:100])
    loss = network(batch) * len(batch) / len(batch.packed().values)
    assert loss < Normal(0.0, 0.287).entropy() + 0.3  # The prior is 1.25 above this.


def test_a_simplex_of_one_share_does_not_keep_the_others_from_being_proposed(tmp_path):
    def model():
        shares = ts.sample("shares", Dirichlet(torch.ones(int(torch.randint(1, 4, ())))))
        ts.observe("y", Normal(shares[0], 0.1))

    assert "prior" not in repr(InferenceNetwork(ts.save_dataset(model, tmp_path, 60, seed=0)))
