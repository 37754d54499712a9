"""Draws docs/images/speed.png from the results of benchmarks.stores."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS

STORES = ["copy", "tracestore", "Arrow", "LMDB", "Lance", "litdata", "webdataset", "pyprob"]
COLOURS = {"tracestore": "#1c64c8", "copy": "#dcdfe4"}


def main():
    results = json.loads((RESULTS / "stores.json").read_text())["results"]
    figure = Figure(figsize=(10, 3), dpi=130, layout="constrained")
    for axes, (workload, result) in zip(figure.subplots(1, 3, sharey=True), results.items()):
        rates = [result["warm"][store]["median"] for store in STORES]
        names = ["copy in memory" if store == "copy" else store for store in STORES]
        bars = axes.barh(names, rates, color=[COLOURS.get(s, "#9aa3af") for s in STORES], log=True)
        axes.bar_label(bars, [f"{float(f'{rate:.2g}'):,.0f}" for rate in rates], padding=3, size=8)
        axes.set(title=workload, xlim=(50, max(rates) * 40))
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.supxlabel("traces a second as per-structure tensors, one core (log scale)", size=10)
    figure.savefig(Path(__file__).parent.parent / "docs/images/speed.png")


if __name__ == "__main__":
    main()
