"""What a small append costs among many jobs or addresses: python -m benchmarks.appending"""

import shutil
import statistics
import time

import torch

import tracestore as ts
from benchmarks import harness

TRACES, TURNS, FACTOR = 10, 9, 20
ADDRESSES_IN_TRACE = 10_000


def write(path, name="theta"):
    with ts.TraceWriter(path) as writer:
        writer.add_arrays({name: torch.randn(TRACES)}, {"x": torch.randn(TRACES)})


def generate(path):
    ts.save_dataset(harness.model("gauss"), path, TRACES)


def milliseconds(append, *arguments):
    start = time.process_time()
    append(*arguments)
    return 1000 * (time.process_time() - start)


def with_many_jobs(append, folder, jobs):
    """Appends to a small dataset and a large one in turns, so that both see the same machine."""
    sizes = {folder / "few": jobs, folder / "many": FACTOR * jobs}
    for path, size in sizes.items():
        for _ in range(max(size - TURNS // 2, 1)):
            append(path)
    turns = [[milliseconds(append, path) for path in sizes] for _ in range(TURNS)]
    few, many = map(statistics.median, zip(*turns))
    print(
        f"{append.__name__}: {few:.1f} ms of CPU after {jobs:,} jobs, "
        f"{many:.1f} ms after {FACTOR * jobs:,}, which is {many / few:.2f} times as much"
    )
    return {"jobs": jobs, "few_ms": few, "many_ms": many, "ratio": many / few}


def with_many_addresses(folder, count):
    path = folder / "written"
    with ts.TraceWriter(path) as writer:
        for start in range(0, count, ADDRESSES_IN_TRACE):
            numbers = range(start, min(start + ADDRESSES_IN_TRACE, count))
            writer.add(ts.Trace([ts.Variable(f"a{number}", 0.5) for number in numbers]))
    path = path.rename(folder / "moved")  # The process knows nothing of this folder.
    times = {
        "open": milliseconds(ts.OfflineDataset, path),
        "first write": milliseconds(write, path),
        "write": statistics.median(milliseconds(write, path) for _ in range(3)),
        "write of a new address": statistics.median(milliseconds(write, path, n) for n in "uvw"),
        "generate": statistics.median(milliseconds(generate, path) for _ in range(3)),
    }
    print(f"with {count:,} addresses:", ", ".join(f"{k} {v:,.0f} ms" for k, v in times.items()))
    return {"addresses": count, "ms": times}


def main():
    options = harness.arguments(__doc__, jobs=30, addresses=300_000)
    folder = options.data / "appending"
    shutil.rmtree(folder, ignore_errors=True)
    results = {
        "write": with_many_jobs(write, folder / "write", options.jobs),
        "generate": with_many_jobs(generate, folder / "generate", options.jobs),
        "addresses": with_many_addresses(folder, options.addresses),
    }
    shutil.rmtree(folder)
    harness.save(options, "appending", results)


if __name__ == "__main__":
    main()
