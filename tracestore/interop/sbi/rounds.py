"""Defines the loaders that replace an sbi trainer's own, and that read all of its rounds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tracestore.interop.sbi.simulations import Pairs, Simulations


class Rounds:
    """Replaces the `get_dataloaders` method of a trainer, for as long as the trainer lives.

    For each stored round, the trainer itself holds only a small pilot sample. The replacement
    stays, so that a later call of the trainer's own `train` doesn't take the pilot for the whole
    round. Rounds that the trainer was given as tensors stay with it.

    Attributes:
        stored: The stored rounds, by their position among the trainer's rounds.
        latest: The identity and the proposal of the stored round that was added last.
        training: The stored simulations that the latest loaders train on.
    """

    def __init__(self, trainer: Any) -> None:
        self.stored: dict[int, Simulations] = {}
        self.latest: tuple[Any, Any] = None, None
        self.training: list[Simulations] = []
        self._trainer, self._validation_fraction = trainer, 0.0

    def __call__(
        self,
        starting_round: int = 0,
        training_batch_size: int = 200,
        validation_fraction: float = 0.1,
        resume_training: bool = False,
        dataloader_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[RoundsLoader, RoundsLoader]:
        trainer = self._trainer
        # This splits the tensors that the trainer holds, and refuses to resume on other ones.
        type(trainer).get_dataloaders(
            trainer, starting_round, training_batch_size, validation_fraction, resume_training
        )
        if not resume_training:
            self._validation_fraction = validation_fraction
        training, validation = zip(*self._split(starting_round))
        self.training = [each.data for each in training if isinstance(each.data, Simulations)]
        return (
            RoundsLoader("training", training, training_batch_size, dataloader_kwargs or {}),
            RoundsLoader("validation", validation, training_batch_size, dataloader_kwargs or {}),
        )

    def _split(self, starting_round: int) -> Iterator[list[Part]]:
        """Yields the training and validation parts of each round from `starting_round` on."""
        trainer, start = self._trainer, 0
        rounds = zip(trainer._data_round_index, trainer._theta_roundwise, trainer._x_roundwise)
        for position, (number, theta, x) in enumerate(rounds):
            if number < starting_round:
                continue
            if position in self.stored:
                sides = self.stored[position].split(self._validation_fraction)
                yield [Part(side, len(side), number == 0) for side in sides]
            else:
                indices = (each - start for each in (trainer.train_indices, trainer.val_indices))
                own = (each[(each >= 0) & (each < len(x))] for each in indices)
                yield [Part((theta[rows], x[rows]), len(rows), number == 0) for rows in own]
            start += len(x)


class Part(NamedTuple):
    """Holds the training or the validation simulations of one round."""

    data: Simulations | Pairs
    size: int
    from_prior: bool


class RoundsLoader:
    """Yields full batches of `(theta, x, prior_mask)`, with the rounds shuffled together.

    A `collate_fn` among the options makes each batch from a list of such rows, as in sbi. The other
    options go to `make_loader`.
    """

    def __init__(
        self, purpose: str, parts: Iterable[Part], batch_size: int, options: Mapping[str, Any]
    ) -> None:
        parts = [part for part in parts if part.size]
        if not parts:
            raise ValueError(
                f"no simulation is left for {purpose}; add more, or change validation_fraction"
            )
        self._sizes = [part.size for part in parts]
        self.batch_size = min(batch_size, sum(self._sizes))
        options = dict(options)
        self._collate = options.pop("collate_fn", None)
        self._queues = [_RowQueue(part, self.batch_size, options) for part in parts]

    def __len__(self) -> int:
        return sum(self._sizes) // self.batch_size

    def __iter__(self) -> Iterator[Sequence[torch.Tensor]]:
        generator = np.random.default_rng(int(torch.randint(1 << 62, ())))
        left = np.array(self._sizes)
        for _ in range(len(self)):
            counts = generator.multivariate_hypergeometric(left, self.batch_size)
            left -= counts
            taken = [queue.take(count) for queue, count in zip(self._queues, counts) if count]
            batch = [torch.cat(column) for column in zip(*taken)]
            yield batch if self._collate is None else self._collate(list(zip(*batch)))


class _RowQueue:
    """Supplies a part's rows without end, in one shuffled pass after another."""

    def __init__(self, part: Part, batch_size: int, options: Mapping[str, Any]) -> None:
        self._from_prior = part.from_prior
        self._waiting: list[torch.Tensor] = []
        if isinstance(part.data, Simulations):
            passes = itertools.repeat(part.data.loader(batch_size, options))
            self._pieces = itertools.chain.from_iterable(passes)
        else:
            self._pieces = itertools.chain.from_iterable(
                map(_shuffled, itertools.repeat(part.data))
            )

    def take(self, count: int) -> list[torch.Tensor]:
        """Returns theta, x and the prior mask of the next `count` rows."""
        self._waiting = self._waiting or list(next(self._pieces))
        while len(self._waiting[0]) < count:
            self._waiting = [torch.cat(both) for both in zip(self._waiting, next(self._pieces))]
        taken = [each[:count] for each in self._waiting]
        self._waiting = [each[count:] for each in self._waiting]
        return [*taken, torch.full((count, 1), self._from_prior)]


def _shuffled(pairs: Pairs) -> list[Pairs]:
    order = torch.randperm(len(pairs[0]))
    return [(pairs[0][order].cpu(), pairs[1][order].cpu())]
