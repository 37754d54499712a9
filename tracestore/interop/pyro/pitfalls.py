"""Notices, from one run to the next, what a Pyro model says that its stored traces can't hold.

Traces are made by running the model forwards. That loses whatever only weighs a run.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch

_RUNS_WITHOUT_OBSERVATION = 10
_MOST_SITES = 10_000


class Pitfalls:
    def __init__(self) -> None:
        self._first: dict[tuple[str, int], torch.Tensor] = {}
        self._uses: dict[str, int] = {}
        self._told: set[str] = set()
        self._runs, self._observed = 0, False

    def observation(self, message: Any, given: Any) -> None:
        self._observed = True
        plates = message["cond_indep_stack"]
        subsampled = any(plate.full_size not in (None, plate.size) for plate in plates)
        if not subsampled and self._varies(message["name"], given):
            self._warn(
                f"the obs= of {message['name']!r} changes from run to run, so it seems to be "
                "computed from latents. Stored traces ignore obs= and draw from the site's "
                "distribution, so move the latents into the distribution"
            )

    def ignored_factor(self, message: Any, log_factor: torch.Tensor) -> None:
        if self._varies(message["name"], log_factor):
            self._warn(
                f"the factor {message['name']!r} changes from run to run. Stored traces are drawn "
                "as if it weren't there, so a network trained on them doesn't know of it; "
                "write it as an observation if you can"
            )

    def end_run(self, observed: bool) -> None:
        """`observed` says whether the run made an observation outside Pyro."""
        self._uses.clear()
        self._runs, self._observed = self._runs + 1, self._observed or observed
        if self._runs == _RUNS_WITHOUT_OBSERVATION and not self._observed:
            self._warn(
                "the Pyro model makes no observation, so there is nothing to infer its latents "
                "from. A site with obs=None is a latent: pass data of any value to observe it"
            )

    def _varies(self, name: str, value: Any) -> bool:
        self._uses[name] = use = self._uses.get(name, 0) + 1
        value = torch.as_tensor(value)
        if (first := self._first.get((name, use))) is None:
            if len(self._first) < _MOST_SITES:
                self._first[name, use] = value.detach().clone()  # The model may reuse its buffer.
            return False
        # The number of data may depend on a latent.
        if first.shape != value.shape or torch.equal(first, value):
            return False
        return bool(((first != value) & ~(first.isnan() & value.isnan())).any())

    def _warn(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            warnings.warn(text, stacklevel=1)
