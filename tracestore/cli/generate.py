"""Implements `tracestore generate`, including the import of the user's model."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import shlex
import sys
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click
import cloudpickle

from tracestore.cli import options
from tracestore.cli.outcome import report_outcome
from tracestore.errors import SimulatorError
from tracestore.jobs.executors.forking import can_fork, native_threads, without_forks
from tracestore.simulate.model.directory import WorkingDirectory
from tracestore.simulate.model.pickling import dumps
from tracestore.storage.fs.folder import local_path

if TYPE_CHECKING:
    from tracestore.simulate.runner import ModelRunner


@click.command()
@click.argument("models", metavar="[FILE.py:FUNCTION]", nargs=-1)
@click.argument("path", metavar="DIR")
@click.option("--ppx", metavar="COMMAND", help="Run a PPX simulator, such as './sim {address}'.")
@click.option("--num-traces", type=int, required=True, help="How many traces the seed should have.")
@click.option("--num-traces-per-file", type=int, help="How many traces a file holds.")
@click.option(
    "--seed",
    type=int,
    help="The random seed. The same seed resumes or extends its job; another appends.",
)
@click.option("--args", type=options.Json(list), help="The model's arguments, as a JSON list.")
@click.option(
    "--kwargs", type=options.Json(dict), help="The model's keyword arguments, as a JSON object."
)
@click.option("--vectorize", type=int, metavar="N", help="Call model(n) for N traces at once.")
@click.option("--tags", type=options.Json(dict), help="Tags for every trace, as a JSON object.")
@click.option("--prior-inflation", is_flag=True, help="Draw from widened priors, with weights.")
@click.option("--prune/--no-prune", default=True, help="Keep only what training needs (default).")
@click.option("--metadata", type=options.Json(dict), help="A JSON object to keep with the dataset.")
@click.option("--max-failures", type=int, default=0, help="Draw this many failed runs again.")
@click.option("--timeout", type=float, metavar="SECONDS", help="A run that takes longer fails.")
@click.option("--max-length", type=int, help="A run that makes more choices fails.")
@click.option(
    "--allow-changed-model", is_flag=True, help="Go on although the model gives other traces."
)
@click.option("--task", type=int, help="This process's number in a job array, from 0.")
@click.option("--num-tasks", type=int, help="The size of the job array.")
@options.workers
@options.scheduler
def generate(
    models: tuple[str, ...],
    path: str,
    ppx: str | None,
    args: list[Any] | None,
    kwargs: dict[str, Any] | None,
    prior_inflation: bool,
    prune: bool,
    max_length: int | None,
    tags: dict[str, Any] | None,
    workers: int,
    scheduler: str | None,
    **job: Any,
) -> None:
    """Run a model many times and store its traces.

    The model is FILE.py:NAME or MODULE:NAME. A class is instantiated without arguments. With --ppx
    it is a program, in whose command {address} stands for the ZeroMQ address to serve.
    """
    from tracestore.jobs.generate import generate as run
    from tracestore.simulate.model.files import flush_files
    from tracestore.simulate.runner import ModelRunner
    from tracestore.simulate.values.proposals import handler_for

    given = [*models] if ppx is None else [*models, ppx]
    if len(given) != 1:
        raise click.UsageError("give one model, as FILE.py:FUNCTION or with --ppx, and then DIR")
    model, destination = given[0], local_path(path)
    with ExitStack() as stack:
        # Importing the model may change the working directory.
        stack.enter_context(WorkingDirectory().entered())
        threads = native_threads()
        function = _load(model, by_value=scheduler is not None) if models else _program(model)
        if workers <= 1 and native_threads() - threads:
            # A fork would wait for ever for the threads that JAX or a JVM has just started.
            stack.enter_context(without_forks())
        call, handler = (function, tuple(args or ()), kwargs or {}), handler_for(prior_inflation)
        simulator = ModelRunner(*call, handler, prune, max_length, tags or {})
        # This process is a fork, and exits without flushing the files that the model has open.
        stack.callback(flush_files, *simulator.roots)
        with options.engine("generating", workers, scheduler) as engine:
            engine.isolate = _can_isolate(simulator)
            try:
                run(simulator, destination, engine=engine, **job)
            except SystemExit as stop:
                raise SimulatorError(f"{model} called sys.exit({stop.code!r})") from stop
    report_outcome(path)


def _can_isolate(simulator: ModelRunner) -> bool:
    """Returns whether the model can run in a child process, where a crash doesn't end the job."""
    try:
        simulator.check_parallel()
        return can_fork() or bool(dumps(simulator))
    except (TypeError, ValueError):
        return False


def _program(command: str) -> Any:
    from tracestore.interop import ppx

    return ppx.Simulator(shlex.split(command))


def _load(reference: str, by_value: bool) -> Any:
    """Imports the model that FILE.py:NAME or MODULE:NAME names, and instantiates it if a class."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise click.UsageError(f"give the model as FILE.py:FUNCTION, not {reference!r}")
    is_file = place.endswith(".py") or "/" in place
    if is_file and not Path(place).expanduser().is_file():
        raise click.UsageError(f"the model's file {place} doesn't exist")
    try:
        module = _import_file(place, by_value) if is_file else _import_module(place)
    except (Exception, SystemExit) as error:
        raise SimulatorError(f"importing {place} raised {type(error).__name__}: {error}") from error
    try:
        model = reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise click.UsageError(
            f"{place} has no {name!r}; it defines {', '.join(own) or 'nothing'}"
        ) from None
    return model() if inspect.isclass(model) else model


def _import_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(place: str, by_value: bool) -> ModuleType:
    """Imports a file as a module, with its folder on `sys.path` as when Python runs it.

    With `by_value`, its code is pickled for the workers, since those on other machines lack the
    file. Otherwise workers import it, so its globals may be things that can't be pickled, such as a
    native library.
    """
    path = Path(place).expanduser().resolve()
    sys.path.insert(0, str(path.parent))
    name = path.stem
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_model"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    if by_value or "." in name or path.name != f"{name}.py":
        cloudpickle.register_pickle_by_value(module)
    return module
