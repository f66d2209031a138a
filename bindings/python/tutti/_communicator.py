"""Communicators, and calls on bare addresses."""

import atexit
import contextlib
import ctypes
import multiprocessing.util
import os
import struct
import sys
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple, Protocol

from ._errors import Error, RefusedError
from ._library import PENDING, check, function, heed_signals

ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, GATHER, SCATTER, BROADCAST, BARRIER = range(1, 10)

OPS = {name: number for number, name in enumerate(["sum", "prod", "min", "max", "avg", "and", "or", "xor"], 1)}

_TYPE_NAMES = (
    "int8 uint8 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 bool int16 float8_e4m3fn float8_e5m2"
)
TYPES = {name: number for number, name in enumerate(_TYPE_NAMES.split(), 1)}

_pack_call = struct.Struct("iiiiPPNPPPi0PiiP").pack
_pack_message = struct.Struct("PNiiii").pack

# A tutti_place: whether it is on a GPU, the device, the stream.
Place = tuple[int, int, int]
HOST: Place = (0, 0, 0)

_join = function("join", c_void_p)
_new_id = function("new_id", c_void_p)
_join_id = function("join_id", c_char_p, c_int, c_int, c_double, c_void_p)
_describe = function("describe", c_uint64, c_void_p)
_set_call_timeout = function("set_call_timeout", c_uint64, c_double)
_split = function("split", c_uint64, c_int, c_int, c_void_p)
_subset = function("subset", c_uint64, c_void_p, c_int, c_void_p)
_shrink = function("shrink", c_uint64, c_void_p)
_grow = function("grow", c_uint64, c_void_p)
_abort = function("abort", c_uint64, c_char_p)
_close = function("close", c_uint64)
_collective = function("collective", c_uint64, c_char_p, c_void_p)
_exchange = function("exchange", c_uint64, c_char_p, c_size_t, c_char_p, c_void_p)
_wait = function("wait", c_uint64, c_double)
_release = function("release", c_uint64)


def as_int(name: str, value: int) -> int:
    """Refuses a number that C would silently cut short."""
    if not -(2**31) <= value < 2**31:
        raise RefusedError(f"tutti: {name} is {value}, which does not fit 32 bits")
    return value


class Call(NamedTuple):
    """A tutti_call with even blocks."""

    operation: int
    type: int = 0
    dst: int = 0
    src: int = 0
    elements: int = 0
    op: int = 0
    root: int = 0

    def packed(self, place: Place) -> bytes:
        operation, type, dst, src, elements, op, root = self
        return _pack_call(operation, type, op, as_int("root", root), dst, src, elements, 0, 0, 0, 0, *place)


class Message(NamedTuple):
    """A tutti_message."""

    buf: int
    elements: int
    type: int
    peer: int
    tag: int
    is_send: bool


class Request:
    """A call that has been started. It keeps the owners of the call's memory alive until that has finished."""

    def __init__(self, owners: object) -> None:
        self.handle = c_uint64()
        self._owners = owners

    def wait(self, seconds: float = -1) -> bool:
        """Returns whether the call has finished within that time, or raises its failure."""
        status = _wait(self.handle, seconds)
        if status == 0:
            self._owners = None
        check(0 if status == PENDING else status)
        return status == 0

    def finished(self) -> bool:
        return _wait(self.handle, 0) != PENDING

    def __del__(self, release: Callable[..., int] = _release) -> None:
        release(self.handle)


class Communicator:
    """A tutti_comm."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        info = (c_int * 4)()
        check(_describe(handle, info))
        self.rank: int
        self.size: int
        self.local_rank: int
        self.local_size: int
        self.rank, self.size, self.local_rank, self.local_size = info

    def set_call_timeout(self, seconds: float) -> None:
        check(_set_call_timeout(self.handle, seconds))

    def split(self, color: int, key: int) -> "Communicator | None":
        handle = _create(_split, self.handle, as_int("color", color), as_int("key", key))
        return _opened(handle) if handle else None

    def shrink(self) -> "Communicator":
        survivors = _opened(_create(_shrink, self.handle))
        _open.remove(self)
        return survivors

    def grow(self) -> "Communicator":
        if (handle := _create(_grow, self.handle)) == self.handle:
            return self
        grown = _opened(handle)
        _open.remove(self)
        return grown

    def abort(self, reason: str) -> None:
        check(_abort(self.handle, reason.encode(errors="replace")))

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            check(_close(self.handle))

    def abandon(self, cause: BaseException) -> None:
        """Tells the other ranks of an exception, and closes."""
        with contextlib.suppress(Error):  # the exception says more
            self.abort(f"{type(cause).__name__}: {cause}")
            self.close()

    def run(self, call: Call) -> None:
        check(_collective(self.handle, call.packed(HOST), None))

    def exchange(self, messages: Sequence[Message]) -> None:
        for message in messages:
            as_int("the peer", message.peer)
            as_int("the tag", message.tag)
        packed = b"".join(_pack_message(*message) for message in messages)
        check(_exchange(self.handle, packed, len(messages), None, None))


class Closer(Protocol):
    def close(self) -> None: ...
    def abandon(self, cause: BaseException) -> None: ...


_open: list[Closer] = []
os.register_at_fork(after_in_child=_open.clear)


def close_at_exit(closer: Closer) -> None:
    if not _open and multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        # A process that multiprocessing has forked ends without atexit.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    if closer not in _open:
        _open.append(closer)


def _opened(handle: int) -> Communicator:
    close_at_exit(communicator := Communicator(handle))
    return communicator


def _create(create: Callable[..., int], *arguments: object) -> int:
    heed_signals()
    handle = c_uint64()
    check(create(*arguments, byref(handle)))
    return handle.value


def join() -> Communicator:
    return _opened(_create(_join))


def start(handle: int, call: Call, place: Place = HOST) -> None:
    """Starts a call, or queues it on a GPU. A later call of the communicator tells of its failure."""
    pending = c_uint64()
    check(_collective(handle, call.packed(place), byref(pending) if place == HOST else None))
    _release(pending)


def new_id() -> bytes:
    made = ctypes.create_string_buffer(128)
    check(_new_id(made))
    return made.raw


def join_id(job: bytes, rank: int, size: int, seconds: float) -> int:
    """Returns a handle, which the caller has to close."""
    return _create(_join_id, job.ljust(128, b"\0"), rank, size, seconds)


def subset(handle: int, ranks: Sequence[int]) -> int:
    """Returns a handle, which the caller has to close."""
    return _create(_subset, handle, (c_int * len(ranks))(*ranks), len(ranks))


@atexit.register
def _close_all() -> None:
    """Delivers the last messages or, after an uncaught exception, tells the other ranks of it."""
    fatal = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    for closer in _open[::-1]:
        try:
            if fatal is None or isinstance(fatal, SystemExit):
                closer.close()
            else:
                closer.abandon(fatal)
        except Error as error:
            print(error, file=sys.stderr)
