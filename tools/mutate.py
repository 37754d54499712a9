"""Damages copies of a dataset at random, and checks that each gives the right data or an error that
names the damaged file: python tools/mutate.py --count 10000

Each mutation follows from the seed and its number, so `--first N --count 1` repeats one.
"""

from __future__ import annotations

import argparse
import faulthandler
import logging
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.distributions import Categorical, Normal

import tracestore as ts
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.repair import repair
from tracestore.jobs.verify import verify

#: Most of a small shelf is unused, so some flips aim at bytes that aren't zero.
WEIGHTS = {"flip": 6, "flip in use": 8, "truncate": 2, "remove": 1, "swap": 1, "foreign": 2}
_HANG_SECONDS = 120


def model() -> None:
    k = int(ts.sample("k", Categorical(torch.ones(3))))
    spots = ts.sample("spots", Normal(torch.zeros(k + 1), 1.0))
    image = torch.zeros(32, 32)
    image[k, : k + 1] = spots
    ts.observe("image", None, image)
    ts.observe("noise", Normal(torch.zeros(2500), 1.0))
    ts.tag("label", f"class {k}")


def build(folder: Path, seed: int) -> None:
    """An unsorted dataset of two jobs and its sorted copy, in `ours`. Those in `theirs` hold other
    traces, and the unsorted one has the same names and sizes of files."""
    for name, inflated in (("ours", False), ("theirs", True)):
        raw, options = folder / name / "unsorted", {"prior_inflation": inflated}
        ts.save_dataset(model, raw, 24, 12, seed=seed, metadata={"whose": name}, **options)
        ts.save_dataset(model, raw, 4, 4, seed=seed + 1, **options)
        ts.sort_dataset(raw, folder / name / "sorted", num_files=2)


def mutate(path: Path, theirs: Path, kind: str, rng: random.Random) -> list[str]:
    """Damages the dataset, and returns the names of the files that it touched."""
    files = sorted(path.iterdir())
    target = rng.choices(files, [3 if file.suffix == ".sqlite" else 1 for file in files])[0]
    data = bytearray(target.read_bytes())
    if kind.startswith("flip"):
        at = rng.randrange(len(data))
        if kind == "flip in use":
            # SQLite's own structures are at the two ends of a page.
            page = at - at % 8192
            near = (*range(page, page + 160), *range(page + 7900, page + 8192))
            if target.suffix == ".sqlite":
                at = rng.choice([place for place in near if data[place]] or [at])
        data[at] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
        target.write_bytes(data)
    elif kind == "truncate":
        target.write_bytes(data[: rng.choice([0, len(data) - 1, rng.randrange(len(data))])])
    elif kind == "remove":
        target.unlink()
    elif kind == "swap":
        other = rng.choice([f for f in files if f != target and f.suffix == target.suffix])
        target.write_bytes(other.read_bytes())
        other.write_bytes(data)
        return [target.name, other.name]
    else:
        donors = sorted(theirs.glob(f"*/*{target.suffix}"))
        twins = [donor for donor in donors if donor.name == target.name]
        donor = rng.choice(twins if twins and rng.random() < 0.7 else donors)
        if donor.suffix == ".sqlite" and rng.random() < 0.3:
            target = path / donor.name
        shutil.copyfile(donor, target)
    return [target.name]


def read(path: Path) -> object:
    with ts.OfflineDataset(path) as dataset:
        return dataset.metadata, dataset.is_sorted, dict(dataset.addresses), list(dataset)


def judge(path: Path, touched: list[str], expected: object, mend: bool) -> str:
    """The outcome. One that starts with "FAILED" breaks the promise."""
    try:
        if read(path) != expected:
            return "FAILED: other data"
        outcome = "right data"
    except ts.TraceStoreError as error:
        if not any(name in str(error) for name in touched):
            return f"FAILED: the error doesn't name {touched}: {error}"
        outcome = "error naming the file"
    findings = verify(path, Engine())
    if findings.ok and outcome != "right data":
        return "FAILED: verify saw nothing"
    if mend and not findings.ok:
        missing = repair(path, Engine()).missing
        if not missing and (read(path) != expected or not verify(path, Engine()).ok):
            return "FAILED: repair claimed too much"
        lost = {f.name for f in path.glob("set-aside/*.sqlite")} - set(touched)
        if lost:
            return f"FAILED: repair set aside {lost}"
    return outcome


def run(numbers: Iterable[int], seed: int, folder: Path, mend_every: int = 1) -> Counter:
    """How often each kind of mutation had each outcome."""
    build(folder, seed)
    sources = sorted((folder / "ours").iterdir())
    expected = {source: read(source) for source in sources}
    outcomes: Counter = Counter()
    for number in numbers:
        rng = random.Random(f"{seed}/{number}")
        source, [kind] = rng.choice(sources), rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        path = shutil.copytree(source, folder / "copy")
        touched = mutate(path, folder / "theirs", kind, rng)
        try:
            outcome = judge(path, touched, expected[source], not number % mend_every)
        except Exception as error:
            outcome = f"FAILED: {error!r}"
        if outcome.startswith("FAILED"):
            outcome += f" (number {number})"
        outcomes[kind, outcome] += 1
        shutil.rmtree(path)
    return outcomes


def _watched(numbers: range) -> Iterable[int]:
    for number in numbers:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        yield number
    faulthandler.cancel_dump_traceback_later()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mend-every", type=int, default=1, help="repair only every nth copy")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    numbers = _watched(range(options.first, options.first + options.count))
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run(numbers, options.seed, Path(folder), options.mend_every)
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{count:>7,}  {kind:<12} {outcome}")
    return int(any(outcome.startswith("FAILED") for _, outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
