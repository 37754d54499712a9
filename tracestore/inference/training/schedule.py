"""The learning rate, the evaluations and the end of a run whose length isn't known.

The rate warms up and then stays constant. It is cut whenever the validation loss stalls, and the
run is over when a few cuts in a row have brought no real gain. All of it depends on the steps and
the losses alone, so every rank and every resumed run decides alike.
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
#: Evaluations are at least so many steps apart, and at least this share of the steps so far.
_FEWEST_STEPS_BETWEEN, _SHARE_BETWEEN = 10, 0.08
#: A batch is scored in about a third of a step, so evaluations take under a tenth of the time.
_STEPS_PER_SCORED_BATCH = 4
#: A real gain is at least so many nats for each trace, and at least this share of all that was
#: gained since the first evaluation, which is more for long traces.
_LEAST_GAIN, _LEAST_GAIN_SHARE = 0.003, 0.001
#: The loss has stalled after so many evaluations and so many steps without a real gain.
_STALLED_EVALUATIONS, _STALLED_STEPS = 2, 60
#: A stall multiplies the rate by the first number, down to the second share of the full rate.
_CUT, _LOWEST_SHARE = 0.5, 1 / 32
#: The run is over at this many stalls in a row, or at the latest after so many steps.
_MOST_STALLS, _MOST_STEPS = 3, 200_000


@dataclass
class Schedule:
    """The state of the schedule, as plain numbers for a checkpoint.

    Attributes:
        share: The share of the full learning rate that the cuts have left.
        evaluated_at: The step of the last evaluation.
        gained: By how much the loss has fallen since the first evaluation.
        loss_to_beat: The validation loss at the last real gain. The untrained network's doesn't
            count, since training may have to get worse than a good start before it gets better.
        waiting_since, misses: The step of the last real gain or cut, and the evaluations since.
        stalls: How often the loss has stalled since the last real gain.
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
        """Returns the share of the full learning rate for the step that follows so many."""
        return self.share * min((steps + 1) / _WARM_UP_STEPS, 1)

    def is_due(self, steps: int, scored_batches: float) -> bool:
        """Says whether it is time for an evaluation, which would score so many batches."""
        affordable = _STEPS_PER_SCORED_BATCH * scored_batches
        between = max(_FEWEST_STEPS_BETWEEN, _SHARE_BETWEEN * self.evaluated_at, affordable)
        return steps >= self.evaluated_at + between

    def record(self, steps: int, loss: float | None) -> None:
        """Takes note of an evaluation. Without a validation loss the rate is never cut."""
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
