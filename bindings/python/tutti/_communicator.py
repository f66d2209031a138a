"""Communicators and calls on bare addresses, for the NumPy interface and the PyTorch backend."""

import array
import atexit
import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from ctypes import byref, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from ._errors import Error, RefusedError
from ._library import PENDING, check, function, heed_signals
from ._worker import Worker

ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, GATHER, SCATTER, BROADCAST, BARRIER = range(1, 10)

OPS = {name: number for number, name in enumerate(["sum", "prod", "min", "max", "avg", "and", "or", "xor"], 1)}

_TYPE_NAMES = (
    "int8 uint8 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 bool int16 float8_e4m3fn float8_e5m2"
)
TYPES = {name: number for number, name in enumerate(_TYPE_NAMES.split(), 1)}

_pack_call = struct.Struct("iiiiPPNPPPi0PiiP").pack
_pack_message = struct.Struct("PNiiii").pack
_pack_place = struct.Struct("iiP").pack

# A tutti_place: whether it is on a GPU, the device, the stream.
Place = tuple[int, int, int]
HOST: Place = (0, 0, 0)

_join = function("join", c_void_p)
_new_id = function("new_id", c_void_p)
_join_id = function("join_id", c_char_p, c_int, c_int, c_double, c_void_p)
_describe = function("describe", c_uint64, c_void_p)
_check = function("check", c_uint64)
_set_call_timeout = function("set_call_timeout", c_uint64, c_double)
_split = function("split", c_uint64, c_int, c_int, c_void_p)
_subset = function("subset", c_uint64, c_void_p, c_int, c_void_p)
_shrink = function("shrink", c_uint64, c_void_p)
_abort = function("abort", c_uint64, c_char_p)
_close = function("close", c_uint64)
_collective = function("collective", c_uint64, c_char_p, c_void_p)
_exchange = function("exchange", c_uint64, c_char_p, c_size_t, c_char_p, c_void_p)
_probe = function("probe", c_uint64, c_int, c_void_p)
_wait = function("wait", c_uint64, c_double)
_release = function("release", c_uint64)


def as_int(name: str, value: int) -> int:
    """Refuses a number that C would silently cut short."""
    if not -(2**31) <= value < 2**31:
        raise RefusedError(f"tutti: {name} is {value}, which does not fit 32 bits")
    return value


