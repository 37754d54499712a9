"""Generating from a PPX simulator: against pyprob's RemoteModel, and with two workers against one.

The simulator is a process of its own, whose CPU time isn't counted. It makes 10 choices and one
observation, and the parameters of all but the first differ from run to run. `--simulator` names
another program for the first comparison, which takes its address as its only argument.
"""

import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
import time
from operator import truediv
from pathlib import Path

import pyprob

import tracestore as ts
from benchmarks import harness, with_pyprob
from tracestore.interop import ppx

SERVER = Path(__file__).parent.parent / "tests/interop/ppx_server.py"


def chain(seconds):
    return [sys.executable, str(SERVER), "{address}", "chain", "9", str(seconds)]


@contextlib.contextmanager
def remote_model(command):
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/socket"
        words = [word.replace("{address}", address) for word in command]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
            model = pyprob.RemoteModel(address)
            try:
                yield model
            finally:
                model.close()
                process.kill()


def against_pyprob(command, scratch, count, repeats):
    """Returns the traces for each CPU-second of this process, and the ratios of each turn."""
    with contextlib.redirect_stdout(io.StringIO()), remote_model(command) as remote:
        runners = {
            "pyprob": lambda: remote.save_dataset(str(scratch), count, count),
            "tracestore": lambda: ts.save_dataset(ppx.Simulator(command), scratch, count, count),
        }
        rates = {name: [] for name in runners}
        for _ in range(repeats + 1):
            for name, run in runners.items():
                shutil.rmtree(scratch, ignore_errors=True)
                start = time.process_time()
                run()
                rates[name].append(count / (time.process_time() - start))
    return with_ratio({name: own[1:] for name, own in rates.items()})  # The first turn warms up.


def with_workers(scratch, count, repeats):
    """Returns the traces a second, starting the simulators included, and each turn's ratio."""

    def runner(workers):
        model = ppx.Simulator(chain(0.02))
        return lambda: len(ts.save_dataset(model, scratch, count, count // 10, workers=workers))

    runners = {"one worker": runner(1), "two workers": runner(2)}
    clear = lambda name: shutil.rmtree(scratch, ignore_errors=True)  # noqa: E731
    return with_ratio(harness.turns(runners, repeats, clear))


def with_ratio(rates):
    first, second = rates.values()
    rates["ratio"] = list(map(truediv, second, first))
    return {name: harness.spread(own) for name, own in rates.items()}


def main():
    options = harness.arguments(__doc__, (), 3, ["simulator"], traces=1000, slow_traces=2000)
    scratch, results = options.data / "scratch", {}
    command = [str(options.simulator), "{address}"] if options.simulator else chain(0)
    results["traces for each CPU-second"] = against_pyprob(
        command, scratch, options.traces, options.repeats
    )
    results["traces a second at 20 ms a run"] = with_workers(
        scratch, options.slow_traces, options.repeats
    )
    for title, figures in results.items():
        print(title)
        for label, figure in figures.items():
            print("  {:<24}{median:>10,.2f}   ({min:,.2f} to {max:,.2f})".format(label, **figure))
    with_pyprob.close_files()
    harness.save(options, "ppx", results, ["pyprob", "pyzmq", "flatbuffers"])


if __name__ == "__main__":
    main()
