"""The public names are kept for good. A change may add lines to public_names.txt, or add a
keyword with a default to one. `python -m tests.test_interface` prints the file."""

import dataclasses
import inspect
import os

import torch

import tracestore as ts
from tests.support import ROOT
from tracestore import inference
from tracestore.cli.main import commands
from tracestore.inference.results.posterior import Posterior
from tracestore.inference.training.run import Losses
from tracestore.loading.addresses import Address
from tracestore.loading.batch.by_address import AddressBatch
from tracestore.loading.batch.by_family import FamilyBatch
from tracestore.loading.batch.packed import Packed, Padded
from tracestore.loading.loader import TraceLoader
from tracestore.loading.statistics import Statistics
from tracestore.storage.manifest.records import Failure

#: Users get these from tracestore and never make them, so their constructors aren't public.
RETURNED = [ts.Batch, ts.SubBatch, Address, AddressBatch, Packed, Padded, TraceLoader, Failure]
RETURNED += [FamilyBatch, Statistics, Posterior, Losses]


def signature(function):
    parameters = [
        p.replace(annotation=p.empty, default=... if type(p.default) is object else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} < {value.__base__.__name__}"
        return
    yield name if value in RETURNED else name + signature(value)
    members = {}
    for owner in reversed(value.__mro__) if inspect.isclass(value) else ():
        if owner.__module__.startswith("tracestore"):
            members.update(vars(owner))
    if dataclasses.is_dataclass(value):
        members.update({field.name: None for field in dataclasses.fields(value)})
    for member, each in sorted(members.items()):
        each = getattr(each, "__func__", each) if value is inference.InferenceNetwork else each
        if not member.startswith("_") and not isinstance(each, classmethod):
            yield f"{name}.{member}" + (signature(each) if inspect.isfunction(each) else "")


def public_lines():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    with torch.enable_grad():  # Importing BayesFlow turns it off.
        from tracestore.interop import bayesflow, pyprob, pyro, sbi

    named = {name: getattr(ts, name) for name in ts.__all__}
    named.update({each.__name__: each for each in RETURNED})
    for module in (pyprob, pyro, inference, sbi, bayesflow):
        named.update({f"{module.__name__}.{n}": getattr(module, n) for n in module.__all__})
    for name, value in named.items():
        yield from describe(name, value)
    for name in commands.list_commands(None):
        for option in commands.get_command(None, name).params:
            for flag in (*option.opts, *option.secondary_opts):
                if flag.startswith("-"):
                    yield f"tracestore {name} {flag}"


def test_the_public_names_and_signatures_are_those_that_were_released():
    assert list(public_lines()) == (ROOT / "tests/public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(public_lines()))
