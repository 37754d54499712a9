"""One run of a PPX simulator, which asks for each of its choices and reports its observations."""

from __future__ import annotations

import re
from functools import lru_cache

import torch

from tracestore.errors import UnstorableError
from tracestore.interop.ppx import messages
from tracestore.interop.ppx.messages import Kind, Message
from tracestore.interop.ppx.process import Process
from tracestore.simulate.recorder import Recorder
from tracestore.trace.site import CACHED_SITES, TAG, UNCONTROLLED
from tracestore.trace.variable import Variable

#: How pyprob_cpp spells a function without a symbol, in code that is loaded at a random place.
_IN_MEMORY = re.compile(r"\(null\)\+0x[0-9a-f]{9,}")


def run(process: Process, recorder: Recorder) -> torch.Tensor | None:
    """Has the simulator run once, reports its statements to the recorder and returns its result."""
    uses: dict[str, int] = {}
    given: set[str | None] = set()
    message = process.ask(messages.RUN)
    while message.kind is not Kind.RUN_RESULT:
        uses[message.address] = use = uses.get(message.address, 0) + 1
        address = _address(message.address, use)
        if message.name in recorder.handler.observed and message.kind is not Kind.TAG:
            if message.name in given:
                raise ValueError(
                    f"several statements are named {message.name!r}, and observed has one value "
                    f"for them. Name them apart, or give each by its address, such as {address!r}"
                )
            given.add(message.name)
        if message.kind is Kind.SAMPLE and message.distribution is not None:
            reply = messages.sample_result(_sample(recorder, address, message))
        elif message.kind is Kind.OBSERVE:
            if message.distribution is None and message.value is None:
                raise process.failure(f"observed neither a value nor a distribution at {address!r}")
            recorder.observe_at(address, message.name, message.distribution, message.value)
            reply = messages.OBSERVE_RESULT
        elif message.kind is Kind.TAG:
            recorder.add(address, message.name, TAG, message.value, None)
            reply = messages.TAG_RESULT
        else:
            raise process.failure(f"broke the protocol with a {message.kind.name} message")
        message = process.ask(reply)
    return None if message.value is None else message.value.clone()


def _sample(recorder: Recorder, address: str, message: Message) -> torch.Tensor:
    """As in pyprob, a named choice may be observed, and so pruning keeps its value."""
    name, prior, handler = message.name, message.distribution, recorder.handler
    if name in handler.observed:
        return recorder.observe_at(address, name, prior, None)
    value = recorder.sample_at(address, name, prior, message.control, None)
    if name and not message.control and recorder.prune and not handler.keeps_outputs:
        recorder.variables.append(Variable(address, value, kind=UNCONTROLLED, name=name))
    return value


@lru_cache(maxsize=CACHED_SITES)
def _address(stem: str, use: int) -> str:
    if _IN_MEMORY.search(stem):
        raise UnstorableError(
            f"the address {stem!r} holds a place in memory, which changes whenever the simulator "
            "starts, because a function has no exported symbol. Link the simulator with -rdynamic, "
            "and if static functions or lambdas lead to its statements, with -no-pie too"
        )
    return f"{stem}__{use}"
