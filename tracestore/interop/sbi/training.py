"""Trains one of sbi's trainers on a stored dataset.

sbi holds its simulations as tensors. Here it gets a small pilot sample in their place, for the
shapes, and its loaders are replaced by ones that read the dataset. That relies on how sbi's
trainers work inside, which is why the `sbi` extra pins its version.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from sbi.inference import MNLE, MNPE, NPE_B
from sbi.inference.trainers.nle.nle_base import LikelihoodEstimatorTrainer
from sbi.inference.trainers.npe import PosteriorEstimatorTrainer
from sbi.inference.trainers.nre.nre_base import RatioEstimatorTrainer
from sbi.inference.trainers.vfpe.base_vf_inference import VectorFieldTrainer
from sbi.utils import RestrictedPrior
from sbi.utils.sbiutils import ImproperEmpirical

from tracestore.interop.sbi.checks import Method, check
from tracestore.interop.sbi.rounds import Rounds
from tracestore.interop.sbi.simulations import Moments, Simulations
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.selection import as_list

_OF_POSTERIORS = (PosteriorEstimatorTrainer, VectorFieldTrainer)
_OF_LIKELIHOODS = (LikelihoodEstimatorTrainer, RatioEstimatorTrainer)
_APPEND_OPTIONS = ("proposal", "exclude_invalid_x", "from_round")


def train(
    trainer: Any,
    dataset: OfflineDataset,
    *,
    theta: str | Sequence[str] = "theta",
    x: str | Sequence[str] = "x",
    **options: Any,
) -> Any:
    """Trains an sbi estimator on a stored dataset, without loading the dataset into memory.

    It does what `trainer.append_simulations(theta, x).train()` does. As in sbi, each call adds a
    round, and trains on it together with the earlier ones. Passing the latest round again, as with
    `resume_training=True`, doesn't add it twice.

    Args:
        trainer: An NPE, NLE, NRE, FMPE or NPSE of sbi, or one of their variants.
        dataset: An `OfflineDataset`, or a part of one. theta and x must each have the same shape in
            all its traces.
        theta, x: The address or name of the parameters, and of the data. sbi gets them as float32
            tensors of shape [batch, ...], in which a scalar is [batch, 1]. With a list of
            addresses, the values are flattened and concatenated to [batch, features].
        options: The options of `trainer.train`, and `proposal`, `exclude_invalid_x` and
            `from_round` of `trainer.append_simulations`. `dataloader_kwargs` may hold a
            `collate_fn`, which works as in sbi, and options of `make_loader`.

    Returns:
        The trained estimator. `trainer.build_posterior()` then works as usual.

    Raises:
        ValueError: If the stored priors or weights don't match the trainer's prior or `proposal`.
    """
    if not isinstance(trainer, (*_OF_POSTERIORS, *_OF_LIKELIHOODS)):
        raise TypeError(
            f"expected an NPE, NLE, NRE, FMPE or NPSE of sbi, not a {type(trainer).__name__}"
        )
    if not isinstance(dataset, OfflineDataset):
        raise TypeError(f"expected an OfflineDataset, not a {type(dataset).__name__}")
    simulations = Simulations(dataset, tuple(as_list(theta)), tuple(as_list(x)))
    if not (len(dataset) and simulations.theta and simulations.x):
        raise ValueError("the dataset, theta and x must not be empty")
    appending = {name: options.pop(name) for name in _APPEND_OPTIONS if name in options}
    rounds = vars(trainer).get("get_dataloaders") or Rounds(trainer)
    identity, proposal = simulations.identity(), appending.get("proposal")
    if identity != rounds.latest[0] or proposal not in (None, rounds.latest[1]):
        stored = _append(trainer, simulations, **appending)
        rounds.stored[len(trainer._data_round_index) - 1] = stored
        rounds.latest = identity, proposal
        trainer.get_dataloaders = rounds
    with _z_scores_of_dataset(trainer, rounds):
        return trainer.train(**options)


def _append(
    trainer: Any,
    simulations: Simulations,
    proposal: Any = None,
    exclude_invalid_x: bool | None = None,
    **options: Any,
) -> Simulations:
    """Checks the simulations, gives the trainer their pilot, and returns those to train on."""
    method = _method(trainer, proposal)
    exclude = method.tolerates_exclusion if exclude_invalid_x is None else exclude_invalid_x
    if check(simulations, method, exclude) and exclude:
        simulations = simulations.valid()
    if method.learns_posterior:
        options["proposal"] = proposal
    trainer.append_simulations(*simulations.pilot(), exclude_invalid_x=exclude, **options)
    return simulations


def _method(trainer: Any, proposal: Any) -> Method:
    """Describes how a trainer would learn from a round. Raises if it can't take the proposal."""
    prior, name = trainer._prior, type(trainer).__name__
    if isinstance(prior, ImproperEmpirical):  # sbi's stand-in for a prior that wasn't given.
        prior = None
    if proposal is not None and prior is None:
        raise ValueError(f"a proposal needs the prior too: make the trainer as {name}(prior)")
    unrestricted = proposal._prior if isinstance(proposal, RestrictedPrior) else proposal
    from_prior = unrestricted is None or unrestricted is prior
    if isinstance(trainer, NPE_B) and not from_prior:
        raise NotImplementedError(
            "NPE_B weights its rounds by the simulations that it holds in memory; "
            "for several stored rounds use NPE"
        )
    learns_posterior = isinstance(trainer, _OF_POSTERIORS)
    accepts_nan = learns_posterior and trainer._nan_tolerant_x_embedding() is not None
    return Method(name, learns_posterior, from_prior, accepts_nan, prior, proposal)


@contextmanager
def _z_scores_of_dataset(trainer: Any, rounds: Rounds) -> Iterator[None]:
    """Makes the trainer standardize by the moments of all the training data, and not the pilot's.

    sbi takes its z-scores from the tensors that it builds a network with. So the pilot is shifted
    and scaled to those moments on its way there.
    """
    build = trainer._build_neural_net

    def build_from_rescaled(theta: torch.Tensor, x: torch.Tensor, **options: Any) -> Any:
        # Mixed estimators list the categories that they see, so their values must stay real ones.
        as_it_is = isinstance(trainer, MNLE | MNPE) or not x.isfinite().all()
        if len(trainer._data_round_index) == 1 and not as_it_is:
            theta, x = map(_rescaled, (theta, x), rounds.training[0].moments())
        return build(theta, x, **options)

    trainer._build_neural_net = build_from_rescaled
    try:
        yield
    finally:
        trainer._build_neural_net = build


def _rescaled(values: torch.Tensor, moments: Moments) -> torch.Tensor:
    """Shifts and scales each element of [n, ...] values to a mean and standard deviation."""
    mean, std = moments
    # An element that seldom varies may be constant in the pilot, and can't be scaled as it is.
    ramp = torch.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    varied = torch.where((values == values[0]).all(0), ramp, values.double())
    return (mean + std * (varied - varied.mean(0)) / varied.std(0)).float()
