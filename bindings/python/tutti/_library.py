"""libtutti, as tutti.h declares it. Its calls release the interpreter lock."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator

from ._errors import Error, MismatchError, PeerError, RefusedError, TimedOutError

HOME = os.path.dirname(os.path.abspath(__file__))

_, REFUSED, PEER, MISMATCH, TIMED_OUT, INTERRUPTED, FAILED, PENDING = range(8)
_EXCEPTIONS = {REFUSED: RefusedError, MISMATCH: MismatchError, TIMED_OUT: TimedOutError}

# What signal handlers have raised during the main thread's present call.
_raised: list[BaseException] = []

# How many calls have raised the failure of a communicator.
failures = 0


def _run_signal_handlers() -> Iterator[int]:
    """Yields whether a handler has raised an exception.

    Python may run a handler at the very first instruction of a callback, and ctypes would swallow its exception.
    A generator is resumed inside its try statement.
    """
    while True:
        try:
            while True:
                yield len(_raised)
                ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            return
        except BaseException as exception:
            _raised.append(exception)


_handlers = _run_signal_handlers()
next(_handlers)
_interrupt = ctypes.CFUNCTYPE(ctypes.c_int)(_handlers.__next__)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(os.path.join(HOME, "lib", "libtutti.so"))
    library.tutti_error.restype = ctypes.c_char_p
    return library


def function(name: str, *parameters: type) -> Callable[..., int]:
    """Returns tutti_NAME, whose result is a status. Only its first call loads the Go runtime."""
    found = _library()[f"tutti_{name}"]
    found.argtypes = parameters
    return found


def heed_signals() -> None:
    """Lets signal handlers run, and end the call, while the main thread waits."""
    if threading.current_thread() is threading.main_thread():
        _library().tutti_set_interrupt(_interrupt)


def check(status: int) -> None:
    """Raises the exception for the status of this thread's latest call."""
    global failures
    if _raised and threading.current_thread() is threading.main_thread():
        raise _raised.pop()
    if status == 0:
        return
    failures += status != REFUSED
    message = _library().tutti_error().decode(errors="replace")
    if status == PEER:
        error = PeerError(message)
        error.rank = _library().tutti_error_rank()
        raise error
    raise _EXCEPTIONS.get(status, Error)(message)
