"""A child process that answers requests, and never outlives its parent.

Workers, isolated runs of a model and the stages of `tracestore check` are all such children.
`multiprocessing` doesn't start them, because it refuses to in a daemonic process such as a Dask
worker, and runs the main script again where it can't fork.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from tracestore.jobs.executors.forking import can_fork, die_with, reopen_inputs
from tracestore.simulate.model.pickling import dumps

#: A function that sends the parent a message in the middle of a request.
Tell = Callable[[Any], None]
#: A function that runs in the child. It gets a request and a `Tell`, and returns the answer.
Work = Callable[[Any, Tell], Any]

POLL_SECONDS = 0.05
_GRACE_SECONDS = 2
_EXIT_SECONDS = 30  # The exit handlers of an idle child may take this long.
_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_SPAWN = "import sys; sys.path[:] = {}; from {} import serve_spawned; serve_spawned{}"

# A child that one thread forks must not inherit the pipe that another is handing to its own.
_starting = threading.Lock()
_children: weakref.WeakSet[Child] = weakref.WeakSet()
_runs_native_exit = False


class Answer(NamedTuple):
    """Wraps the result of a request, which tells it from the child's other messages."""

    value: Any


class Warned(NamedTuple):
    """A warning that was raised in another process, and that `issue` raises again in this one."""

    text: str
    category: type[Warning]
    filename: str
    lineno: int

    def issue(self) -> None:
        warnings.warn_explicit(*self)


class ChildDiedError(Exception):
    """The child ended without an answer. Its text says how, as in "was killed by SIGSEGV"."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code

    def __str__(self) -> str:
        if self.exit_code >= 0:
            return f"exited with status {self.exit_code}"
        names = {number.value: number.name for number in signal.Signals}
        hint = " (perhaps for lack of memory)" * (self.exit_code == -signal.SIGKILL)
        return f"was killed by {names.get(-self.exit_code, f'signal {-self.exit_code}')}{hint}"


class ChildTimeoutError(Exception):
    """The parent has stopped waiting for a child's answer."""


class Child:
    """A child process that calls `work` for each request. It is forked if possible, and else
    spawned.

    If it is closed between requests, it first runs the exit handlers that it registered.

    Args:
        work: Answers a request, in the child.
        listen: Is called in the parent with each message that `work` sends, and once with each of
            its warnings, as a `Warned`.
        group: If true, the child leads a process group, and is killed with all that it started.
            Otherwise it is first asked to stop, so that it can remove its temporary files.
        files: The file descriptors that the child needs.
    """

    def __init__(
        self, work: Work, listen: Tell, *, group: bool = False, files: Sequence[int] = ()
    ) -> None:
        global _runs_native_exit
        self._listen, self._group, self._parent = listen, group, os.getpid()
        self._busy = False
        self._process: subprocess.Popen[bytes] | None = None
        self._exit_code: int | None = None
        payload = None if can_fork() else dumps(work)
        _flush()
        with _starting, _signals_blocked():  # The child has no handlers of its own yet.
            self.connection, theirs = Pipe()
            with theirs:
                if payload is None:
                    self.pid = os.fork()
                    if not self.pid:
                        reopen_inputs()
                        _serve(lambda: work, theirs, self._parent, group)
                    _runs_native_exit = False  # The child has the native buffers now.
                else:
                    path = [str(entry) for entry in sys.path]
                    code = _SPAWN.format(path, __name__, (theirs.fileno(), self._parent, group))
                    self._process = subprocess.Popen(
                        [sys.executable, "-c", code], pass_fds=(theirs.fileno(), *files)
                    )
                    self.pid = self._process.pid
            _children.add(self)
        if payload is not None:
            self._send(payload)

    def ask(self, request: Any) -> None:
        """Sends a request without waiting for its answer."""
        self._busy = True
        self._send(pickle.dumps(request))

    def call(
        self,
        request: Any,
        is_overdue: Callable[[], bool] = lambda: False,
        interval: float = POLL_SECONDS,
    ) -> Any:
        """Sends a request and returns its answer. `answers` describes the other arguments."""
        self.ask(request)
        [(_, value)] = answers([self], is_overdue, interval)
        return value

    def _receive(self) -> Answer | None:
        """Handles at most one message, and returns it if it is the answer. An exception of the work
        is raised here."""
        ended = self._has_ended()  # Asked before reading, so that no last message is missed.
        try:
            data = self.connection.recv_bytes() if self.connection.poll() else None
        except (EOFError, OSError):
            data, ended = None, self._has_ended(POLL_SECONDS)
        if data is None:
            if ended:
                raise ChildDiedError(self._exit_code or 0)
            return None
        message = pickle.loads(data)
        self._busy &= not isinstance(message, Answer | _Raised)
        if isinstance(message, _Raised):
            cause: BaseException = _RemoteTraceback(message.traceback)
            if message.cause is not None:
                message.cause.__cause__, cause = cause, message.cause
            raise message.error from cause
        if isinstance(message, Answer):
            return message
        self._listen(message)
        return None

    def close(self) -> None:
        if os.getpid() == self._parent:  # A later fork has a copy of this object.
            stop_all([self])

    def _send(self, data: bytes) -> None:
        with suppress(ConnectionError):  # The next `_receive` says how it ended.
            self.connection.send_bytes(data)

    def _signal(self, number: int) -> None:
        if not self._has_ended():
            os.kill(self.pid, number)

    def _has_ended(self, seconds: float = 0) -> bool:
        deadline = time.monotonic() + seconds
        while self._exit_code is None:
            if self._process is not None:
                self._exit_code = self._process.poll()
            elif (state := os.waitpid(self.pid, os.WNOHANG))[0]:
                self._exit_code = os.waitstatus_to_exitcode(state[1])
            if self._exit_code is None:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
        return True


