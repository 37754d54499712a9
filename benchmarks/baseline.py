"""What a user would write without `by_family`: an LSTM, and one proposal head for each address.

It is the baseline of `benchmarks.training`.
"""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Beta, Categorical, Normal, Uniform
from torch.nn import functional as F

import tracestore as ts


class Head(nn.Linear):
    """Learns a correction to the prior. It starts at zero, so a rare address proposes its prior."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class NormalHead(Head):
    def log_prob(self, state: Tensor, prior: Normal, value: Tensor) -> Tensor:
        shift, stretch = self(state).unbind(-1)
        loc, scale = prior.loc + prior.scale * shift, prior.scale * stretch.exp()
        return Normal(loc, scale, validate_args=False).log_prob(value)


class UniformHead(Head):
    def log_prob(self, state: Tensor, prior: Uniform, value: Tensor) -> Tensor:
        width = prior.high - prior.low
        place = ((value - prior.low) / width).clamp(1e-6, 1 - 1e-6)
        proposal = Beta(*self(state).exp().unbind(-1), validate_args=False)
        return proposal.log_prob(place) - width.log()


class CategoricalHead(Head):
    def log_prob(self, state: Tensor, prior: Categorical, value: Tensor) -> Tensor:
        return Categorical(logits=prior.logits + self(state), validate_args=False).log_prob(value)


def make_head(choice, width: int) -> Head:
    """The head for one entry of `dataset.addresses`."""
    match choice.family, choice.shape, list((choice.parameters or {}).values()):
        case "Normal", (), _:
            return NormalHead(width, 2)
        case "Uniform", (), _:
            return UniformHead(width, 2)
        case "Categorical", (), [(categories,)]:
            return CategoricalHead(width, categories)
    raise ValueError(
        f"there is no head for {choice.address!r} (family {choice.family}, shape {choice.shape}); "
        "this network takes scalar Normal, Uniform and Categorical choices of one form an address"
    )


class Encoder(nn.Module):
    """Embeds one observation. An image or a volume is first pooled to a coarse grid."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.pool = nn.Identity()
        if len(shape) in (2, 3):
            shape = tuple(min(side, 7) for side in shape)
            self.pool = (nn.AdaptiveAvgPool2d if len(shape) == 2 else nn.AdaptiveAvgPool3d)(shape)
        self.first, self.second = nn.Linear(math.prod(shape), width), nn.Linear(width, width)

    def forward(self, observed: Tensor) -> Tensor:
        pooled = self.pool(observed.float().unsqueeze(1)).flatten(1)
        return self.second(F.silu(self.first(pooled.asinh())))  # asinh tames heavy tails.


class HeadPerAddress(nn.Module):
    """Every layer is made here from `dataset.addresses`, without reading a trace. So all ranks
    have the same parameters from the start, which DistributedDataParallel needs.
    """

    def __init__(self, dataset: ts.OfflineDataset, width: int = 32) -> None:
        super().__init__()
        choices = [each for each in dataset.addresses.values() if each.kind == "controlled"]
        observed = [each for each in dataset.addresses.values() if each.kind == "observed"]
        if not choices or not observed or any(each.shape is None for each in observed):
            raise ValueError("this network needs choices, and observations of fixed shapes")

        # Addresses may hold dots, which a ModuleDict refuses, so layers go by number.
        self.numbers = {choice.address: number for number, choice in enumerate(choices)}
        self.heads = nn.ModuleList(make_head(choice, width) for choice in choices)
        self.observed = [each.address for each in observed]
        self.encoders = nn.ModuleList(Encoder(each.shape, width) for each in observed)
        self.address_embedding = nn.Embedding(len(choices), width)
        nn.init.normal_(self.address_embedding.weight, std=0.1)
        self.value_embedding = nn.Linear(1, width)
        self.core = nn.LSTM(width, width, batch_first=True)

    def forward(self, batch: ts.Batch) -> Tensor:
        context = sum(encode(batch[key]) for key, encode in zip(self.observed, self.encoders))
        weights = batch.log_importance_weights.exp().float()  # All 1 without prior inflation.
        return -(weights * self.score_by_address(batch, context)).mean()

    def score_by_address(self, batch: ts.Batch, context: Tensor) -> Tensor:
        """Each trace's log q. The core runs once on padded traces, a head once an address."""
        groups = batch.by_address().values()
        rows = torch.cat([group.rows for group in groups])
        positions = torch.cat([group.positions for group in groups])
        values = [group.values.float() for group in groups]
        numbers = [self.numbers[group.address] for group in groups for _ in range(len(group))]

        def padded(flat: Tensor) -> Tensor:
            table = flat.new_zeros(len(batch), int(positions.max()) + 1)
            return table.index_put_((rows, positions), flat)

        states = self.run_core(context, padded(rows.new_tensor(numbers)), padded(torch.cat(values)))
        # Indexing once and splitting spares backward a gradient the size of `states` for each head.
        states = states[rows, positions].split([len(group) for group in groups])
        scores = [
            self.head(group.address).log_prob(state, group.distribution, value)
            for group, state, value in zip(groups, states, values)
        ]
        return context.new_zeros(len(batch)).index_add(0, rows, torch.cat(scores))

    def run_core(self, context: Tensor, numbers: Tensor, values: Tensor) -> Tensor:
        """The state before each choice: [traces, choices] values give [traces, choices, width]."""
        previous = F.pad(values[:, :-1], (1, 0)).asinh().unsqueeze(-1)
        inputs = self.address_embedding(numbers) + self.value_embedding(previous)
        return self.core(inputs + context.unsqueeze(1))[0]

    def head(self, address: str) -> Head:
        return self.heads[self.numbers[address]]
