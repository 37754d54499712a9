"""zuko's spline flow, without the side effect of importing zuko.

That import turns off torch's checks of distributions for the whole program. A model would then
store draws from a negative scale, where it should fail.
"""

from typing import Any

from torch.distributions import Distribution

_checking = Distribution._validate_args

from zuko.flows import NSF  # noqa: E402

Distribution.set_default_validate_args(_checking)

__all__ = ["NSF", "keep_own_base"]


def keep_own_base(flow: NSF, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Makes `load_state_dict` ignore the stored buffers of a flow's base distribution.

    The buffers are constants, and zuko 1.6 changed their names.
    """
    for name in [name for name in state if name.startswith(f"{prefix}base.")]:
        del state[name]
    state.update(flow.base.state_dict(prefix=f"{prefix}base."))
