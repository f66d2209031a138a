"""libtutti, as tutti.h declares it. Its calls release the interpreter lock."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from ._errors import Error, MismatchError, PeerError, RefusedError, TimedOutError

HOME = os.path.dirname(os.path.abspath(__file__))

_, REFUSED, PEER, MISMATCH, TIMED_OUT, INTERRUPTED, FAILED, PENDING = range(8)
_EXCEPTIONS = {REFUSED: RefusedError, MISMATCH: MismatchError, TIMED_OUT: TimedOutError}

# What signal handlers have raised during the main thread's present call.
_raised: list[BaseException] = []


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
    if status != 0:
        fail(status, _library().tutti_error().decode(errors="replace"), _library().tutti_error_rank())
    _raise_from_handler()


def fail(status: int, message: str, rank: int) -> NoReturn:
    """Raises the exception for a failure. No variable holds it, or its traceback would keep all callers' alive."""
    _raise_from_handler()
    raise _exception(status, message, rank)


def _raise_from_handler() -> None:
    if _raised and threading.current_thread() is threading.main_thread():
        raise _raised.pop()


def _exception(status: int, message: str, rank: int) -> Error:
    if status != PEER:
        return _EXCEPTIONS.get(status, Error)(message)
    error = PeerError(message)
    error.rank = rank
    return error
