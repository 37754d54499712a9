"""Decides the learning rate, when to evaluate, and when a run of unknown length is over.

The rate warms up and then stays constant. It is cut whenever the validation loss stalls, and the
run is over when a few cuts in a row have brought no significant gain. The schedule depends only on
the steps and the losses, so every rank and every resumed run makes the same decisions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

LEARNING_RATE = 0.005
BETAS = (0.9, 0.99)
WEIGHT_DECAY = 0.05
#: The averaged weights cover about this share of the steps so far.
AVERAGED_SHARE = 0.1

_WARM_UP_STEPS = 20
#: Evaluations are at least this many steps apart, and at least this share of the steps so far.
_FEWEST_STEPS_BETWEEN, _SHARE_BETWEEN = 10, 0.08
#: Evaluations are also this many steps apart for each validation batch. Scoring a batch takes about
#: a third of a step, so they take under a tenth of the time.
_STEPS_PER_SCORED_BATCH = 4
#: A fall of the loss is significant if it is at least this many nats for each trace.
_LEAST_GAIN = 0.003
#: The fall must also be this share of the total fall so far, which is larger for long traces.
_LEAST_GAIN_SHARE = 0.001
#: The loss has stalled after this many evaluations and steps without a significant gain.
_STALLED_EVALUATIONS, _STALLED_STEPS = 2, 60
#: Each stall multiplies the learning rate by this factor.
_CUT = 0.5
#: The learning rate is never cut below this share of its peak.
_LOWEST_SHARE = 1 / 32
#: The run is over after this many stalls in a row, or at the latest after this many steps.
_MOST_STALLS, _MOST_STEPS = 3, 200_000


@dataclass
class Schedule:
    """The state of the schedule, as plain numbers that a checkpoint can store.

    Attributes:
        share: The share of the peak learning rate that the cuts have left.
        evaluated_at: The step of the last evaluation.
        gained: By how much the loss has fallen since the first evaluation.
        loss_to_beat: The validation loss at the last significant gain. The loss of the untrained
            network doesn't count, since training may first get worse than a good initialization.
        waiting_since: The step of the last significant gain or cut.
        misses: The number of evaluations since `waiting_since`.
        stalls: How often the loss has stalled since the last significant gain.
    """

    share: float = 1.0
    evaluated_at: int = 0
    gained: float = 0.0
    loss_to_beat: float = math.inf
    waiting_since: int = 0
    misses: int = 0
    stalls: int = 0

    @property
    def is_over(self) -> bool:
        return self.stalls >= _MOST_STALLS or self.evaluated_at >= _MOST_STEPS

    def rate_share(self, steps: int) -> float:
        """Returns the share of the peak learning rate to use after `steps` steps."""
        return self.share * min((steps + 1) / _WARM_UP_STEPS, 1)

    def is_due(self, steps: int, scored_batches: float) -> bool:
        """Returns whether an evaluation of `scored_batches` batches is due after `steps` steps."""
        affordable = _STEPS_PER_SCORED_BATCH * scored_batches
        between = max(_FEWEST_STEPS_BETWEEN, _SHARE_BETWEEN * self.evaluated_at, affordable)
        return steps >= self.evaluated_at + between

    def record(self, steps: int, loss: float | None) -> None:
        """Records an evaluation, and cuts the rate if the loss has stalled.

        `loss` is None if there are no validation traces. The rate is then never cut.
        """
        self.evaluated_at = steps
        if loss is None:
            return
        gain = self.loss_to_beat - loss
        if gain >= max(_LEAST_GAIN, _LEAST_GAIN_SHARE * self.gained):
            self.gained += gain if math.isfinite(gain) else 0
            self.loss_to_beat, self.waiting_since, self.misses, self.stalls = loss, steps, 0, 0
            return
        self.misses += 1
        if self.misses >= _STALLED_EVALUATIONS and steps >= self.waiting_since + _STALLED_STEPS:
            self.share = max(self.share * _CUT, _LOWEST_SHARE)
            self.waiting_since, self.misses, self.stalls = steps, 0, self.stalls + 1
