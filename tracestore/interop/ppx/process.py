"""Starts, watches and stops a simulator's process, with its private socket and its output."""

from __future__ import annotations

import atexit
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

import psutil

from tracestore.interop.ppx import messages
from tracestore.interop.ppx.connection import Connection
from tracestore.jobs.executors.child import ChildDiedError
from tracestore.jobs.executors.isolation import explain_timeout
from tracestore.simulate.model.programs import ProgramError, UnreachableError

logger = logging.getLogger(__name__)

PLACEHOLDER = "{address}"

_SLOW_START_SECONDS, _START_SECONDS = 15, 600
_EXIT_SECONDS, _MEMORY_SECONDS = 2, 0.5
_SHOWN_BYTES, _KEPT_BYTES = 800, 1 << 20
_FIRST_WORD = re.compile(r"^\S*")
_LONGEST_FOLDER = 70  # A socket's whole path may have about 100 bytes.

# The guard is a shell that leads the simulator's process group. It waits on a pipe that closes when
# this process ends, for whatever reason, and then kills the group. The kernel's own signal for a
# parent's death would miss what a wrapper script has started, and would come as soon as the thread
# that started the simulator ends.
_GUARD = 'trap "" HUP TERM; read _; rm -rf "$0"; kill -s KILL 0'

_running: set[Process] = set()
_inherited: list[Process] = []


class Process:
    """Runs one simulator. The constructor returns once it has answered the handshake.

    It raises UnreachableError if the command can't be started or doesn't answer.
    """

    def __init__(self, command: Sequence[str], cwd: str | None, env: Mapping[str, str]) -> None:
        self._cleanup = ExitStack()
        self._started: float | None = time.monotonic()
        self._last_output, self._was_slow = b"", False
        self._first_memory, self._growth, self._next_look = 0, 0, 0.0
        try:
            self._launch(command, cwd, env)
            kind = self.ask(messages.HANDSHAKE).kind
            if kind is not messages.MessageKind.HANDSHAKE_RESULT:
                raise self.failure(f"answered the handshake with {kind.name}")
        except BaseException as error:
            self._cleanup.close()
            _running.discard(self)
            if isinstance(error, OSError | ProgramError):
                why = f"it {error}" if isinstance(error, ProgramError) else error
                raise UnreachableError(f"can't start `{shlex.join(command)}`: {why}") from None
            raise
        self._started = None
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        """Returns whether this process has started the simulator, and hasn't stopped it."""
        return self in _running

    def ask(self, request: bytes) -> messages.Message:
        """Sends a message and returns the reply. Raises ProgramError if the simulator has ended."""
        self._connection.send(request)
        try:
            return messages.read(self._connection.receive())
        except ConnectionError:
            with suppress(subprocess.TimeoutExpired):
                self._simulator.wait(_EXIT_SECONDS)
        self._require_alive()
        raise self.failure("closed its socket")

    def failure(self, what: str) -> ProgramError:
        """Returns an error that says `what` the simulator did, and how its output ends."""
        return ProgramError(what + self._output_note())

    def trim_output(self) -> None:
        """Empties the simulator's output file once it is large, so it can't fill the disk."""
        if os.fstat(self._output).st_size > _KEPT_BYTES:
            self._last_output = self._end_of_output()
            os.ftruncate(self._output, 0)

    def memory_growth(self) -> int:
        """Returns the bytes that the simulator and its children have gained since the first call.

        Measuring is slow, so the figure may be half a second old.
        """
        if time.monotonic() >= self._next_look:
            with suppress(psutil.Error):  # One of them has just ended.
                main = psutil.Process(self._simulator.pid)
                size = sum(p.memory_info().rss for p in (main, *main.children(recursive=True)))
                self._first_memory = self._first_memory or size
                self._growth = size - self._first_memory
            self._next_look = time.monotonic() + _MEMORY_SECONDS
        return self._growth

    def stop(self) -> None:
        """Ends the simulator and its children, and removes its socket and its output."""
        if self.is_running:
            atexit.unregister(self.stop)
            _running.remove(self)
            self._cleanup.close()

    def _launch(self, command: Sequence[str], cwd: str | None, env: Mapping[str, str]) -> None:
        """Starts the guard and the simulator, connects to it, and registers the cleanup."""
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_FOLDER
        folder = tempfile.mkdtemp(prefix="ppx-", dir=None if is_short else "/tmp")
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        self._output = os.open(f"{folder}/output", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._cleanup.callback(os.close, self._output)
        self._guard = self._cleanup.enter_context(
            subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        )
        _running.add(self)
        self._cleanup.callback(self._signal, signal.SIGKILL)
        address = f"ipc://{folder}/socket"
        self._simulator = subprocess.Popen(
            [word.replace(PLACEHOLDER, address) for word in command],
            cwd=cwd,
            env=os.environ | {k: v.replace(PLACEHOLDER, address) for k, v in env.items()},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            process_group=self._guard.pid,
        )
        self._cleanup.callback(self._end_simulator)
        self._connection = Connection(address, self._wait)
        self._cleanup.callback(self._connection.close)

    def _end_simulator(self) -> None:
        """Sends SIGTERM before SIGKILL, so that the simulator can close its own files."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal(number)
            with suppress(subprocess.TimeoutExpired):
                self._simulator.wait(_EXIT_SECONDS)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)

    def _wait(self) -> None:
        """Checks on the simulator while a reply is late. Raises if it died or never started."""
        self._require_alive()
        self.trim_output()
        explain_timeout(self._output_note())
        if self._started is None:
            return
        waited = time.monotonic() - self._started
        silence = f"hasn't answered in {waited:.0f} s at the address that it was given"
        if waited > _START_SECONDS:
            raise self.failure(silence)
        if waited > _SLOW_START_SECONDS and not self._was_slow:
            self._was_slow = True
            logger.warning("still waiting for the simulator, which %s", self.failure(silence))

    def _require_alive(self) -> None:
        if (exit_code := self._simulator.poll()) is not None:
            raise self.failure(str(ChildDiedError(exit_code)))

    def _output_note(self) -> str:
        """Returns the end of the simulator's output as a remark for an error, or ""."""
        end = self._end_of_output()
        text = end.decode(errors="replace")
        if len(end) == _SHOWN_BYTES:  # A secret that is cut in two wouldn't be recognized later.
            text = _FIRST_WORD.sub("...", text)
        # As on a terminal, a line replaces those that end in a carriage return.
        lines = [line.strip().rpartition("\r")[2].strip() for line in text.split("\n")]
        shown = " | ".join(filter(None, lines))
        return f" (its output ends: {shown})" if shown else ""

    def _end_of_output(self) -> bytes:
        start = max(os.fstat(self._output).st_size - _SHOWN_BYTES, 0)
        return (self._last_output + os.pread(self._output, _SHOWN_BYTES, start))[-_SHOWN_BYTES:]


def _leave_to_parent() -> None:
    """Makes a forked child forget its parent's simulators, and close the pipes to their guards."""
    for process in _running:
        assert process._guard.stdin is not None
        process._guard.stdin.close()
    _inherited.extend(_running)
    _running.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
