"""Defines the Pyro effect handler that passes a model's sample sites on to the recorder."""

from __future__ import annotations

import math
from functools import partial
from types import SimpleNamespace
from typing import Any

import pyro
import pyro.distributions as pd
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger

from tracestore.errors import UnstorableError
from tracestore.interop.pyro import sites
from tracestore.interop.pyro.observations import ObservationCheck
from tracestore.interop.pyro.params import initial_value
from tracestore.interop.pyro.trials import TrialHandler
from tracestore.simulate.recording.recorder import Recorder, active_recorder, note_unrecorded
from tracestore.simulate.values.densities import log_density
from tracestore.simulate.values.handlers import Handler, Statement
from tracestore.trace.distributions.equivalents import to_stored
from tracestore.trace.site import CONTROLLED, OBSERVED

# These keys are added to Pyro's messages, for the site's address and for the message as it was
# before any reparameterization.
_ADDRESS, _ORIGINAL = "tracestore_address", "tracestore_original"
_ROUNDING = 1e-6


class Listener(Messenger):
    """Records the sites of one run of a Pyro model.

    It is outside the model's own effect handlers, so it sees each site with its plates, scale and
    mask.

    Attributes:
        has_sample: Whether the run has had a sample site.
        conditioned: Whether the run has had an observation or a factor.
        params: The names of the run's param statements, in order.
    """

    def __init__(self, recorder: Recorder, observations: ObservationCheck) -> None:
        self._recorder, self._observations = recorder, observations
        self._trial = recorder.handler if isinstance(recorder.handler, TrialHandler) else None
        self.has_sample = self.conditioned = False
        self.params: list[str] = []
        #: The plates that have drawn a random subsample.
        self._subsampled: set[str] = set()
        #: The choices drawn from a `.mask(False)`, and whether a factor gives their density.
        self._masked_choices: list[Any] = []
        self._has_factor = False
        #: The distinct scales of the run's choices and observations, in order.
        self._scales: dict[Any, None] = {}
        self._has_observation = False
        #: What the factors add to the log weight, and what the scales of the choices add.
        self._factor_weight = self._scale_weight = 0.0
        #: The observation that a reparameterizer is working on.
        self._reparameterizing: Any = None

    def end_run(self) -> None:
        """Completes the weight of a run that has succeeded."""
        if self._scale_weight and (scale := self._common_scale()) is not None:
            self._recorder.log_weight += self._factor_weight / scale
        else:
            self._recorder.log_weight += self._factor_weight + self._scale_weight
        if self._has_factor:
            # Such a choice has no prior of its own, and its distribution only serves to draw it.
            for message in self._masked_choices:
                density = sites.unmask(message)[0].log_prob(message["value"])
                self._recorder.log_weight += _total(message, -density)

    def _common_scale(self) -> float | None:
        """Returns the scale that all choices and observations have, as when it normalizes a loss.

        Observations are drawn without their scale, so weighing the choices by it would give neither
        the scaled model nor the plain one. A run with given observations has no such scale.
        """
        if self._recorder.handler.observed or not self._has_observation:
            return None
        scales = torch.cat([torch.as_tensor(each).double().flatten() for each in self._scales])
        return float(scales[0]) if torch.allclose(scales, scales[0], _ROUNDING, 0) else None

    def _is_recording(self) -> bool:
        """Returns False for a site of another thread, or of a recording nested in this one."""
        return active_recorder() is self._recorder

    def _pyro_param(self, message: Any) -> None:
        if self._is_recording():
            name, *initial = message["args"]
            self.params.append(name)
            if initial and callable(initial[0]) and name not in pyro.get_param_store():
                message["args"] = name, partial(initial_value, name, initial[0])
            message["stop"] |= self._trial is not None

    def _pyro_post_param(self, message: Any) -> None:
        if self._trial is not None and self._is_recording():
            self._trial.note_param(message["name"])

    def _pyro_get_init_messengers(self, message: Any) -> None:
        """Adds a messenger to those that `poutine.reparam` calls before it rewrites a site."""
        if self._is_recording():
            early = SimpleNamespace(_process_message=self._before_reparam)
            message["value"] = [*(message["value"] or ()), early]

    def _before_reparam(self, message: Any) -> None:
        """Saves a site's message, and gives an observation its value, before the rewrite."""
        message.setdefault(_ORIGINAL, dict(message))
        if self._reparameterizing is None and sites.role_of(message) == OBSERVED:
            self._reparameterizing = message
            fn, given = message["fn"], message["value"]
            value = self._recorder.handler.observed.get(message["name"])
            if value is None:  # Plates around the reparameterizer haven't expanded it yet.
                shape = given.shape[: given.ndim - fn.event_dim]
                value = fn.expand(torch.broadcast_shapes(fn.batch_shape, shape)).sample()
            message["value"] = value

    def _undo_reparam(self, message: Any) -> bool:
        """Restores the role of a site that a reparameterizer has rewritten.

        Returns whether it is an observation that was drawn before the rewrite, and must keep its
        value.
        """
        if message is self._reparameterizing:
            self._reparameterizing = None
            if drawn := isinstance(sites.unmask(message)[0], pd.Delta):
                message["fn"] = message[_ORIGINAL]["fn"]
            return drawn
        was_latent = not message.get(_ORIGINAL, message)["is_observed"]
        rewritten = was_latent or self._reparameterizing is not None
        if rewritten and message["is_observed"] and sites.role_of(message) == OBSERVED:
            message["infer"] = {**message["infer"], "_deterministic": True}
            if was_latent:  # A flow leaves the site's density here, where others leave nothing.
                self._factor(message)
        return False

    def _pyro_sample(self, message: Any) -> None:
        """Handles a site before Pyro draws it. An observation's `obs=` is replaced by a draw."""
        if not self._is_recording():
            if active_recorder() is None:
                note_unrecorded(message["name"])
            return
        # The caller's own effect handlers mustn't see a trial run.
        message["stop"] |= self._trial is not None
        self.has_sample, drawn = True, self._undo_reparam(message)
        role, given = sites.role_of(message), None
        if role == OBSERVED and message["is_observed"]:
            self.conditioned, given = True, message.get(_ORIGINAL, message)["value"]
            message.update(is_observed=False, value=message["value"] if drawn else None, done=drawn)
            message["infer"] = {**message["infer"], "was_observed": True}
        if message["infer"].get("_do_not_trace"):
            return
        message[_ADDRESS] = self._recorder.address(message["name"])[0]
        if given is not None:
            self._note_given(message, torch.as_tensor(given))
        if role == CONTROLLED:
            self._recorder.count_choice()
        if role == sites.PLATE:
            self._note_plate(message)
        if role == sites.FACTOR:
            self._factor(message)
        elif type(self._recorder.handler) is not Handler:  # Converting the prior takes time.
            self._ask_handler(message, role, given)

    def _note_given(self, message: Any, given: torch.Tensor) -> None:
        """Keeps a site's `obs=` value, to check whether the model computes it from its choices."""
        fn = message["fn"]
        while hasattr(fn, "base_dist"):
            fn = fn.base_dist
        if type(fn) is pd.Delta and fn.v.shape == given.shape and torch.equal(fn.v, given):
            return  # This only records what the model computed, and a draw gives the same.
        if self._trial is not None:
            self._trial.given[message[_ADDRESS]] = given.detach().clone()
        elif not self._recorder.handler.may_compute(message[_ADDRESS]):
            self._observations.note(message[_ADDRESS], given, self._recorder.variables)

    def _note_plate(self, plate: Any) -> None:
        """Notes a plate that subsamples at random, and raises if observations were given."""
        fn = plate["fn"]
        if plate["value"] is None and fn.subsample_size is not None and fn.subsample_size < fn.size:
            self._subsampled.add(plate["name"])
            if self._recorder.handler.observed:
                raise ValueError(
                    f"the plate {plate['name']!r} draws a random subsample, so the given "
                    "observations can't be matched to its rows; run the model without "
                    "subsample_size"
                )

    def _factor(self, message: Any) -> None:
        """Adds a factor to the log weight, under the site's scale and mask."""
        fn, mask = sites.unmask(message)
        if mask is False:
            return
        self.conditioned = self._has_factor = True
        for plate in message["cond_indep_stack"]:
            if plate.name in self._subsampled:
                raise UnstorableError(
                    f"the factor {message['name']!r} is in the plate {plate.name!r}, which draws a "
                    "random subsample, so it would give the traces wrong weights; run the model "
                    "without subsample_size"
                )
        terms = scale_and_mask(fn.log_prob(message["value"]), message["scale"], mask)
        self._factor_weight += _total(message, terms)

    def _ask_handler(self, message: Any, role: str, given: Any) -> None:
        """Lets the recorder's handler set the value of a choice or an observation."""
        recorder, answer = self._recorder, None
        at = Statement((message[_ADDRESS],), message["name"])
        free = message["value"] is None and not (message["args"] or message["kwargs"])
        if role == OBSERVED:
            likelihood = _Likelihood(message)
            answer = None if given is None else recorder.handler.computed(at, likelihood, given)
            answer = answer or recorder.handler.observe(at, likelihood, None)
        elif role == CONTROLLED and free:
            answer = recorder.handler.choose(at, to_stored(sites.unmask(message)[0]))
        if answer is not None:
            message.update(value=recorder.accept(answer), done=True)

    def _pyro_post_sample(self, message: Any) -> None:
        """Records a site once it has its value."""
        if self._is_recording() and _ADDRESS in message:
            recorder = self._recorder
            recorder.keep(sites.to_variable(message, message[_ADDRESS], recorder.prune))
            if (role := sites.role_of(message)) in (CONTROLLED, OBSERVED):
                self._scales[_own_scale(message)] = None
                self._has_observation |= role == OBSERVED
            fn, scale = message["fn"], message["scale"]
            is_plain = type(scale) is float and scale == 1 and type(fn) is not pd.MaskedDistribution
            if not is_plain and role == CONTROLLED and hasattr(fn, "log_prob"):
                self._weigh_choice(message)

    def _weigh_choice(self, message: Any) -> None:
        """Adds the weight that a scaled choice needs, or notes a masked one for `end_run`.

        In Pyro's density, a scaled choice's prior is raised to the power of the scale. Drawing from
        the prior accounts for a power of one, and the weight supplies the rest.
        """
        (fn, mask), scale = sites.unmask(message), message["scale"]
        if mask is False and message["mask"] is None:
            self._masked_choices.append(message)
        elif isinstance(scale, torch.Tensor) or scale != 1:
            if not self._recorder.handler.observed:  # A subsample's rows are drawn as they are.
                scale = _own_scale(message)
            if (abs(torch.as_tensor(scale) - 1) > _ROUNDING).any():
                terms = scale_and_mask(fn.log_prob(message["value"]), scale - 1, mask)
                self._scale_weight += _total(message, terms)


