"""Lets a user's lambdas and closures reach workers that are spawned."""

from __future__ import annotations

import cloudpickle


class Portable:
    """Pickles its attributes with cloudpickle, whichever pickler is at work around it."""

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
