"""Fuzzes the block, shelf and manifest decoders with atheris (pip install atheris):

    python tools/fuzz.py block -max_total_time=60

Further arguments go to libFuzzer. An input chooses a part of the committed sample and replaces
it. Every checksum is then made right, so that the bytes reach the decoders, and the dataset is
read through every view. A finding is an error other than a TraceStoreError, a read that fails
although verify passes, a hang or a lack of memory. To repeat one, give the file that it leaves.
"""

import json
import logging
import random
import resource
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

with atheris.instrument_imports(include=["tracestore"]):
    import tracestore as ts
    from tests.format import forge
    from tests.format.make_sample import SAMPLE
    from tracestore.jobs.executors.engine import Engine
    from tracestore.jobs.summary import summarize
    from tracestore.jobs.verify import verify
    from tracestore.storage import checksummed_json
    from tracestore.storage.columnar.site_table import split_lines
    from tracestore.trace.site import KINDS

SOURCE = SAMPLE / "unsorted"
SHELVES = sorted(path.name for path in SOURCE.glob("*.sqlite"))
_MEMORY = 8 << 30
_ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 3, 2**31, 2**64, 0.5, float("nan"), "", "../x", "\ud800", "\x1b"),
    *([], [0], [2**20], [1] * 24, {}, {"a": 1}, ["json"], ["list"], ["opaque", "os"], "bool"),
    *(["constant", "2"], ["tensor", "float32", []], "complex64", "number", "Categorical", *KINDS),
]


def parts(target):
    """(shelf, key, bytes) for everything that an input of this target may replace."""
    if target == "manifest":
        for path in sorted(SOURCE.glob("*.json")):
            yield None, path.name, checksummed_json.canonical(forge.body_of(path.read_bytes()))
        return
    for name in SHELVES:
        shelf = forge.Forgery(SOURCE / name)
        if target == "block":
            yield from ((name, key, data) for key, data in shelf.blocks.items())
        else:
            records = {**shelf.records, "header": checksummed_json.canonical(shelf.header)}
            records["job"] = checksummed_json.canonical(forge.body_of(records["job"]))
            records["sites"] = b"[%s]" % b",".join(split_lines(records["sites"]))
            yield from ((name, key, data) for key, data in records.items())


def plant(path, name, key, data):
    """Raises ValueError for bytes that can't be sealed."""
    if name is None:
        (path / key).write_bytes(checksummed_json.seal(json.loads(data)))
        if key != "manifest.json":  # It would stand in for the other records.
            (path / "manifest.json").unlink()
        return
    with forge.editing(path / name) as shelf:
        if "/" in key:
            shelf.blocks[key] = data
        elif key == "header":
            shelf.header = dict(json.loads(data))
        elif key == "sites":
            sites = [checksummed_json.canonical(site).decode() for site in json.loads(data)]
            shelf.records[key] = "\n".join(sites).encode()
            forge.edit_records(path, lambda body: body["sites"].extend(sites))
        else:
            shelf.records[key] = checksummed_json.seal(json.loads(data)) if key == "job" else data


def views(dataset):
    """Everything that a reader may ask for, as functions."""
    yield lambda: (dataset.metadata, dataset.failures, dataset.addresses, repr(dataset))
    yield lambda: json.dumps(summarize(dataset._store))
    yield lambda: list(ts.TraceBatchSampler(dataset, 4, seed=0))
    for indices in (range(len(dataset)), range(3, len(dataset), 2)):
        batch = dataset.__getitems__(list(indices[:40]))
        yield lambda b=batch: (b.ids, b.log_importance_weights, b.packed())
        yield lambda b=batch: [e.values for kind in KINDS for e in b.by_address(kind).values()]
        for sub in batch.sub_batches:
            yield lambda s=sub: (s.latents(), s.latents(torch.float64), s.structure_hash)
            yield lambda s=sub: [s[key] for key in ("y", "image", "far", "dense") if key in s]
    for entry in batch.by_address().values():
        yield lambda e=entry: _distributions(e.parts)
    for trace in dataset.__getitems__(list(range(min(len(dataset), 40)))).traces:
        yield lambda t=trace: [(v.value, v.notes, repr(v)) for v in t.variables]


def _distributions(holders):
    for holder in holders:
        # Only a codec knows what its parameters mean, so verify can't vouch for them.
        with suppress(ts.TraceStoreError):
            _ = holder.distribution


def exercise(path):
    errors = []
    try:
        with ts.OfflineDataset(path, allow_incomplete=True) as dataset:
            for view in views(dataset):
                try:
                    view()
                except (ts.TraceStoreError, KeyError) as error:  # A key that some traces lack.
                    errors.append(error)
    except ts.TraceStoreError as error:
        errors.append(error)
    with suppress(ts.FormatVersionError, ts.DatasetNotFoundError):
        if verify(path, Engine()).ok:
            for error in errors:
                if not isinstance(error, ts.FormatVersionError) and "stored value" not in str(
                    error
                ):
                    raise AssertionError("verify passed what can't be read") from error


def mutate(data, most, seed):
    """Mostly keeps the input's choice of part and its length, and keeps JSON well-formed."""
    rng = random.Random(seed)
    if len(data) < 2 or rng.random() < 0.1:
        return atheris.Mutate(data, most)
    try:
        holder = [json.loads(data[1:])]
    except (ValueError, RecursionError):
        start = rng.randrange(1, min(len(data), rng.choice([200, len(data)])))
        piece = data[start : start + 8]
        changed = atheris.Mutate(piece, len(piece))
        return data[:start] + changed + data[start + len(changed) :]
    places = list(_places(holder))
    (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.15 and parent is not holder:
        del parent[key]
    else:
        parent[key] = json.loads(json.dumps(rng.choice([other[other_key], *_ODD_VALUES])))
    return (data[:1] + json.dumps(holder[0], separators=(",", ":")).encode())[:most]


def _places(value):
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in ("block", "shelf", "manifest"):
        sys.exit(__doc__)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    # libFuzzer ends the process itself, so the folder is left to the system's temporary files.
    choices, scratch = list(parts(sys.argv[1])), Path(tempfile.mkdtemp(prefix="fuzz-"))
    corpus, path = scratch / "corpus", scratch / "dataset"
    corpus.mkdir()
    for number, (_, _, data) in enumerate(choices):
        (corpus / str(number)).write_bytes(bytes([number]) + data)

    def test(data):
        if not data:
            return
        name, key, _ = choices[data[0] % len(choices)]
        shutil.copytree(SOURCE, path, dirs_exist_ok=True)
        try:
            plant(path, name, key, data[1:])
        except (ValueError, TypeError, RecursionError):
            return
        exercise(path)

    given = sys.argv[2:]
    inputs = [] if any(not argument.startswith("-") for argument in given) else [str(corpus)]
    arguments = [sys.argv[0], "-timeout=60", "-max_len=16384", *given, *inputs]
    atheris.Setup(arguments, test, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
