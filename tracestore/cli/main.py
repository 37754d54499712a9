"""Defines the programs' entry points. Any failure ends as one line and a non-zero status."""

from __future__ import annotations

import importlib
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NoReturn

import click

from tracestore import __version__
from tracestore.cli import console
from tracestore.errors import TraceStoreError
from tracestore.jobs.executors.child import Child, ChildDiedError, Warned, run_native_exit

_DEBUG = "TRACESTORE_DEBUG"
_RESEND_SECONDS = 0.001
#: Each command's module and function. Only the one that is run is imported.
_COMMANDS = {
    "generate": ("generate", "generate"),
    "sort": ("sort", "sort"),
    "info": ("info", "info"),
    "show": ("show", "show"),
    "report": ("report.command", "report"),
    "verify": ("verify", "verify"),
    "repair": ("verify", "repair"),
    "check": ("check", "check"),
    "import": ("convert", "import_"),
    "export": ("convert", "export"),
}


class _Commands(click.Group):
    """A click group that imports a command's module only when the command is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return _load(name) if name in _COMMANDS else None


def _load(name: str) -> click.Command:
    module, function = _COMMANDS[name]
    return getattr(importlib.import_module(f"tracestore.cli.{module}"), function)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="tracestore %(version)s")
def commands() -> None:
    """The offline dataset store for probabilistic-program traces."""


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def _watched(arguments: Sequence[str]) -> int:
    """Runs a command in a child process, and fails if that process ends before the command.

    Native code can exit while the model is being imported, as Fortran's STOP does with status 0.
    That would otherwise look like success.
    """
    with closing(Child(_run_in_child, Warned.issue)) as child:
        try:
            return child.call(arguments)
        except ChildDiedError as death:
            raise TraceStoreError(f"the process {death} before the job was done") from None


def _run_in_child(arguments: Sequence[str], tell: object) -> int:
    _set_up_output()
    run_native_exit()
    return run(arguments)


def main() -> NoReturn:
    """Runs the `tracestore` program."""
    command = _watched if sys.argv[1:2] == ["generate"] else commands
    _as_program(command, "tracestore", sys.argv[1:] or ["--help"])


def sort_main() -> NoReturn:
    """Runs the `sort_dataset` program, which is the same as `tracestore sort`."""
    _as_program(_load("sort"), "sort_dataset", sys.argv[1:])


def run(
    arguments: Sequence[str], command: click.Command = commands, name: str = "tracestore"
) -> int:
    """Runs a command and returns its exit status."""
    try:
        return command.main(list(arguments), name, standalone_mode=False) or 0
    except click.ClickException as error:
        console.complain(error.format_message())
        return error.exit_code
    except _Signalled as stop:
        console.complain(
            f"by {stop.signal.name}; finished shelves stay, and a rerun continues", "stopped:"
        )
        return 128 + stop.signal
    except Exception as error:
        if os.environ.get(_DEBUG):
            raise
        expected = isinstance(
            error, TraceStoreError | OSError | ValueError | TypeError | ImportError
        )
        hint = f"{type(error).__name__}: {error} (set {_DEBUG}=1 for the traceback)"
        console.complain(error if expected else hint)
        return 1


class _Signalled(BaseException):
    """Raised on SIGINT or SIGTERM, so that the command cleans up before it exits."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _warn(record.getMessage())


_LOG_HANDLER = _Warnings(logging.WARNING)


def _warn(message: object, *details: Any, **more: Any) -> None:
    console.complain(message, "warning:", "yellow")


def _set_up_output() -> None:
    """Prints each warning as one line, and escapes the characters that stdout can't encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = _warn  # type: ignore[assignment]
    logging.getLogger("tracestore").addHandler(_LOG_HANDLER)


def _stop(number: int, frame: Any) -> NoReturn:
    raise _Signalled(number)


def _unraisable(failure: Any) -> None:
    """Raises a signal again if it arrived in a finalizer, where Python drops exceptions."""
    if isinstance(stop := failure.exc_value, _Signalled):
        signal.signal(signal.SIGALRM, lambda number, frame: _stop(stop.signal, frame))
        signal.setitimer(signal.ITIMER_REAL, _RESEND_SECONDS)
    else:
        sys.__unraisablehook__(failure)


def _as_program(command: click.Command, name: str, arguments: Sequence[str]) -> NoReturn:
    """Installs the handlers for signals and warnings, runs a command, and exits."""
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)
    sys.unraisablehook = _unraisable
    _set_up_output()
    status = run(arguments, command, name)
    # Python takes a while to exit. Nothing is left to clean up, so a signal may end it at once.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.exit(status)
