"""What appending a small job costs as a dataset gains jobs: python -m benchmarks.appending"""

import shutil
import statistics
import time

import torch

import tracestore as ts
from benchmarks import harness

TRACES = 10


def append(path):
    """Returns the CPU seconds that it took."""
    start = time.process_time()
    with ts.TraceWriter(path) as writer:
        writer.add_arrays({"theta": torch.randn(TRACES)}, {"x": torch.randn(TRACES)})
    return time.process_time() - start


def main():
    options = harness.arguments(__doc__, jobs=30)
    path = options.data / "appending"
    shutil.rmtree(path, ignore_errors=True)
    append(path)  # It imports what the others need.
    shutil.rmtree(path)
    sizes = [options.jobs * factor for factor in (1, 10, 30)]
    times = [append(path) for _ in range(sizes[-1])]
    assert len(ts.OfflineDataset(path)) == TRACES * len(times)
    shutil.rmtree(path)
    results = {}
    for size in sizes:
        total, last = sum(times[:size]), 1000 * statistics.median(times[:size][-10:])
        results[size] = {"cpu_seconds": total, "last_append_ms": last}
        print(f"{size:>6,} appends: {total:6.2f} s of CPU, the last ones {last:.1f} ms each")
    harness.save(options, "appending", results)


if __name__ == "__main__":
    main()