class Call(NamedTuple):
    """A tutti_call without its place."""

    operation: int
    type: int = 0
    dst: int = 0
    src: int = 0
    elements: int = 0
    op: int = 0
    root: int = 0
    dst_counts: Sequence[int] | None = None
    src_counts: Sequence[int] | None = None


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

    def __init__(self, handle: int, timeout: float = 0) -> None:
        self.handle = handle
        info = (c_int * 4)()
        check(_describe(handle, info))
        self.rank: int
        self.size: int
        self.local_rank: int
        self.local_size: int
        self.rank, self.size, self.local_rank, self.local_size = info
        self.timeout = timeout
        self._started: list[Request] = []
        self._sweep_at = 0
        self._workers: dict[Hashable, Worker] = {}
        self._senders: list[Worker] = []
        _open.append(self)

    def check(self) -> None:
        check(_check(self.handle))

    def set_call_timeout(self, seconds: float) -> None:
        check(_set_call_timeout(self.handle, seconds))
        self.timeout = seconds

    def split(self, color: int, key: int) -> "Communicator | None":
        handle = _create(_split, self.handle, as_int("color", color), as_int("key", key))
        return Communicator(handle, self.timeout) if handle else None

    def subset(self, ranks: Sequence[int]) -> "Communicator":
        return Communicator(_create(_subset, self.handle, (c_int * len(ranks))(*ranks), len(ranks)), self.timeout)

    def shrink(self) -> "Communicator":
        survivors = Communicator(_create(_shrink, self.handle), self.timeout)
        _open.remove(self)
        return survivors

    def abort(self, reason: str) -> None:
        check(_abort(self.handle, reason.encode(errors="replace")))

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
            for worker in self._senders:
                worker.stop()
            try:
                check(_close(self.handle))
            finally:
                for worker in list(self._workers.values()):
                    worker.stop()

    def worker(self, purpose: Hashable, sends: bool = False) -> Worker:
        """Returns the one thread for a purpose. If that sends, closing waits for it first."""
        if purpose not in self._workers:
            self._workers[purpose] = Worker()
            if sends:
                self._senders.append(self._workers[purpose])
        return self._workers[purpose]

    def abandon(self, cause: BaseException) -> None:
        """Tells the other ranks of an exception, and closes."""
        with contextlib.suppress(Error):  # the exception says more
            self.abort(f"{type(cause).__name__}: {cause}")
            self.close()

    def all_reduce(self, address: int, elements: int, type: int, op: int) -> None:
        """The commonest call, in place on the host, with the least overhead."""
        call = _pack_call(ALL_REDUCE, type, op, 0, address, address, elements, 0, 0, 0, 0, 0, 0, 0)
        check(_collective(self.handle, call, None))

    def run(self, call: Call, place: Place = HOST, request: Request | None = None) -> None:
        """Makes a collective call or, with a request, starts it."""
        operation, type, dst, src, elements, op, root, dst_counts, src_counts = call
        lists = [None if counts is None else self._counts(counts) for counts in (dst_counts, src_counts)]
        addresses = [counts.buffer_info()[0] if counts else 0 for counts in lists]
        packed = _pack_call(operation, type, op, as_int("root", root), dst, src, elements, *addresses, 0, 0, *place)
        check(self._track(request, _collective(self.handle, packed, request and byref(request.handle))))

    def exchange(self, messages: Sequence[Message], place: Place = HOST, request: Request | None = None) -> None:
        """Does sends and receives or, with a request, starts them."""
        for message in messages:
            as_int("the peer", message.peer)
            as_int("the tag", message.tag)
        packed = b"".join(_pack_message(*message) for message in messages)
        status = _exchange(self.handle, packed, len(messages), _pack_place(*place), request and byref(request.handle))
        check(self._track(request, status))

    def probe(self, tag: int) -> int:
        rank = c_int()
        check(_probe(self.handle, as_int("the tag", tag), byref(rank)))
        return rank.value

    def _counts(self, counts: Sequence[int]) -> "array.array[int]":
        if len(counts) != self.size or min(counts) < 0:
            raise RefusedError(f"tutti: the counts {list(counts)} are not a length for each of {self.size} ranks")
        return array.array("Q", counts)

    def _track(self, request: Request | None, status: int) -> int:
        """Keeps a request for as long as its call may run, whatever the program does with it."""
        if request is None or status != 0:
            return status
        started = self._started
        if len(started) >= self._sweep_at:
            for old in [old for old in started if old.finished()]:
                with contextlib.suppress(ValueError):  # another thread was sweeping too
                    started.remove(old)
            self._sweep_at = 2 * len(started)
        started.append(request)
        return status


_open: list[Communicator] = []
os.register_at_fork(after_in_child=_open.clear)


def _create(create: Callable[..., int], *arguments: object) -> int:
    heed_signals()
    handle = c_uint64()
    check(create(*arguments, byref(handle)))
    return handle.value


def join() -> Communicator:
    return Communicator(_create(_join))


def new_id() -> bytes:
    made = ctypes.create_string_buffer(128)
    check(_new_id(made))
    return made.raw


def join_id(job: bytes, rank: int, size: int, seconds: float) -> Communicator:
    return Communicator(_create(_join_id, job.ljust(128, b"\0"), rank, size, seconds))


@atexit.register
def _close_all() -> None:
    """Delivers the last messages or, after an uncaught exception, tells the other ranks of it."""
    fatal = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for communicator in _open[::-1]:
        try:
            if fatal is None:
                communicator.close()
            else:
                communicator.abandon(fatal)
        except Error as error:
            print(error, file=sys.stderr)
