"""`calibration`, which draws from a network for observations whose true choices are known."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference.network import typicality
from tracestore.inference.network.addresses import UNKNOWN
from tracestore.inference.network.core import Core
from tracestore.inference.network.network import InferenceNetwork, current_core
from tracestore.inference.network.script import require_script, traces_of
from tracestore.inference.results import ranks
from tracestore.inference.results.calibration import Calibration, RankedVariable
from tracestore.inference.results.lookup import Marginals
from tracestore.inference.sampling import model_free
from tracestore.inference.sampling.builds import rebuilding_hint, require_same_build
from tracestore.inference.sampling.conditioning import Conditioning, ObservationRoles
from tracestore.inference.sampling.plain import check_choices
from tracestore.inference.sampling.proposals import NetworkProposal
from tracestore.inference.sampling.runner import Runner
from tracestore.loading.batch.batch import joined, reweighted_rows
from tracestore.loading.sample import sample_batches
from tracestore.simulate.randomness.seeding import fresh_seed

#: The joint ranks use only this many of the draws, since scoring one encodes its observations anew.
_SCORED_DRAWS = 19
#: This many draws are kept for each trace, to show whether they follow the observations.
_KEPT_DRAWS = 4
#: Fewer traces than this can't show even a gross error, for all choices or for one.
_FEWEST_TRACES, _FEWEST_OF_CHOICE = 20, 10
#: Traces with importance weights are thinned to a sample of the prior, so this many times more of
#: them are read.
_OVERSAMPLING = 10


class _DrawnTraces(NamedTuple):
    """Holds the network's draws for the observations of m traces.

    Attributes:
        values: The draws by address, [m * draws, ...], with NaN where a draw lacks an element.
        truth, scored: The m traces, and the first few draws for each, as batches whose log
            densities can be compared.
    """

    values: dict[str, Tensor]
    truth: ts.Batch
    scored: ts.Batch


def calibration(
    network: InferenceNetwork,
    dataset: ts.OfflineDataset | ts.OnlineDataset,
    *,
    model: Any = None,
    num_traces: int = 1000,
    num_draws: int = 100,
    seed: int | None = None,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    vectorize: int | None = None,
) -> Calibration:
    """Tests a network's draws against simulations whose true choices are known.

    Each true value is ranked among the draws for its trace's observations. No likelihood corrects
    the draws, so this tests the network itself.

    Args:
        network: A trained network.
        dataset: A random sample of the model's simulations, such as a part from `split`. A slice
            of a sorted dataset isn't random, and can make a good network fail. Traces that the
            network was trained on are refused.
        model: The model, which is needed only if traces differ in their choices, or a prior depends
            on an earlier value. It then makes `num_draws` runs for each trace.
        num_traces: At most this many traces are used. More of them show smaller errors.
        num_draws: The number of draws for each trace.
        seed: Decides the draws and how ties are broken.
        args, kwargs: The arguments of the model.
        vectorize: If given, each call `model(n, *args, **kwargs)` makes this many runs.

    Returns:
        A `Calibration`, which prints as a table. Its `passed` says whether the ranks agree with an
        exact posterior, and `coverage(key, level)` and `plot()` give the details.
    """
    if not isinstance(network, InferenceNetwork):
        raise TypeError(
            f"calibration takes an InferenceNetwork first, not a {type(network).__name__}"
        )
    if not isinstance(dataset, ts.OfflineDataset | ts.OnlineDataset):
        raise TypeError(f"calibration takes a dataset second, not a {type(dataset).__name__}")
    core = current_core(network, "calibration").frozen()
    num_traces = whole_number("num_traces", num_traces, minimum=_FEWEST_TRACES)
    num_draws = whole_number("num_draws", num_draws)
    if model is None:
        require_script(core.blueprint)
    seed = fresh_seed() if seed is None else whole_number("seed", seed, minimum=0)
    random = np.random.default_rng(seed)
    tested = _tested_traces(network, core, dataset, num_traces, random)
    runner = None
    if not core.blueprint.script:
        runner = Runner(model, args, kwargs or {}, seed, 1, vectorize, 0, None, None)
    ranking = _Ranking(core, tested, torch.Generator().manual_seed(int(random.integers(2**32))))
    bar = tqdm(desc="calibrating", total=len(tested), unit="trace", disable=None, delay=1)
    with bar, closing(runner) if runner else nullcontext():
        for alike in tested.sub_batches:
            for rows in alike.rows.split(max(4 * core.batch_size // _SCORED_DRAWS, 1)):
                batch = reweighted_rows(tested, rows.numpy())
                if runner is None:
                    drawn = _without_model(core, batch, num_draws, int(random.integers(2**63)))
                else:
                    drawn = _with_model(core, batch, num_draws, runner)
                ranking.add(rows, drawn, num_draws)
                bar.update(len(rows))
    return ranking.result()


def _tested_traces(
    network: InferenceNetwork,
    core: Core,
    dataset: ts.OfflineDataset | ts.OnlineDataset,
    count: int,
    random: np.random.Generator,
) -> ts.Batch:
    """Returns up to `count` finite traces of a dataset that are as if drawn from the prior."""
    rows = np.arange(0)
    if len(dataset):
        [batch] = sample_batches(dataset, count, count)
        if batch.log_importance_weights.diff().any():
            [batch] = sample_batches(dataset, _OVERSAMPLING * count, _OVERSAMPLING * count)
        if network._record.seen.shares_traces(dataset, batch):
            raise ValueError(
                f"the network was trained on traces of {dataset!r}, so it would look better than "
                "it is. Simulate others with a new seed, or split some off before training"
            )
        logs = batch.log_importance_weights.numpy()
        rows = np.flatnonzero(random.random(len(batch)) < np.exp(logs - logs.max()))
        rows = np.sort(random.permutation(rows)[:count])
    if len(rows):
        require_same_build(core, batch)
        core.require_fit(reweighted_rows(batch, rows[: 4 * core.batch_size]), repr(dataset))
        pieces = np.array_split(rows, -(-len(rows) // (4 * core.batch_size)))
        finite = [core.read(reweighted_rows(batch, piece))[0].finite for piece in pieces]
        rows = rows[np.concatenate(finite)]
    if len(rows) < _FEWEST_TRACES:
        raise ValueError(
            f"calibration needs at least {_FEWEST_TRACES} finite traces from the prior, and has "
            f"{len(rows)} of {dataset!r}. Traces with importance weights count only in part"
        )
    return reweighted_rows(batch, rows)


def _without_model(core: Core, batch: ts.Batch, count: int, seed: int) -> _DrawnTraces:
    """Draws for traces whose observations have the same shapes."""
    blueprint, kept = core.blueprint, min(count, _SCORED_DRAWS)
    observed = _observations(core, batch)
    values = model_free.draw(core, observed, len(batch), count, seed).values
    truth = traces_of(blueprint, {address: batch[address] for address in values}, observed)
    repeated = {address: each.repeat_interleave(kept, 0) for address, each in observed.items()}
    first = {address: each[:, :kept].flatten(0, 1) for address, each in values.items()}
    flat = {address: each.flatten(0, 1).double() for address, each in values.items()}
    return _DrawnTraces(flat, truth, traces_of(blueprint, first, repeated))


def _with_model(core: Core, batch: ts.Batch, count: int, runner: Runner) -> _DrawnTraces:
    names = {address: name for name, address in core.blueprint.names.items()}
    observations, parts = _observations(core, batch), []
    for row in range(len(batch)):
        observed = {
            names.get(address, address): each[row] for address, each in observations.items()
        }
        proposal = NetworkProposal(core, observed)
        proposal.weighted = False
        made = runner.run(
            Conditioning(observed, proposal, ObservationRoles(), weighted=False), count
        )
        if not made.counts["known"]:
            raise ValueError(
                f"the network proposes none of this model's choices.{rebuilding_hint(core)}"
            )
        for check in check_choices(made.counts, core.blueprint.priors):
            if not check.passed:
                raise ValueError(f"the network's draws are no posterior. {check}")
        parts.append(made.batch)
    runs = joined(parts)
    require_same_build(core, runs)
    recorded = {core.addresses[address].observation for address in runs.by_address("observed")}
    for address in observations:
        number = core.addresses[address].observation
        if number not in recorded and core.blueprint.observations[number].required:
            raise ValueError(
                f"the model doesn't observe {names.get(address, address)!r}. If map_dataset added "
                "it to the traces, pass a model that records it too"
            )
    first = np.flatnonzero(np.arange(len(runs)) % count < _SCORED_DRAWS)
    return _DrawnTraces(_choices(core, runs), batch, reweighted_rows(runs, first))


def _observations(core: Core, batch: ts.Batch) -> dict[str, Tensor]:
    groups = batch.by_address("observed").items()
    return {a: each.values for a, each in groups if core.addresses[a].observation != UNKNOWN}


def _choices(core: Core, batch: ts.Batch) -> dict[str, Tensor]:
    """Returns the choices that a network proposes, with a row for each trace and NaN as padding."""
    variables, found = Marginals(batch), {}
    for address in batch.by_address():
        number = core.addresses[address].choice
        if number != UNKNOWN and core.blueprint.choices[number].kinds:
            found[address] = variables[address].with_nan()
    return found


class _Ranking:
    """Collects the ranks of the true values among the draws, for a few traces at a time."""

    def __init__(self, core: Core, tested: ts.Batch, generator: torch.Generator) -> None:
        self._core, self._generator, self._key_of = core, generator, Marginals(tested).key_of
        self._joint, self._features = torch.zeros(len(tested), dtype=torch.float64), torch.empty(0)
        self._values, self._made = dict[str, RankedVariable](), dict[str, RankedVariable]()
        for address, truth in _choices(core, tested).items():
            if (made := _is_made(truth, 1)).sum() >= _FEWEST_OF_CHOICE:
                self._values[address], self._made[address] = _unranked(truth), _unranked(made)

    @torch.no_grad()
    def add(self, rows: Tensor, drawn: _DrawnTraces, count: int) -> None:
        """Takes in `count` draws for each of some traces."""
        for address, ranked in self._values.items():
            shape = ranked.truth.shape[1:]
            draws = torch.full([len(rows) * count, *shape], math.nan, dtype=torch.float64)
            if (own := drawn.values.get(address)) is not None:
                common = tuple(map(slice, map(min, draws.shape, own.shape)))
                draws[common] = own[common]
            draws = draws.view(len(rows), count, *shape)
            for target, values in (ranked, draws), (self._made[address], _is_made(draws, 2)):
                target.ranks[rows] = ranks.rank(target.truth[rows], values, self._generator)
                target.draws[rows, :count] = values[:, :_KEPT_DRAWS]
        truth, draws = (-self._core(each)[0].view(len(rows), -1) for each in drawn[1:])
        self._joint[rows] = ranks.rank(truth[:, 0], draws, self._generator)
        features = typicality.features_of(self._core.read_observations(drawn.truth))
        if not self._features.numel():
            self._features = features.new_zeros(len(self._joint), features.shape[1])
        self._features[rows] = features

    def result(self) -> Calibration:
        variables = {self._key_of(address): each for address, each in self._values.items()}
        patterns = set[bytes]()  # Of the choices that are always made together, one will do.
        for address, each in self._made.items():
            pattern = torch.cat([each.truth[:, None], each.draws], 1).nan_to_num(1.0).bool().numpy()
            if not pattern.all() and pattern.tobytes() not in patterns:
                patterns.add(pattern.tobytes())
                variables[f"made({self._key_of(address)})"] = each
        if not variables:
            raise ValueError(f"no choice is made by {_FEWEST_OF_CHOICE} of the traces; use more")
        return Calibration(variables, self._joint, self._features)


def _is_made(values: Tensor, leading: int) -> Tensor:
    """Returns 1 for each value that has any element, and otherwise 0."""
    return (~values.isnan()).reshape(*values.shape[:leading], -1).any(-1).double()


def _unranked(truth: Tensor) -> RankedVariable:
    draws = truth.new_full([len(truth), _KEPT_DRAWS, *truth.shape[1:]], math.nan)
    return RankedVariable(torch.full_like(truth, math.nan), truth, draws)