def _own_scale(message: Any) -> Any:
    """Returns a site's scale without the part that makes up for subsampling."""
    scale = message["scale"]
    for plate in message["cond_indep_stack"]:
        if plate.full_size not in (None, plate.size):
            scale = scale * plate.size / plate.full_size
    return scale


def _total(message: Any, terms: torch.Tensor) -> float:
    """Returns the sum that a site adds to the log weight. Raises if it is NaN or plus infinity."""
    if not (total := float(terms.detach().double().sum())) < math.inf:
        raise ValueError(f"{message['name']!r} adds {total} to the log weight")
    return total


class _Likelihood:
    """Wraps a site's distribution so that it scores values under the site's scale and mask."""

    def __init__(self, message: Any) -> None:
        (self._fn, self._mask), self._scale = sites.unmask(message), message["scale"]
        self.base_dist = to_stored(self._fn)
        self.batch_shape = getattr(self._fn, "batch_shape", ())
        self.event_shape = getattr(self._fn, "event_shape", ())

    def sample(self, shape: tuple[int, ...] = ()) -> torch.Tensor:
        return self._fn.sample(torch.Size(shape))

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        if isinstance(self._mask, torch.Tensor):  # Data that is masked out may hold anything.
            counted = self._mask.reshape(self._mask.shape + (1,) * self._fn.event_dim)
            value = torch.where(counted, value, self._fn.sample())
        return scale_and_mask(log_density(self.base_dist, value), self._scale, self._mask)
