"""The parameter server: a store of tensors and embedding tables, for NumPy arrays and PyTorch tensors.

``tutti run -n 4 --servers 2`` starts servers. With none, a synchronous store works by collectives.
``EmbeddingBag`` is a PyTorch module on a table, and ``EmbeddingOptimizer`` steps it; naming either loads PyTorch.

>>> import numpy as np
>>> from tutti.kvstore import Op, Optimizer, Store
>>> store = Store(optimizer=Optimizer("sgd", 1), checkpoints="saved")

A dense key:

>>> w, grad = np.float32([10, 20]), np.float32([1, 2])
>>> store.init("w", w)
>>> store.push("w", grad)
>>> store.pull("w", w).tolist()
[9.0, 18.0]
>>> store.set_rate(0.5, "w")
>>> store.push_pull("w", w, grad).tolist(), store.step("w")
([8.5, 17.0], 2)
>>> store.init_many({"bias": np.float32([1]), "gain": np.float32([2])})

A table:

>>> store.init_table("words", 2)
>>> store.push_rows("words", [5], grad)
>>> store.pull_rows("words", [5], np.empty(2, np.float32)).tolist()
[-1.0, -2.0]
>>> store.peek_rows("words", [6], np.empty(2, np.float32)).tolist(), store.stats("words").rows
([0.0, 0.0], 1)

A batch that overlaps with computing:

>>> pending = store.start(Op("w", push=grad, pull=w), Op("words", [5], push=grad))
>>> pending.wait()
>>> pending.done(), w.tolist()
(True, [8.0, 16.0])

The rest:

>>> store.publish("greeting", b"hello")
>>> store.wait_for("greeting")
b'hello'
>>> store.lost()
[]
>>> store.checkpoint()
>>> store.close()
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from ctypes import byref, c_size_t, c_uint64
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

from . import _communicator, _kv
from ._communicator import Communicator, Request, as_int
from ._errors import Error, RefusedError
from ._library import check, heed_signals

if TYPE_CHECKING:
    from ._torch.embedding import EmbeddingBag, EmbeddingOptimizer

__all__ = ["EmbeddingBag", "EmbeddingOptimizer", "LostSteps", "Op", "Optimizer", "Pending", "Stats", "Store"]


def __getattr__(name: str) -> type:
    if name not in ("EmbeddingBag", "EmbeddingOptimizer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._torch import embedding  # which loads PyTorch

    return embedding.EmbeddingBag if name == "EmbeddingBag" else embedding.EmbeddingOptimizer


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Steps as the one of its name in torch.optim does, whose defaults fill in what is None.

    ``momentum`` is also beta1; ``smoothing`` is beta2, alpha or rho; ``clip`` limits each element of a gradient.
    """

    name: Literal["sgd", "adagrad", "row-adagrad", "adadelta", "rmsprop", "adam", "adamw", "adamax"]
    rate: float
    _: dataclasses.KW_ONLY
    momentum: float | None = None
    smoothing: float | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    clip: float | None = None


def _optimizer(optimizer: Optimizer | None) -> _kv.Optimizer:
    made = _kv.Optimizer()
    if optimizer is not None:
        if not isinstance(optimizer, Optimizer):
            raise RefusedError(f"tutti: optimizer is a {type(optimizer).__name__}, and not a kvstore.Optimizer")
        check(_kv.make_optimizer(_kv.text(optimizer.name), optimizer.rate, byref(made)))
        for name, value in dataclasses.asdict(optimizer).items():
            if name != "name" and value is not None:
                setattr(made, name, value)
    return made


class Op(NamedTuple):
    """A push, a pull, or the one and then the other. With ids, it is for the rows of a table."""

    key: str
    ids: Any = None
    push: Any = None
    pull: Any = None
    peek: bool = False
    priority: int = 0


class LostSteps(NamedTuple):
    """Steps of a key that died with a server."""

    server: int
    key: str
    first: int
    last: int


class Stats(NamedTuple):
    """The rows and bytes of keys on all servers, and how many of this worker's pushes of them were too stale."""

    rows: int
    bytes: int
    dropped: int


class Pending:
    """A batch that ``Store.start`` has begun."""

    def __init__(self, _request: Request) -> None:
        self._request = _request

    def wait(self) -> None:
        """Waits for the batch, and raises its error."""
        self._request.wait()

    def done(self) -> bool:
        """Returns whether wait would return at once."""
        return self._request.finished()


