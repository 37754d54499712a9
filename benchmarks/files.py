"""Peak memory and speed of importing and exporting each file format, at n and 10 n rows.

A row is 5 parameters and 100 observed numbers, as float32. Text tables get a fifth of the rows.
Every run is a forked process, and its memory is the rise of its peak resident size. Needs Linux.
"""

import logging
import multiprocessing
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zarr

import tracestore as ts
from benchmarks import harness
from tracestore.interop import convert, export  # noqa: F401  Loaded before memory is measured.

FILES = ["npy", "a.npz", "a.h5", "a.zarr", "a.pt", "a.parquet", "a.csv"]


def write(path, rows):
    random = np.random.default_rng(0)
    arrays = {n: random.standard_normal((rows, w), "f4") for n, w in (("theta", 5), ("x", 100))}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif path.suffix == ".zarr":
        group = zarr.open_group(path, mode="w")
        for name, array in arrays.items():
            group.create_array(name, data=array, chunks=(10_000, array.shape[1]))
    elif path.suffix == ".pt":
        torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)
    elif path.suffix == ".parquet":
        lists = pa.FixedSizeListArray.from_arrays
        pq.write_table(pa.table({n: lists(a.ravel(), a.shape[1]) for n, a in arrays.items()}), path)
    elif path.suffix == ".csv":
        names = [f"{name}_{n}" for name, array in arrays.items() for n in range(array.shape[1])]
        np.savetxt(path, np.hstack([*arrays.values()]), "%.7g", ",", header=",".join(names))
    else:
        path.mkdir()
        for name, array in arrays.items():
            np.save(path / name, array)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(function, rows, *arguments, **options):
    before, start = peak_megabytes(), time.process_time()
    function(*arguments, **options)
    seconds = time.process_time() - start
    return {"rows": rows, "megabytes": peak_megabytes() - before, "rows_per_second": rows / seconds}


def forked(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments, **options).result()


def runs(folder, name, rows):
    source, dataset = folder / name, folder / "dataset"
    groups = {"theta": "theta_*", "x": "x_*"} if name == "a.csv" else None
    forked(write, source, rows)
    options = {"latents": "theta", "groups": groups}
    yield f"import {name}", forked(measure, ts.import_dataset, rows, source, dataset, **options)
    for format in ("hdf5", "parquet") if name == "npy" else ():
        target = folder / format
        yield (
            f"export {format}",
            forked(measure, ts.export_dataset, rows, dataset, target, format=format),
        )
        yield (
            f"import exported {format}",
            forked(measure, ts.import_dataset, rows, target, folder / f"{format}-copy"),
        )


def main():
    options = harness.arguments(__doc__, rows=50_000)
    logging.getLogger("tracestore").setLevel(logging.ERROR)
    folder, results = options.data / "files", {}
    for name in FILES:
        for times in (1, 10):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            for label, run in runs(
                folder, name, times * options.rows // (5 if name == "a.csv" else 1)
            ):
                results.setdefault(label, []).append(run)
                rows, megabytes, rate = run.values()
                print(
                    f"{label:24} {rows:>9,} rows {megabytes:6.0f} MB {rate:>10,.0f} rows/s",
                    flush=True,
                )
    shutil.rmtree(folder)
    harness.save(options, "files", results, ["h5py", "zarr", "pyarrow"])


if __name__ == "__main__":
    main()
