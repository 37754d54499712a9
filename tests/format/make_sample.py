"""Made the committed sample in v1/: python -m tests.format.make_sample DESTINATION

The sample stands for the datasets that exist, so it is never made again. The expected values are
taken from the traces before they are stored.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributions as td
import xxhash

import tracestore as ts
from tracestore.trace.forms import CARRIERS

SAMPLE = Path(__file__).parent / "v1"
GENERATED = {"seed": 1, "prior_inflation": True, "prune": False}


class Homemade(td.Normal):
    """A family without a codec."""


def model():
    k = int(ts.sample("k", td.Categorical(torch.tensor([0.5, 0.3, 0.2]))))
    total = sum(ts.sample("z", td.Normal(0.0, 1.0)) for _ in range(k + 1))
    ts.sample("nuisance", td.Uniform(0.0, 1.0), control=False)
    ts.observe("y", td.Normal(total, 0.5))
    image = torch.zeros(32, 32)
    image[k, 3] = total
    ts.observe("image", None, image)
    ts.tag("label", f"class {k}")
    return total


def handmade():
    """Every dtype, kind of form and way of storing a large observation."""
    variable = ts.Variable
    dtypes = [variable(name, torch.tensor([1, 0, 3]).to(getattr(torch, name))) for name in CARRIERS]
    shifted = td.TransformedDistribution(
        td.Independent(td.Normal(torch.zeros(2), torch.ones(2)), 1),
        [td.ExpTransform(), td.AffineTransform(1.0, 2.0)],
    )
    nested = {"a": [1, 2.5, None, True], (1, 2): b"\x00\xff", "t": torch.arange(2), "é": "\n"}
    others = [
        variable("größe/😀", torch.tensor([3.0, 5.0]), shifted, name=None),
        variable("own", torch.tensor(-0.0), Homemade(0.0, 1.0), name="alias"),
        variable("none", torch.zeros(0, 2), notes={"scale": 0.5, "plate": ["data", 3]}),
        variable("nested", nested, kind="tag"),
        variable("array", np.array([[1.5, np.nan]]), kind="tag"),
        variable("number", 7, kind="tag"),
    ]
    far = torch.zeros(70_000)
    far[[0, 69_000]] = torch.tensor([1.0, 2.0])
    large = [
        variable("far", far, kind="observed"),
        variable("odd", torch.ones(2049, dtype=torch.uint8), kind="observed"),
    ]
    wide = [variable("dense", (torch.arange(13_000.0) % 7) + n, kind="observed") for n in (1, 2)]
    parts = [dtypes, others, large, [], wide[:1], wide[1:]]
    return [ts.Trace(variables, -0.25 * number) for number, variables in enumerate(parts)]


def describe(trace):
    """A trace as the independent reader gives it."""
    [sub] = ts.collate([trace]).sub_batches
    variables = [
        [
            [v.address, v.name, *json.loads(v._site.text)[2:]],
            v._value.decode() if v._site.value == ("json",) else v._value.hex(),
            v._distribution.hex(),
            v._notes.hex(),
        ]
        for v in trace.variables
    ]
    return {
        "id": trace.id,
        "structure": trace.structure_hash,
        "weight": trace.log_importance_weight,
        "latents": sub.latents().numpy().tobytes().hex(),
        "variables": variables,
    }


def abridge(described):
    """Long values become digests, to keep the expected values small."""
    variables = [
        [site, *(f"xxh3:{xxhash.xxh3_64_hexdigest(p.encode())}" if len(p) > 400 else p for p in ps)]
        for site, *ps in described["variables"]
    ]
    return {**described, "variables": variables}


def main(destination):
    raw = destination / "unsorted"
    ts.save_dataset(model, raw, 12, 6, metadata={"unit": "µm", "cut": 1e-05}, **GENERATED)
    with warnings.catch_warnings(), ts.TraceWriter(raw) as writer:
        warnings.simplefilter("ignore")
        for trace in handmade():
            writer.add(trace)
        writer.close()
    ts.save_dataset(model, raw, 4, seed=2)
    ordered = ts.sort_dataset(raw, destination / "sorted", num_files=2)
    traces = [*(ts.OnlineDataset(model, 12, **GENERATED)[n] for n in range(12)), *handmade()]
    traces += (ts.OnlineDataset(model, 4, seed=2)[n] for n in range(4))
    ids = [trace.id for trace in ts.OfflineDataset(raw)]
    lines = [json.dumps({**abridge(describe(t)), "id": i}) for t, i in zip(traces, ids)]
    (destination / "expected.jsonl").write_text("\n".join(lines) + "\n")
    order = [ids.index(trace.id) for trace in ordered]
    (destination / "sorted_order.json").write_text(json.dumps(order) + "\n")


if __name__ == "__main__":
    from tests.format import make_sample  # So that the model has the same name however it is run.

    make_sample.main(Path(sys.argv[1]))
