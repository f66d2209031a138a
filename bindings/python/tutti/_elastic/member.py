"""This process's part in an elastic job, as elastic.h declares it."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Protocol

import torch
from torch import Tensor

from .._communicator import BROADCAST, TYPES, Call, close_at_exit, start
from .._errors import Error, PeerError, RefusedError
from .._library import check, function, heed_signals

_Transfer = ctypes.CFUNCTYPE(c_int, c_uint64, c_int)
_pack_place = struct.Struct("iiP").pack

_join = function("private_elastic_join", _Transfer, c_void_p)
_copy = function("private_elastic_copy", c_uint64, c_void_p, c_size_t)
_commit = function("private_elastic_commit", c_void_p, c_char_p, c_size_t)
_next = function("private_elastic_next", c_void_p)
_leave = function("private_elastic_leave", c_uint64)
_ids = function("private_elastic_ids", c_uint64, c_int, c_void_p)
_close = function("private_elastic_close", c_uint64, c_char_p)

_TYPES = {getattr(torch, name): number for name, number in TYPES.items()}


class _View(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("run", "comm", "changes")),
        *((name, c_int) for name in ("rank", "size", "committed", "newcomer", "left")),
    )


# Moves so many bytes at an address to the newcomers, or from the member that has the state.
Copy = Callable[[int, int], None]


class State(Protocol):
    def save(self, write: Copy) -> None: ...
    def load(self, read: Copy) -> None:
        """Changes nothing before it has read all."""


class Member:
    """Runs transactions: calls that are repeated, without the ranks that are lost meanwhile, until they stand.

    ``rank``, ``size`` and ``ids`` are those of the latest transaction, and the same on all members. So is
    ``sharers``, among whom the program may have shared out its work: the ids as of the step's start, its latest
    backward pass or the latest loss that was raised. ``training`` is set from this process's first step on.
    """

    def __init__(self, state: State) -> None:
        self._state, self._view = state, _View()
        self._transfer = _Transfer(self._on_transfer)
        self._raised: list[BaseException] = []
        self._parts: list[Callable[[], None]] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._changes = 0
        self.commits = 0
        self.training = False
        self.ids: tuple[int, ...] = ()
        heed_signals()
        self._update(_join(self._transfer, byref(self._view)))
        self.sharers: tuple[int, ...] = self.ids
        self.newcomer = bool(self._view.newcomer)
        close_at_exit(self)

    @property
    def rank(self) -> int:
        return int(self._view.rank)

    @property
    def size(self) -> int:
        return int(self._view.size)

    def add(self, part: Callable[[], None]) -> None:
        """Runs a function that sets up buffers and calls ``start``, now and whenever the transaction is repeated."""
        self._parts.append(part)
        part()

    def start(self, operation: int, tensor: Tensor, op: int = 0, root: int = 0) -> None:
        """Starts a collective in place. On a GPU it follows the current stream, on one of its own."""
        address = tensor.data_ptr()
        if operation == BROADCAST:
            call = Call(operation, TYPES["uint8"], address, address, tensor.nbytes, root=root)
        elif tensor.dtype in _TYPES:
            call = Call(operation, _TYPES[tensor.dtype], address, address, tensor.numel(), op)
        else:
            raise RefusedError(f"tutti: a tensor of {tensor.dtype} cannot be reduced")
        try:
            if tensor.is_cpu:
                start(self._view.comm, call)
            else:
                stream = self._stream(tensor.device)
                stream.wait_stream(torch.cuda.current_stream(tensor.device))
                start(self._view.comm, call, (1, stream.device_index, stream.cuda_stream))
        except PeerError:
            pass  # the commit finds that too

    def commit(self) -> None:
        """Returns once the results of all that was added stand."""
        while True:
            places = b"".join(_pack_place(1, s.device_index, s.cuda_stream) for s in self._streams.values())
            self._update(_commit(byref(self._view), places, len(self._streams)))
            if self._view.committed:
                break
            for part in self._parts:
                part()
        self._parts.clear()
        self.commits += 1

    def rank_of(self, member: int) -> int | None:
        """Returns the rank that a member has for the calls that are now started, unless it is lost."""
        ids = self._read_ids(present=True)
        return ids.index(member) if member in ids else None

    def next(self) -> bool:
        """Is for the time between two steps. It returns whether this process is still a member."""
        self._update(_next(byref(self._view)))
        return not self._view.left

    def leave(self) -> None:
        check(_leave(self._view.run))

    def close(self) -> None:
        """Is for the end of the process. A job whose result may not have been saved must not end well."""
        try:
            if self.newcomer and not self.training:
                self.abandon(error := Error("tutti: this newcomer has not come to the loop that the job is in"))
                raise error
            check(_close(self._view.run, None))
        except Error as error:
            sys.stdout.flush()
            print(error, file=sys.stderr, flush=True)
            os._exit(1)  # an exit handler has no other way to set the status

    def abandon(self, cause: BaseException) -> None:
        check(_close(self._view.run, f"{type(cause).__name__}: {cause}".encode(errors="replace")))

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._streams[device]

    def _read_ids(self, present: bool) -> tuple[int, ...]:
        ids = (c_int64 * self.size)(*[-1] * self.size)  # within a step there are never more than that
        check(_ids(self._view.run, present, ids))
        return tuple(ids)

    def _update(self, status: int) -> None:
        if self._raised:
            raise self._raised.pop()
        check(status)
        if self._changes != self._view.changes:
            self._changes, self.ids = self._view.changes, self._read_ids(present=False)

    def _on_transfer(self, stream: int, load: int) -> int:
        broken = False

        def copy(address: int, size: int) -> None:
            nonlocal broken
            status = _copy(stream, address, size)
            broken = status != 0
            check(status)

        try:
            (self._state.load if load else self._state.save)(copy)
        except BaseException as exception:
            if not (broken and isinstance(exception, Error)):  # Go knows of that, and may try again
                self._raised.append(exception)
            return 1
        return 0