def answers(
    children: Sequence[Child],
    is_overdue: Callable[[], bool] = lambda: False,
    interval: float = POLL_SECONDS,
) -> Iterator[tuple[Child, Any]]:
    """Yields each child with its answer as that arrives, until no child has an open request.

    Args:
        is_overdue: Says whether to stop waiting. It is called at least every `interval` seconds.

    Raises:
        ChildDiedError: A child has ended without an answer.
        ChildTimeoutError: `is_overdue` has returned true.
    """
    while busy := [child for child in children if child._busy]:
        if is_overdue():
            raise ChildTimeoutError
        wait([child.connection for child in busy], interval)
        for child in busy:
            if answer := child._receive():
                yield child, answer.value


def stop_all(children: Iterable[Child]) -> None:
    """Ends child processes, even in the middle of a request."""
    children = [child for child in children if not child.connection.closed]
    idle = [child for child in children if not child._busy]
    asked = [child for child in children if child._busy and not child._group]
    try:
        for child in idle:
            child._send(b"")
        for child in asked:
            child._signal(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        for child in asked:
            child._has_ended(deadline - time.monotonic())
        deadline = time.monotonic() + _EXIT_SECONDS
        for child in idle:
            child._has_ended(deadline - time.monotonic())
    finally:
        for child in children:
            child.connection.close()
            child._signal(signal.SIGKILL)
            if child._group:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
        for child in children:
            child._has_ended(_GRACE_SECONDS)


def run_native_exit() -> None:
    """Makes this child process, or else its forks, end through C's `exit`.

    That flushes the files of Fortran and C++ code. A fork of a user's program must not end this
    way, since it would close that program's files.
    """
    global _runs_native_exit
    _runs_native_exit = True


def serve_spawned(descriptor: int, parent: int, group: bool) -> NoReturn:
    """Answers requests in a spawned child. The first message is the pickled work."""
    run_native_exit()
    connection = Connection(descriptor)
    _serve(lambda: pickle.loads(connection.recv_bytes()), connection, parent, group)


class _Raised(NamedTuple):
    error: BaseException
    cause: BaseException | None
    traceback: str


class _RemoteTraceback(Exception):
    """Shows where in the child an error came from."""


class _Stopped(BaseException):
    """Unwinds the work of a child that is asked to stop, so that it cleans up."""


def _serve(load: Callable[[], Work], connection: Connection, parent: int, group: bool) -> NoReturn:
    try:
        _set_up_child(parent, group)
        tell = partial(_tell, connection, threading.RLock())
        warnings.showwarning = partial(_forward_warning, tell, set())
        work = None
        while True:
            try:
                work = work or load()
                if not (request := connection.recv_bytes()):
                    _end()
                outcome: Any = Answer(work(pickle.loads(request), tell))
            except (Exception, SystemExit) as error:
                outcome = _raised(error)
            _flush()
            tell(outcome)
            if work is None:
                _end()
    finally:
        try:
            stop_all(_children)  # Orphans may never be reaped, nor their CPU time be counted.
            _flush()
        finally:
            os._exit(1)


def _end() -> NoReturn:
    stop_all(_children)
    atexit._run_exitfuncs()
    _flush()
    if _runs_native_exit:
        ctypes.CDLL(None).exit(0)
    os._exit(0)


def _set_up_child(parent: int, group: bool) -> None:
    die_with(parent)
    atexit._clear()  # They are the parent's. `multiprocessing` does the same.
    gc.freeze()  # A collection would copy every page that the parent's objects lie on.
    if group:
        os.setsid()
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    signal.set_wakeup_fd(-1)  # It leads to the parent's event loop.
    # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGINT, signal.SIG_DFL if group else signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL if group else _unwind)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _unwind(number: int, frame: Any) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *details: None)
    raise _Stopped


def _tell(connection: Connection, lock: Any, message: Any) -> None:
    data = cloudpickle.dumps(message)
    with lock:
        connection.send_bytes(data)


def _forward_warning(tell: Tell, sent: set[Warned], message: object, *where: Any) -> None:
    if (warning := Warned(str(message), *where[:3])) not in sent:
        sent.add(warning)
        tell(warning)


def _raised(error: BaseException) -> _Raised:
    text = "\n" + "".join(traceback.format_exception(error))
    return _Raised(_picklable(error), error.__cause__ and _picklable(error.__cause__), text)


def _picklable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _flush() -> None:
    """Flushes Python's and C's output, which would be printed twice after a fork, and never after a
    kill."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _forget_parent() -> None:
    global _starting
    _starting = threading.Lock()
    _children.clear()


os.register_at_fork(after_in_child=_forget_parent)
