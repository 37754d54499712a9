"""Draws docs/images/speed.png from the results of benchmarks.stores."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS

#: tracestore at its defaults, and the others with their shuffling on.
STORES = [
    "tracestore",
    "tracestore, first epoch",
    "memmap",
    "Arrow, uncompressed",
    "Arrow, lz4",
    "LMDB",
    "Lance",
    "litdata",
    "webdataset",
    "pyprob",
]
COLOURS = {"tracestore": "#1c64c8", "tracestore, first epoch": "#6f9fe0"}


def main():
    results = json.loads((RESULTS / "stores.json").read_text())["results"]
    figure = Figure(figsize=(2 + 2.2 * len(results), 3.2), dpi=130, layout="constrained")
    [panels] = figure.subplots(1, len(results), sharey=True, squeeze=False)
    for axes, (workload, result) in zip(panels, results.items()):
        names = [store for store in STORES if store in result["warm"]]
        rates = [result["warm"][store]["median"] for store in names]
        bars = axes.barh(names, rates, color=[COLOURS.get(s, "#9aa3af") for s in names], log=True)
        axes.bar_label(bars, [f"{float(f'{rate:.2g}'):,.0f}" for rate in rates], padding=3, size=8)
        axes.set(title=workload, xlim=(50, max(rates) * 200))
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.supxlabel("shuffled traces a second as tensors (log scale)", size=10)
    figure.savefig(Path(__file__).parent.parent / "docs/images/speed.png")


if __name__ == "__main__":
    main()