def _choice(what: str, value: str | None, choices: list[str | None]) -> int:
    if value not in choices:
        raise RefusedError(f"tutti: {what} is {value!r}; choose from {', '.join(map(repr, choices))}")
    return choices.index(value)


def _workers(comm: Any) -> tuple[Communicator, bool]:
    """Returns the communicator of the workers, and whether it is new."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized() and (comm is None or isinstance(comm, dist.ProcessGroup)):
        from ._torch.group import communicator_of

        if found := communicator_of(comm or dist.group.WORLD):
            return found, False
    if comm is None:
        return _communicator.join(), True
    if not hasattr(comm, "_communicator"):
        raise RefusedError(
            f"tutti: comm is a {type(comm).__name__}, and not a tutti.Comm or a group of the tutti backend"
        )
    return comm._communicator, False


class Store:
    """A worker's end of a store. All workers open it together, with the same settings.

    ``comm`` is a tutti.Comm or a process group of the tutti backend. By default it is PyTorch's default group if
    that is one, and otherwise the job of this process's launcher.

    ``staleness`` is for the mode async: a gradient is dropped if more pushes of others have come since this worker's
    pull. ``geo_steps`` is how many steps a worker takes on its own in the mode geo, by default 8. ``threshold`` fixes
    the magnitude of 2-bit compression. ``checkpoints`` is a shared folder, whose newest is restored. ``servers`` and
    ``token`` take the place of TUTTI_SERVERS and TUTTI_TOKEN.

    ``mode``, ``rank`` and ``size`` are the store's mode, this worker's rank, and the number of workers.
    """

    def __init__(
        self,
        comm: Any = None,
        *,
        mode: Literal["sync", "async", "geo"] = "sync",
        optimizer: Optimizer | None = None,
        staleness: int = 0,
        geo_steps: int = 0,
        compression: Literal["float16", "bfloat16", "2bit", "1bit"] | None = None,
        threshold: float = 0,
        checkpoints: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 0,
        servers: Sequence[str] | str | None = None,
        token: str | None = None,
    ) -> None:
        if checkpoints is not None and b"\0" in os.fsencode(checkpoints):
            raise RefusedError(f"tutti: {checkpoints!r} is no path")
        config = _kv.Config(
            mode=_choice("mode", mode, ["sync", "async", "geo"]),
            optimizer=_optimizer(optimizer),
            staleness=as_int("staleness", staleness),
            geo_steps=as_int("geo_steps", geo_steps),
            compression=_choice("compression", compression, [None, "float16", "bfloat16", "2bit", "1bit"]),
            threshold=threshold,
            checkpoints=None if checkpoints is None else os.fsencode(checkpoints),
            checkpoint_every=as_int("checkpoint_every", checkpoint_every),
            servers=None if servers is None else _kv.text(servers if isinstance(servers, str) else ",".join(servers)),
            token=None if token is None else _kv.text(token),
        )
        workers, joined = _workers(comm)
        self.mode, self.rank, self.size = mode, workers.rank, workers.size
        self._comm, self._optimizer = workers, optimizer
        self._handle = c_uint64()
        self._started: list[Request] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        heed_signals()
        with contextlib.ExitStack() as stack:
            if joined:
                stack.callback(self._leave, workers)
            check(_kv.open_store(workers.handle, byref(config), byref(self._handle)))
            stack.callback(lambda: check(_kv.close(self._handle)))
            self._closing = stack.pop_all()
        _open.append(self)

    def _leave(self, workers: Communicator) -> None:
        with contextlib.suppress(Error):  # the store has told of a worker's death, or tolerates it
            workers.close()

    def _split(self) -> Communicator | None:
        """Returns a new communicator of the workers, which is closed with the store."""
        if own := self._comm.split(0, self.rank):
            self._closing.callback(self._leave, own)
        return own

    def __deepcopy__(self, memo: object) -> Store:
        return self  # so a copy of a model shares its tables

    def __reduce__(self) -> NoReturn:
        raise TypeError("tutti: a Store cannot be pickled; save a model's state_dict(), and the store by checkpoint()")

    def __enter__(self) -> Store:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.suppress(*([Error] if error else [])):  # the exception says more
            self.close()

    def close(self) -> None:
        """Waits for what has been started. It takes no checkpoint."""
        if self in _open:
            _open.remove(self)
            self._closing.close()

    def init(self, key: str, value: Any, optimizer: Optimizer | None = None) -> None:
        """Makes a key with rank 0's value, unless a checkpoint has one. All workers call it.

        The key's buffers then have the shape of this value, or are flat.
        """
        _owner, address, elements, kind, where = _kv.memory(key, value)
        self._check_shapes(key, value)
        settings, place = _optimizer(optimizer), _kv.Where(*where)
        check(_kv.init(self._handle, _kv.text(key), address, elements, kind, byref(settings), byref(place)))
        if value.ndim > 1:
            self._shapes[key] = tuple(value.shape)

    def init_many(self, values: Mapping[str, Any]) -> None:
        """Is init for many keys at once, such as a state_dict, with the store's optimizer. It makes all or none."""
        owners: list[object] = []
        packed = b"".join(self._pack(owners, key, None, value, None) for key, value in values.items())
        check(_kv.init_many(self._handle, packed, len(values)))
        self._shapes |= {key: tuple(value.shape) for key, value in values.items() if value.ndim > 1}

    def _check_shapes(self, key: str, *values: Any) -> None:
        """The store knows only lengths, and would take a transposed gradient."""
        shape = self._shapes.get(key)
        for value in values:
            if shape and value is not None and value.shape != shape and value.ndim > 1:
                raise RefusedError(
                    f"tutti: {key!r}: the key has the shape {shape}, and the buffer {tuple(value.shape)}"
                )

    def init_table(
        self,
        key: str,
        width: int,
        *,
        seed: int = 0,
        uniform: float = 0,
        normal: float = 0,
        admit: int = 0,
        evict: int = 0,
        limit: int = 0,
        optimizer: Optimizer | None = None,
    ) -> None:
        """Makes a key that maps 64-bit ids to rows of float32. All workers call it.

        A new row is uniform between ``uniform`` and its negative, or normal with the deviation ``normal``, or zero; it
        depends on ``seed`` and its id alone. An id gets a row once it has been pushed ``admit`` times, and loses it
        after ``evict`` pushes of the table without it. ``limit`` is bytes on each server.
        """
        if not (0 <= limit < 2**63 and -(2**63) <= seed < 2**64):
            raise RefusedError(f"tutti: {key!r}: the seed {seed} or the limit {limit} is out of range")
        counts = as_int("width", width), as_int("admit", admit), as_int("evict", evict)
        table = _kv.Table(*counts, seed, uniform, normal, int(limit), _optimizer(optimizer))
        check(_kv.init_table(self._handle, _kv.text(key), byref(table)))

    def push(self, key: str, grad: Any) -> None:
        """Hands in a gradient. In a synchronous store, the nth pushes of all workers are summed."""
        self._run(key, None, grad, None)

    def pull(self, key: str, dst: Any) -> Any:
        """Overwrites dst with the value, once this worker's pushes have taken effect, and returns it."""
        self._run(key, None, None, dst)
        return dst

    def push_pull(self, key: str, dst: Any, grad: Any) -> Any:
        """Is push and then pull, with both directions under way at once. dst may be grad."""
        if dst is None or grad is None:  # as a parameter's grad is, if it had no part in the loss
            raise RefusedError(f"tutti: {key!r}: push_pull needs both dst and grad, and one is None")
        self._run(key, None, grad, dst)
        return dst

    def push_rows(self, key: str, ids: Any, grads: Any) -> None:
        """Is push for a table: grads has a row for each of ids, which may repeat, and be in any order."""
        self._run(key, ids, grads, None)

    def pull_rows(self, key: str, ids: Any, dst: Any) -> Any:
        """Overwrites dst with the row of each of ids, makes those that the table lacks, and returns dst."""
        self._run(key, ids, None, dst)
        return dst

    def peek_rows(self, key: str, ids: Any, dst: Any) -> Any:
        """Gives the same values as pull_rows, but makes no row. It is for evaluation."""
        self._run(key, ids, None, dst, peek=True)
        return dst

    def start(self, *ops: Op) -> Pending:
        """Begins ops on different keys, and returns at once. Leave their arrays alone until they are done."""
        for op in ops:
            if not isinstance(op, Op):
                raise RefusedError(f"tutti: start takes each Op as an argument, and got a {type(op).__name__}")
        owners: list[object] = []
        request = Request(owners)
        # A tensor may be given other memory meanwhile, but its detached view keeps the old.
        views: list[list[Any]] = [[part.detach() if hasattr(part, "detach") else part for part in op] for op in ops]
        packed = b"".join([self._pack(owners, *op) for op in views])
        check(_kv.start(self._handle, packed, len(ops), byref(request.handle)))
        self._started = [*(old for old in self._started if not old.finished()), request]
        return Pending(request)

    def _run(self, key: str, ids: Any, push: Any, pull: Any, peek: bool = False) -> None:
        owners: list[object] = []
        check(_kv.start(self._handle, self._pack(owners, key, ids, push, pull, peek), 1, None))

    def _run_all(self, ops: Sequence[Op]) -> None:
        owners: list[object] = []
        check(_kv.start(self._handle, b"".join([self._pack(owners, *op) for op in ops]), len(ops), None))

    def _pack(
        self, owners: list[object], key: str, ids: Any, push: Any, pull: Any, peek: bool = False, priority: int = 0
    ) -> bytes:
        """Returns a tutti_kv_op, and adds what that points to to owners."""
        name, name_at = _kv.locate(key) if isinstance(key, str) else (_kv.text(key), 0)  # which refuses it
        pushed = None if push is None else _kv.memory(key, push)
        pulled = None if pull is None else _kv.memory(key, pull, True)
        if key in self._shapes:
            self._check_shapes(key, push, pull)
        either = pushed or pulled
        if either is None or (pushed and pulled and pushed[2:] != pulled[2:]):
            raise RefusedError(f"tutti: {key!r}: an op needs a push, a pull, or both of one length, type and device")
        listed = _kv.NOTHING if ids is None else _kv.id_memory(key, ids)
        owners += name, pushed, pulled, listed
        _, _, elements, kind, (on_gpu, device, stream) = either
        # An empty tensor needs some address, since 0 would leave it out.
        source, to = (pushed[1] or name_at) if pushed else 0, (pulled[1] or name_at) if pulled else 0
        peeks, priority = 1 if peek else 0, priority and as_int("priority", priority)
        return _kv.pack_op(
            name_at, listed[1], listed[2], source, to, elements, kind, peeks, priority, on_gpu, device, stream
        )

    def set_rate(self, rate: float, key: str | None = None) -> None:
        """Sets the learning rate for this worker's later pushes of a key, or of all that there are."""
        check(_kv.set_rate(self._handle, None if key is None else _kv.text(key), rate))

    def step(self, key: str) -> int:
        """Returns this worker's pushes of a key, added to the step of the checkpoint that was restored."""
        step = c_uint64()
        check(_kv.step(self._handle, _kv.text(key), byref(step)))
        return step.value

    def checkpoint(self) -> None:
        """Saves all keys. In a synchronous store all workers call it, and otherwise any one."""
        check(_kv.checkpoint(self._handle))

    def stats(self, key: str | None = None) -> Stats:
        """Describes a key, or all that there are."""
        usage = (c_uint64 * 3)()
        check(_kv.stats(self._handle, None if key is None else _kv.text(key), usage))
        return Stats(*usage)

    def lost(self) -> list[LostSteps]:
        """Returns what restarts of servers have cost this worker so far."""
        count = c_size_t()
        check(_kv.lost(self._handle, None, 0, byref(count)))
        lost = (_kv.LostSteps * count.value)()
        check(_kv.lost(self._handle, lost, len(lost), byref(count)))
        return [LostSteps(steps.server, steps.key.decode(), steps.first, steps.last) for steps in lost]

    def publish(self, name: str, blob: bytes) -> None:
        """Gives all workers up to 32 KiB, under a name that no other worker publishes."""
        own = bytes(memoryview(blob))
        check(_kv.publish(self._handle, _kv.text(name), own, len(own)))

    def wait_for(self, name: str, timeout: float | None = None) -> bytes:
        """Returns the blob of that name once it has been published. timeout is in seconds."""
        seconds = 0 if timeout is None else max(timeout, 1e-9)  # in C, 0 is the communicator's limit
        blob, size = ctypes.create_string_buffer(_kv.MAX_BLOB), c_size_t()
        check(_kv.wait_for(self._handle, _kv.text(name), blob, len(blob), byref(size), seconds))
        return blob.raw[: size.value]


_open: list[Store] = []
os.register_at_fork(after_in_child=_open.clear)


@atexit.register
def _close_all() -> None:
    """Runs before the communicators are closed, having been registered after them."""
    for store in _open[::-1]:
        try:
            store.close()
        except Error as error:
            print(error, file=sys.stderr)
