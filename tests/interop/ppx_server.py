"""A small simulator that speaks PPX, as a C++ one would, on a loopback port."""

import importlib
import threading
from contextlib import contextmanager

import flatbuffers
import numpy as np
import zmq
from pyprob.ppx.Distribution import Distribution
from pyprob.ppx.Message import Message
from pyprob.ppx.MessageBody import MessageBody
from pyprob.ppx.SampleResult import SampleResult


def _table(builder, kind, **fields):
    """Builds a table from text, lists of floats, flags, and (kind, fields) pairs for unions."""
    schema, built = importlib.import_module(f"pyprob.ppx.{kind}"), {}
    for name, value in fields.items():
        if isinstance(value, str):
            value = builder.CreateString(value)
        elif isinstance(value, np.ndarray):
            value = builder.CreateNumpyVector(value)
        elif isinstance(value, list):
            shape = np.array([len(value)], np.int32)
            value = _table(builder, "Tensor", Data=np.array(value, float), Shape=shape)
        elif isinstance(value, tuple):
            built[f"{name}Type"] = getattr(
                MessageBody if name == "Body" else Distribution, value[0]
            )
            value = _table(builder, value[0], **value[1])
        built[name] = value
    schema.Start(builder)
    for name, value in built.items():
        getattr(schema, f"Add{name}")(builder, value)
    return schema.End(builder)


def _message(kind, **fields):
    builder = flatbuffers.Builder(64)
    builder.Finish(_table(builder, "Message", Body=(kind, fields)))
    return bytes(builder.Output())


def _sample(address, name, distribution, control=True):
    fields = {"Address": address, "Name": name, "Distribution": distribution, "Control": control}
    body = (yield _message("Sample", **fields)).Body()
    result = SampleResult()
    result.Init(body.Bytes, body.Pos)
    return result.Result().Data(0)


def _simulate(totals):
    """Yields each reply, and is sent the request that follows it."""
    k = yield from _sample("[main+0x1f]", "k", ("Categorical", {"Probs": [0.5, 0.5]}))
    total = 0.0
    for _ in range(int(k) + 1):
        total += yield from _sample("[step+0x2a]", "", ("Normal", {"Mean": [0], "Stddev": [1]}))
    yield from _sample("[jitter]", "", ("Uniform", {"Low": [0], "High": [1]}), control=False)
    totals.append(total)
    yield _message("Tag", Address="[sum]", Name="total", Value=[total])
    likelihood = ("Normal", {"Mean": [total], "Stddev": [0.1]})
    yield _message("Observe", Address="[detector]", Name="y", Distribution=likelihood)
    yield _message("RunResult", Result=[total])


@contextmanager
def serving():
    """Yields the server's address, and the list of the totals that it has computed."""
    context, stop, totals = zmq.Context(), threading.Event(), []
    socket = context.socket(zmq.REP)
    port = socket.bind_to_random_port("tcp://127.0.0.1")

    def serve():
        while not stop.is_set():
            if not socket.poll(20):
                continue
            request = Message.GetRootAs(socket.recv(), 0)
            if request.BodyType() == MessageBody.Handshake:
                socket.send(_message("HandshakeResult", SystemName="test", ModelName="sum"))
            elif request.BodyType() == MessageBody.Run:
                run = _simulate(totals)
                socket.send(next(run))
            else:
                socket.send(run.send(request))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield f"tcp://127.0.0.1:{port}", totals
    finally:
        stop.set()
        thread.join()
        context.destroy(linger=0)
