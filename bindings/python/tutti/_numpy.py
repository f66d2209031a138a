"""The interface for NumPy arrays."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal

from . import _communicator as calls
from ._communicator import OPS, TYPES, Call, Communicator, Message
from ._errors import RefusedError

if TYPE_CHECKING:
    from numpy import generic
    from numpy.typing import NDArray

    Array = NDArray[Any]

Op = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"]


def join() -> Comm:
    """Joins the job that this process's launcher started. With no launcher, the job has this one rank."""
    return Comm(calls.join())


class Comm:
    """Ranks that make the same collective calls in the same order.

    ``join``, ``split``, ``shrink`` and ``grow`` make one.

    ``rank`` and ``size`` count all of its ranks, and ``local_rank`` and ``local_size`` those on this host.

    Arrays may have any layout. A call that writes into its argument also returns it. Where there is a block for
    each rank, the blocks lie along the first axis.
    """

    def __init__(self, _communicator: Communicator) -> None:
        self._communicator = _communicator
        self.rank = _communicator.rank
        self.size = _communicator.size
        self.local_rank = _communicator.local_rank
        self.local_size = _communicator.local_size

    def __enter__(self) -> Comm:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, Exception | KeyboardInterrupt):
            self._communicator.abandon(error)
        else:
            self.close()

    def close(self) -> None:
        """Frees the communicator, and raises a failure that no call has raised yet. A with statement does that."""
        self._communicator.close()

    def abort(self, reason: str) -> None:
        """Fails the communicator on all ranks, which are told the reason."""
        self._communicator.abort(reason)

    def set_call_timeout(self, seconds: float) -> None:
        """Limits how long each call may wait for a slow rank. The default, 0, is no limit."""
        self._communicator.set_call_timeout(seconds)

    def split(self, color: int, key: int = 0) -> Comm | None:
        """Returns the ranks that give this color, ordered by key and rank, or None for a negative color."""
        part = self._communicator.split(color, key)
        return Comm(part) if part else None

    def shrink(self) -> Comm:
        """Returns the ranks that are left after a failure, and closes this communicator."""
        return Comm(self._communicator.shrink())

    def grow(self) -> Comm:
        """Admits the processes that wait to enter the job, and closes this communicator. If none waits, returns it."""
        grown = self._communicator.grow()
        return self if grown is self._communicator else Comm(grown)

    def barrier(self) -> None:
        """Returns once all ranks have called it."""
        self._communicator.run(Call(calls.BARRIER))

    def broadcast(self, array: Array, root: int = 0) -> Array:
        """Overwrites array with root's."""
        own = _dense(array, written=self.rank != root)
        self._run(calls.BROADCAST, own, own, root=root)
        return array if self.rank == root else _written(array, own)

    def all_reduce(self, array: Array, op: Op = "sum") -> Array:
        """Overwrites array with the reduction over all ranks."""
        own = _dense(array, written=True)
        self._run(calls.ALL_REDUCE, own, own, op=op)
        return _written(array, own)

    def reduce(self, array: Array, op: Op = "sum", root: int = 0) -> Array | None:
        """Returns the reduction over all ranks to root, and None to the others."""
        array = _dense(array)
        result = _empty(array, array.shape) if self.rank == root else None
        self._run(calls.REDUCE, result, array, op=op, root=root)
        return result

    def reduce_scatter(self, array: Array, op: Op = "sum") -> Array:
        """Returns this rank's block of the reduction."""
        array = _dense(array)
        result = _empty(array, self._block_shape(array))
        self._run(calls.REDUCE_SCATTER, result, array, op=op)
        return result

    def all_gather(self, array: Array | generic) -> Array:
        """Returns the arrays of all ranks, stacked."""
        array = _dense(array)
        result = _empty(array, (self.size, *array.shape))
        self._run(calls.ALL_GATHER, result, array)
        return result

    def gather(self, array: Array | generic, root: int = 0) -> Array | None:
        """Returns the arrays of all ranks, stacked, to root, and None to the others."""
        array = _dense(array)
        result = _empty(array, (self.size, *array.shape)) if self.rank == root else None
        self._run(calls.GATHER, result, array, root=root)
        return result

    def scatter(self, array: Array, blocks: Array | None, root: int = 0) -> Array:
        """Overwrites array with ``blocks[rank]`` of root. The others' blocks are ignored."""
        if self.rank != root:
            blocks = None
        elif blocks is None or blocks.shape != (self.size, *array.shape) or blocks.dtype != array.dtype:
            raise RefusedError(f"tutti: the root's blocks must be {array.dtype} of shape {(self.size, *array.shape)}")
        own = _dense(array, written=True)
        self._run(calls.SCATTER, own, None if blocks is None else _dense(blocks), root=root)
        return _written(array, own)

    def all_to_all(self, array: Array) -> Array:
        """Sends block i to rank i, and returns the blocks that it receives."""
        array = _dense(array)
        self._block_shape(array)
        result = _empty(array, array.shape)
        self._run(calls.ALL_TO_ALL, result, array)
        return result

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Sends array. It may wait for the matching recv."""
        own = _dense(array)
        self._communicator.exchange([Message(own.ctypes.data, *_elements(own), to, tag, True)])

    def recv(self, array: Array, source: int, tag: int = 0) -> Array:
        """Overwrites array with the next message that has this tag."""
        own = _dense(array, written=True)
        self._communicator.exchange([Message(own.ctypes.data, *_elements(own), source, tag, False)])
        return _written(array, own)

    def _block_shape(self, array: Array) -> tuple[int, ...]:
        if array.ndim == 0 or len(array) % self.size:
            raise RefusedError(f"tutti: the first axis of shape {array.shape} is no multiple of the {self.size} ranks")
        return (len(array) // self.size, *array.shape[1:])

    def _run(self, operation: int, dst: Array | None, src: Array | None, op: Op | None = None, root: int = 0) -> None:
        block = min((array for array in (dst, src) if array is not None), key=lambda array: array.size)
        elements, kind = _elements(block)
        if operation == calls.ALL_TO_ALL:
            elements //= self.size
        to, of = (0 if array is None else array.ctypes.data for array in (dst, src))
        self._communicator.run(Call(operation, kind, to, of, elements, _op(op, block) if op is not None else 0, root))


def _dense(array: Any, written: bool = False) -> Array:
    """Returns array, or a copy, in C order and this machine's byte order."""
    import numpy

    if not isinstance(array, numpy.ndarray if written else numpy.ndarray | numpy.generic):
        raise RefusedError(f"tutti: got a {type(array).__name__}, and needs a NumPy array")
    if array.dtype.hasobject:
        raise RefusedError("tutti: an array of Python objects cannot be sent")
    if written and not array.flags.writeable:
        raise RefusedError("tutti: the array is read-only, and the call writes into it")
    return numpy.asarray(array, array.dtype.newbyteorder("="), order="C")


def _empty(like: Array, shape: tuple[int, ...]) -> Array:
    import numpy

    return numpy.empty(shape, like.dtype)


def _written(array: Array, own: Array) -> Array:
    if own.ctypes.data != array.ctypes.data:
        array[...] = own
    return array


def _elements(array: Array) -> tuple[int, int]:
    """Returns the count and type under which an array travels: complex numbers as pairs, unknown types as bytes."""
    pairs = array.dtype.kind == "c"
    name = f"float{4 * array.itemsize}" if pairs else array.dtype.name
    if name in TYPES:
        return array.size << pairs, TYPES[name]
    return array.nbytes, TYPES["uint8"]


def _op(op: Op, array: Array) -> int:
    if op not in OPS:
        raise RefusedError(f"tutti: op is {op!r}; choose from {', '.join(OPS)}")
    if array.dtype.name not in TYPES and not (array.dtype.char in "FD" and op in ("sum", "avg")):
        raise RefusedError(f"tutti: there is no {op} of {array.dtype}")
    return OPS[op]
