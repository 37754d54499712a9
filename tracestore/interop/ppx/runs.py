"""Carries out one run of a PPX simulator, answering its choices and recording its statements."""

from __future__ import annotations

import re
import weakref
from functools import lru_cache

import torch

from tracestore.errors import UnstorableError
from tracestore.interop.ppx import messages
from tracestore.interop.ppx.messages import Message, MessageKind
from tracestore.interop.ppx.process import Process
from tracestore.interop.ppx.tensors import as_distribution, as_tensor, watch_rounding
from tracestore.simulate.recording.recorder import Recorder
from tracestore.trace.site import CACHED_SITES, TAG, UNCONTROLLED
from tracestore.trace.variable import Variable

#: Matches pyprob_cpp's name for a function without a symbol, in code that is loaded at a random
#: memory address.
_IN_MEMORY = re.compile(r"\(null\)\+0x[0-9a-f]{9,}")
#: How often each statement has been executed in a recorder's run. The count outlives a simulator's
#: run, because a Python model may call simulators several times.
_uses: weakref.WeakKeyDictionary[Recorder, dict[str, int]] = weakref.WeakKeyDictionary()


def run(process: Process, recorder: Recorder) -> torch.Tensor | None:
    """Runs the simulator once, passes its statements to the recorder, and returns its result."""
    uses, given = _uses.setdefault(recorder, {}), set[str | None]()
    message = process.ask(messages.RUN)
    while message.kind is not MessageKind.RUN_RESULT:
        uses[message.address] = use = uses.get(message.address, 0) + 1
        address = _address(message.address, use)
        if message.name in recorder.handler.observed and message.kind is not MessageKind.TAG:
            if message.name in given:
                raise ValueError(
                    f"several statements are named {message.name!r}, and observed has one value "
                    f"for them. Name them apart, or give each by its address, such as {address!r}"
                )
            given.add(message.name)
        if message.kind is MessageKind.SAMPLE and message.family is not None:
            reply = messages.sample_result(_sample(recorder, address, message))
        elif message.kind is MessageKind.OBSERVE:
            if message.family is None and message.value is None:
                raise process.failure(f"observed neither a value nor a distribution at {address!r}")
            _observe(recorder, address, message)
            reply = messages.OBSERVE_RESULT
        elif message.kind is MessageKind.TAG:
            recorder.add(address, message.name, TAG, as_tensor(message.value, exact=True), None)
            reply = messages.TAG_RESULT
        else:
            raise process.failure(f"broke the protocol with a {message.kind.name} message")
        message = process.ask(reply)
    return as_tensor(message.value, exact=True)


def _sample(recorder: Recorder, address: str, message: Message) -> torch.Tensor:
    """Returns the value for a sample message, and records it.

    As in pyprob, a named choice may be given as an observation, so pruning keeps its value.
    """
    name, handler = message.name, recorder.handler
    if name in handler.observed:
        return _observe(recorder, address, message)
    watch_rounding(message, recorder.rounding)
    value = recorder.sample_at(address, name, as_distribution(message), message.control, None)
    if name and not message.control and recorder.prune and not handler.keeps_outputs:
        recorder.keep(Variable(address, value, kind=UNCONTROLLED, name=name))
    return value


def _observe(recorder: Recorder, address: str, message: Message) -> torch.Tensor:
    """Records an observation and returns its value.

    The data of a posterior are scored in float64, since their likelihood may be very narrow.
    """
    handler = recorder.handler
    is_given = message.name in handler.observed or address in handler.observed
    has_own_data = message.value is not None and message.family is not None
    exact = is_given or (has_own_data and handler.keeps_outputs)
    if not exact:
        watch_rounding(message, recorder.rounding)
    likelihood, value = as_distribution(message, exact), as_tensor(message.value, exact)
    return recorder.observe_at(address, message.name, likelihood, value)


@lru_cache(maxsize=CACHED_SITES)
def _address(stem: str, use: int) -> str:
    """Returns the address of a statement's `use`-th execution, as pyprob would spell it."""
    if _IN_MEMORY.search(stem):
        raise UnstorableError(
            f"the address {stem!r} holds a place in memory, which changes whenever the simulator "
            "starts, because a function has no exported symbol. Link the simulator with -rdynamic, "
            "and if static functions or lambdas lead to its statements, with -no-pie too"
        )
    return f"{stem}__{use}"
