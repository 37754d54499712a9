"""zuko's spline flow, without the side effect of importing zuko.

That import turns off torch's checks of distributions for the whole program. A model would then
store draws from a negative scale, where it should fail.
"""

from torch.distributions import Distribution

_checking = Distribution._validate_args

from zuko.flows import NSF  # noqa: E402

Distribution.set_default_validate_args(_checking)

__all__ = ["NSF"]
