"""Small simulators that speak PPX as C++ ones would, through pyprob's generated schema.

    python ppx_server.py ADDRESS [MODEL [ARGUMENT ...]]

Each start adds its process id to the file that $PIDS names. $BUILD shifts the code offsets.
"""

import importlib
import importlib.util
import os
import random
import signal
import sys
import time

import flatbuffers
import numpy as np
import zmq

# Importing pyprob itself would take seconds.
sys.path += importlib.util.find_spec("pyprob").submodule_search_locations


def schema(name):
    return getattr(importlib.import_module(f"ppx.{name}"), name)


def table(builder, kind, **fields):
    """Builds a table from text, numbers, lists, flags, and (kind, fields) pairs for unions."""
    module, built = importlib.import_module(f"ppx.{kind}"), {}
    for name, value in fields.items():
        if isinstance(value, str):
            value = builder.CreateString(value)
        elif isinstance(value, np.ndarray):
            value = builder.CreateNumpyVector(value)
        elif isinstance(value, tuple):
            union = schema("MessageBody" if name == "Body" else "Distribution")
            built[f"{name}Type"] = getattr(union, value[0])
            value = table(builder, value[0], **value[1])
        elif not isinstance(value, bool):  # Like pyprob_cpp, it gives a scalar no shape.
            data = np.array(value, float)
            value = table(builder, "Tensor", Data=data.ravel(), Shape=np.array(data.shape, "i4"))
        built[name] = value
    module.Start(builder)
    for name, value in built.items():
        getattr(module, f"Add{name}")(builder, value)
    return module.End(builder)


def send(kind, **fields):
    builder = flatbuffers.Builder(64)
    builder.Finish(table(builder, "Message", Body=(kind, fields)))
    socket.send(builder.Output())


def receive():
    return schema("Message").GetRootAs(socket.recv(), 0)


def state(kind, offset, name, **fields):
    address = f"[forward()+{offset + int(os.environ.get('BUILD', 0)):#x}]"
    send(kind, Address=os.environ.get("CALLER", "") + address, Name=name, **fields)
    return receive().Body()


def sample(offset, name, distribution, control=True):
    body = state("Sample", offset, name, Distribution=distribution, Control=control)
    result = schema("SampleResult")()
    result.Init(body.Bytes, body.Pos)
    return result.Result().DataAsNumpy().tolist()


def observe(offset, name, likelihood, **value):
    state("Observe", offset, name, Distribution=likelihood, **value)


def normal(mean, stddev):
    return "Normal", {"Mean": mean, "Stddev": stddev}


def summing():
    [k] = sample(0x1F, "k", ("Categorical", {"Probs": [0.5, 0.5]}))
    total = sum(sample(0x2A, "", normal(0, 1))[0] for _ in range(int(k) + 1))
    sample(0x3B, "", ("Uniform", {"Low": 0, "High": 1}), control=False)
    state("Tag", 0x4C, "total", Value=total)
    observe(0x5D, "y", normal(total, 0.1))
    return total


def families():
    priors = {
        "Normal": {"Mean": [[0, 1, 2], [3, 4, 5]], "Stddev": 2},
        "Uniform": {"Low": 1, "High": 3},
        "Categorical": {"Probs": [1, 2, 3]},
        "Poisson": {"Rate": 4},
        "Bernoulli": {"Probs": 0.3},
        "Beta": {"Concentration1": 2, "Concentration0": 5},
        "Exponential": {"Rate": [1, 3]},
        "Gamma": {"Concentration": 2, "Rate": 5},
        "LogNormal": {"Loc": 1, "Scale": 0.5},
        "Binomial": {"TotalCount": 9, "Probs": 0.2},
        "Weibull": {"Scale": 2, "Concentration": 5},
    }
    received = [x for prior in priors.items() for x in sample(0x10, "", prior)]
    state("Tag", 0x20, "received", Value=received)
    sample(0x30, "noise", normal(0, 1), control=False)
    observe(0x40, "", normal(received[0], 1), Value=0.25)
    return 0


def gauss():
    """Given y, mu is normal with a mean of y / 2 and a variance of 1 / 2."""
    [mu] = sample(0x10, "mu", normal(0, 1))
    sample(0x20, "nuisance_a", normal(0, 1))
    observe(0x30, "y", normal(mu, 1))
    return mu


def repeating():
    [mu] = sample(0x10, "mu", normal(0, 1))
    for _ in range(2):
        observe(0x20, "y", normal(mu, 1))
    return mu


def without_likelihood():
    [mu] = sample(0x10, "mu", normal(0, 1))
    [noise] = sample(0x20, "", normal(0, 1), control=False)
    state("Observe", int(os.environ.get("LAST_OFFSET", 0x30)), "y", Value=mu + noise)
    return mu


def looping():
    total = sum(sample(0x10, "z", normal(0, 1))[0] for _ in range(2))
    observe(0x20, "y", normal(total, 1))
    return total


def offset(where, size=1e9):
    """Is like `gauss`, but one of its statements lies far from zero."""
    far = dict.fromkeys(["choice", "tag", "observation", "data"], 0) | {where: float(size)}
    mu = sample(0x10, "mu", normal(far["choice"], 1))[0] - far["choice"]
    state("Tag", 0x20, "time", Value=far["tag"] + mu)
    if where == "data":
        observe(0x30, "", normal(far["data"] + mu, 1), Value=far["data"] + 2)
    else:
        observe(0x30, "y", normal(far["observation"] + mu, 1))
    return mu


def noiseless():
    [k] = sample(0x10, "k", ("Bernoulli", {"Probs": 0.9}))
    observe(0x20, "y", normal(k, 1e-9))
    return k


def faulty(fault, kept=[]):  # noqa: B006
    """Goes wrong whenever its choice is over 1."""
    [x] = sample(0x10, "x", normal(0, 1))
    if x > 1:
        print(os.environ.get("SAYS", "." * 2000), end="\n1%\r2%\r")
        print("negative energy", flush=True)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "quit":
            sys.exit(3)
        elif fault == "hang":
            time.sleep(1000)
        elif fault == "reset":
            send("Reset")
            receive()
        elif fault == "leak":
            kept.append(b"x" * 20_000_000)
    observe(0x20, "y", normal(x + own.random() * bool(os.environ.get("OWN_NOISE")), 1))
    return x


def chain(steps, seconds=0):
    """Computes for some time. All distributions but the first differ from run to run."""
    [x] = sample(0x10, "start", ("Uniform", {"Low": -1, "High": 1}))
    for _ in range(int(steps)):
        [x] = sample(0x20, "", normal(x, 1))
    end = time.process_time() + float(seconds)
    while time.process_time() < end:
        pass
    observe(0x30, "y", normal(x, 0.1))
    return x


def serve(address, model="summing", *arguments):
    with open(os.environ.get("PIDS", os.devnull), "a") as file:
        print(os.getpid(), file=file)
    socket.bind(address)
    while True:
        if receive().BodyType() == schema("MessageBody").Handshake:
            send("HandshakeResult", SystemName="test", ModelName=model)
        else:
            send("RunResult", Result=globals()[model](*arguments))


if __name__ == "__main__":
    socket, own = zmq.Context().socket(zmq.REP), random.Random(0)
    serve(*sys.argv[1:])
