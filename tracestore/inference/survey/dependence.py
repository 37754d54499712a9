"""Statistical tests of how the places of an observation relate to each other and to the choices.

The survey chooses encoders and shared weights by them. A test compares a statistic with the value
that it would have by chance, for example after the places are shuffled. In all of them, `data`
holds scaled observations, [traces, places, channels].
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

#: With fewer traces or places than these, a test returns its default answer.
_FEWEST_TRACES, _FEWEST_PLACES = 40, 4
#: A test uses about this many channels.
_CHANNELS = 8
#: The test of lagged correlations uses about this many numbers, which bounds its time.
_CORRELATED_NUMBERS = 8_000_000
#: Places differ in scale if the spread of all of them is this many times the spread of one.
_OTHER_SCALE = 30
#: A correlation changes abruptly if its Fisher transformation changes by more than this.
_ABRUPT = 0.4


def order_matters(data: Tensor, latents: Tensor) -> bool:
    """Returns False only if the places look exchangeable, so that a set encoder loses nothing.

    Args:
        latents: The scaled values of some choices that lie on no axis, [traces, k].
    """
    if len(data) < _FEWEST_TRACES or data.shape[1] < _FEWEST_PLACES:
        return True
    generator = torch.Generator().manual_seed(0)
    shuffle = torch.rand(data.shape[:2], generator=generator).argsort(1)
    features = _features(data)
    shuffled = features.gather(2, shuffle.expand(features.shape))
    if depends_on_place(
        data, torch.cat([_centred(latents.T).T, torch.ones_like(data[:, :1, 0])], 1)
    ):
        return True
    for feature, other in zip(features, shuffled):
        if _top_eigenvalue(feature) > 1.15 * _top_eigenvalue(other):
            return True
    count = min(len(data), max(_CORRELATED_NUMBERS // (len(features) ** 2 * data.shape[1]), 30))
    lagged, by_chance = (_lagged_correlations(each[:, :count]) for each in (features, shuffled))
    return bool((lagged > (1 + 10 * count**-0.5) * by_chance).any())


def is_table(data: Tensor, latents: Tensor) -> bool:
    """Returns whether the places are exchangeable, and the channels of each belong together.

    Args:
        latents: The scaled values of some choices that lie on no axis, [traces, k].
    """
    if data.shape[2] < 2 or order_matters(data, latents):
        return False
    if depends_on_place(data[..., :-1] * data[..., -1:], latents):  # Rows may differ in slope.
        return False
    return any(are_aligned(data[..., n, None], data[..., :n]) for n in (1, data.shape[2] - 1))


def depends_on_place(data: Tensor, latents: Tensor) -> bool:
    """Returns whether a latent, [traces, k], correlates more with some places than with others."""
    if len(data) < _FEWEST_TRACES or not latents.numel():
        return False
    features = _features(data)
    scores = (latents.T @ features).square() / (latents.square().T @ features.square() + 1e-12)
    return bool(scores.mean(2).max() > 1 + 10 * data.shape[1] ** -0.5 or scores.max() > 50)


def differ_in_scale(data: Tensor) -> bool:
    """Returns whether some places vary far less than all the places together.

    Columns in different units do so. One scaling for all places would hide their variation.
    """
    if len(data) < 8:
        return False
    spreads = data.std(0)
    varying = (data != data.median(0).values).sum(0) > len(data) / 2
    return bool((varying & (spreads * _OTHER_SCALE < data.flatten(0, 1).std(0))).any())


def are_aligned(choices: Tensor, data: Tensor) -> bool:
    """Returns whether a choice correlates more with the data at its own place than far away.

    `choices` is [traces, places, channels], like `data`.
    """
    if len(data) < _FEWEST_TRACES:
        return True
    choices, data = _centred(choices[..., :_CHANNELS]), _centred(data[..., : 2 * _CHANNELS])
    steps = data.diff(dim=1, prepend=data[:, :1])
    data = _centred(torch.cat([data, data.abs(), steps], 2))
    choices, data = (each / (each.norm(dim=1, keepdim=True) + 1e-6) for each in (choices, data))
    near, far = (
        (choices.mT @ each).square().mean(0) for each in (data, data.roll(data.shape[1] // 2, 1))
    )
    return bool((near > (1.3 + 8 * len(data) ** -0.5) * far + 1e-6).any())


def differ_by_place(choices: Tensor, data: Tensor) -> bool:
    """Returns whether a choice's correlation with the data jumps from one place to the next.

    Shared weights can't learn such a jump. They can learn a gradual change, as in a random walk.
    They can also learn a jump after the first place, which is often an initial state.
    """
    if len(data) < _FEWEST_TRACES or data.shape[1] < _FEWEST_PLACES:
        return False
    both = choices[..., :_CHANNELS], data[..., : 2 * _CHANNELS]
    choices, data = (F.normalize(each - each.mean(0), dim=0) for each in both)
    correlations = torch.einsum("npa,npb->pab", choices, data).clamp(-0.999, 0.999).atanh()
    return bool(correlations[1:].diff(dim=0).abs().max() > _ABRUPT + 12 * len(data) ** -0.5)


def _centred(data: Tensor) -> Tensor:
    return data - data.mean(1, keepdim=True)


def _features(data: Tensor) -> Tensor:
    """Returns the channels and their absolute values, [features, traces, places].

    Each feature is standardized within each trace. Many channels are first reduced to a few by a
    random projection.
    """
    if data.shape[2] > _CHANNELS:
        generator = torch.Generator().manual_seed(0)
        projection = torch.randn(data.shape[2], _CHANNELS, generator=generator)
        data = torch.cat([data @ projection.to(data), data[..., -1:]], 2)
    data = _centred(data)
    features = torch.cat([data, _centred(data.abs())], 2).movedim(2, 0)
    return features / (features.square().mean(2, keepdim=True).sqrt() + 1e-6)


def _lagged_correlations(features: Tensor) -> Tensor:
    """Returns each pair of features' largest mean squared correlation at a nonzero lag."""
    spectra, places = torch.fft.rfft(features), features.shape[2]
    lagged = (torch.fft.irfft(each * spectra.conj(), places)[..., 1:] for each in spectra)
    return torch.stack([each.square().mean(1).amax(1) for each in lagged])


def _top_eigenvalue(rows: Tensor) -> Tensor:
    """Returns the unnormalized variance of the first principal component of [traces, places].

    At most 256 evenly spaced places are used.
    """
    rows = rows[:, :: -(-rows.shape[1] // 256)]
    return torch.linalg.eigvalsh(rows.T @ rows)[-1]
