"""Statistical tests that tell how the places of a long value relate to one another.

Each compares a statistic of the data with the same statistic after their order is destroyed. The
data are [traces, places, channels], scaled.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

#: Fewer traces or places than these show nothing.
_FEWEST_TRACES, _FEWEST_PLACES = 40, 4
#: A test looks at so many channels, and that of correlations at about so many numbers.
_CHANNELS, _CORRELATED_NUMBERS = 8, 8_000_000
#: Places differ in scale if the spread of all of them is this many times that of one.
_OTHER_SCALE = 30
#: A change of a correlation is abrupt from this size on, after Fisher's transformation.
_ABRUPT = 0.4


def order_matters(data: Tensor, latents: Tensor) -> bool:
    """Returns False only if the places look exchangeable, so that a set encoder loses nothing.

    Args:
        latents: [traces, k]: the scaled values of some choices that lie on no axis.
    """
    if len(data) < _FEWEST_TRACES or data.shape[1] < _FEWEST_PLACES:
        return True
    generator = torch.Generator().manual_seed(0)
    shuffle = torch.rand(data.shape[:2], generator=generator).argsort(1)
    views = _views(data)
    shuffled = views.gather(2, shuffle.expand(views.shape))
    if depends_on_place(
        data, torch.cat([_centred(latents.T).T, torch.ones_like(data[:, :1, 0])], 1)
    ):
        return True
    for view, other in zip(views, shuffled):
        if _largest_factor(view) > 1.15 * _largest_factor(other):
            return True
    count = min(len(data), max(_CORRELATED_NUMBERS // (len(views) ** 2 * data.shape[1]), 30))
    lagged, by_chance = (_correlation(each[:, :count]) for each in (views, shuffled))
    return bool((lagged > (1 + 10 * count**-0.5) * by_chance).any())


def depends_on_place(data: Tensor, latents: Tensor) -> bool:
    """Returns whether some places go with one of the latents, [traces, k], more than others do."""
    if len(data) < _FEWEST_TRACES or not latents.numel():
        return False
    views = _views(data)
    leaning = (latents.T @ views).square() / (latents.square().T @ views.square() + 1e-12)
    return bool(leaning.mean(2).max() > 1 + 10 * data.shape[1] ** -0.5 or leaning.max() > 50)


def differ_in_scale(data: Tensor) -> bool:
    """Returns whether some places vary far less than all of them together, as columns in different
    units do. One scaling for all would hide those."""
    if len(data) < 8:
        return False
    spreads = data.std(0)
    varying = (data != data.median(0).values).sum(0) > len(data) / 2
    return bool((varying & (spreads * _OTHER_SCALE < data.flatten(0, 1).std(0))).any())


def line_up(choices: Tensor, data: Tensor) -> bool:
    """Returns whether each place of the choices has more to do with the same place of the data
    than with a distant one."""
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
    """Returns whether a choice's bond with the data changes abruptly from one place to the next.

    Shared weights can't learn that. They can learn a gradual change, as in a random walk, and one
    after the first place, which is often an initial state.
    """
    if len(data) < _FEWEST_TRACES or data.shape[1] < _FEWEST_PLACES:
        return False
    both = choices[..., :_CHANNELS], data[..., : 2 * _CHANNELS]
    choices, data = (F.normalize(each - each.mean(0), dim=0) for each in both)
    bonds = torch.einsum("npa,npb->pab", choices, data).clamp(-0.999, 0.999).atanh()
    return bool(bonds[1:].diff(dim=0).abs().max() > _ABRUPT + 12 * len(data) ** -0.5)


def _centred(data: Tensor) -> Tensor:
    return data - data.mean(1, keepdim=True)


def _views(data: Tensor) -> Tensor:
    """Returns the channels and their sizes as [views, traces, places], standardized in each trace.
    Many channels are blended into fewer."""
    if data.shape[2] > _CHANNELS:
        blend = torch.randn(data.shape[2], _CHANNELS, generator=torch.Generator().manual_seed(0))
        data = torch.cat([data @ blend.to(data), data[..., -1:]], 2)
    data = _centred(data)
    views = torch.cat([data, _centred(data.abs())], 2).movedim(2, 0)
    return views / (views.square().mean(2, keepdim=True).sqrt() + 1e-6)


def _correlation(views: Tensor) -> Tensor:
    """Returns for each pair of views their mean squared correlation, at the lag other than zero
    where that is largest."""
    spectra, places = torch.fft.rfft(views), views.shape[2]
    lagged = (torch.fft.irfft(each * spectra.conj(), places)[..., 1:] for each in spectra)
    return torch.stack([each.square().mean(1).amax(1) for each in lagged])


def _largest_factor(rows: Tensor) -> Tensor:
    """Returns the variance of the first principal component of at most 256 places."""
    rows = rows[:, :: -(-rows.shape[1] // 256)]
    return torch.linalg.eigvalsh(rows.T @ rows)[-1]
