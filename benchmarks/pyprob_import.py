"""Traces a second of CPU time: importing pyprob's files, against pyprob only reading them.

python -m benchmarks.pyprob_import
"""

import shutil
import time

import pyprob
from pyprob.nn.dataset import OfflineDatasetFile

import tracestore as ts
from benchmarks import harness, with_pyprob


def written_by_pyprob(data, name, count):
    """The folder of a workload's pruned traces. They are simulated once and kept."""
    path = data / f"{name}-{count}-pyprob-source"
    if not path.exists():
        unfinished = path.with_suffix(".part")
        shutil.rmtree(unfinished, ignore_errors=True)
        pyprob.seed(0)
        with_pyprob.generate(name, unfinished, count)
        unfinished.rename(path)
    return path


def read(source):
    """Skips pyprob's OfflineDataset, whose first opening would read every trace once more."""
    count = 0
    for path in source.iterdir():
        file = OfflineDatasetFile(str(path))
        count += sum(file[index] is not None for index in range(len(file)))
        OfflineDatasetFile.cache.pop(str(path)).close()
    return count


def convert(source):
    destination = source.with_suffix(".imported")
    try:
        return len(ts.import_dataset(source, destination))
    finally:
        shutil.rmtree(destination, ignore_errors=True)


def main():
    options = harness.arguments(__doc__, traces=2000)
    results = {}
    for name in options.workloads:
        source = written_by_pyprob(options.data, name, options.traces)
        rates = {"pyprob reads": [], "tracestore imports": []}
        for _ in range(options.repeats):
            for own, run in zip(rates.values(), (read, convert)):
                start = time.process_time()
                own.append(run(source) / (time.process_time() - start))
        results[name] = {label: harness.spread(own) for label, own in rates.items()}
        theirs, ours = (rate["median"] for rate in results[name].values())
        harness.show(f"{name}: {ours / theirs:.1f} times as fast", results[name])
    harness.save(options, "pyprob_import", results, ["pyprob"])


if __name__ == "__main__":
    main()
