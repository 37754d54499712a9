"""Lets a user's lambdas and closures reach workers that are spawned."""

from __future__ import annotations

import pickle

from tracestore.simulate.model.pickling import dumps


class Portable:
    """Pickles its attributes with cloudpickle, whichever pickler is at work around it."""

    def __getstate__(self) -> bytes:
        return dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
