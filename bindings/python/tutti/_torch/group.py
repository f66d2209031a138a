"""The process group."""

import os
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from .. import _communicator as calls
from .. import _library
from .._communicator import Call, Communicator
from .._errors import Error, RefusedError
from .collectives import Collectives, Tensors
from .cuda import Streams
from .options import is_blocking, short_form
from .transfer import Transfer
from .work import AnySourceWork, HostWork, Work, Works


def create(options: Any) -> "ProcessGroup":
    """Makes the group that PyTorch describes. Sub-groups of a tutti world share its connections."""
    world, seconds = dist.group.WORLD, options.timeout.total_seconds()
    if isinstance(world, ProcessGroup) and options.global_ranks_in_group:
        communicator = world._communicator.subset(options.global_ranks_in_group)
    else:
        communicator = _join(options.store, options.group_rank, options.group_size, seconds)
    communicator.set_call_timeout(seconds)
    group = ProcessGroup(communicator, options.store)
    if hasattr(options, "process_group"):  # the one that PyTorch has prepared, and that this one replaces
        group.bound_device_id = options.process_group.bound_device_id
    return group


def _join(store: Store, rank: int, size: int, seconds: float) -> Communicator:
    # A store may outlive a group, or a restart, so each joining has a key of its own.
    prefix = f"tutti/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    key = f"{prefix}/id/{store.add(f'{prefix}/joins/{rank}', 1)}"
    if rank == 0:
        store.set(key, calls.new_id().hex())
    return calls.join_id(bytes.fromhex(store.get(key).decode()), rank, size, seconds)


class _Splitter:
    """A group's backend for "cuda" with no index, which split_group asks whether it can split.

    The group cannot say yes itself: new_group asks the backend of one GPU, and then needs that to be a C++ object.
    """

    supports_splitting = True
    options = None

    def __init__(self, group: "ProcessGroup") -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)


class ProcessGroup(Collectives, dist.ProcessGroup):  # type: ignore[misc]
    """A process group that is its own backend, for every device."""

    supports_coalescing = True
    supports_splitting = False  # but see _Splitter
    supports_shrinking = False
    supports_time_estimate = False
    supports_reconfigure = False
    supports_window = False

    def __init__(self, communicator: Communicator, store: Store) -> None:
        dist.ProcessGroup.__init__(self, communicator.rank, communicator.size)  # type: ignore[call-arg, arg-type]
        self._communicator = communicator
        self._store = store
        self._streams: dict[torch.device, Streams] = {}
        self._owing = []
        self._batch: Transfer | None = None
        self._batched: list[Work] = []
        self._earlier_failures = _library.failures
        self._name = self._description = ""

    def _submit(self, transfer: Transfer, opts: Any) -> Work:
        streams = self._streams_of(transfer.device)
        if is_blocking(opts):
            self._settle()
            if streams:
                streams.run(transfer)
            else:
                transfer.run(self._communicator)
            return Work(transfer.result)
        work = streams.start(transfer) if streams else HostWork(self._communicator, transfer)
        if isinstance(work, HostWork) and transfer.calls:
            self._owing = [earlier for earlier in (*self._owing, work) if earlier.owes_copies()]
            if not transfer.held:  # a barrier
                work = Works([*self._owing, work])
        if self._batch is not None:
            self._batched.append(work)
        return work

    def _settle(self) -> None:
        owing, self._owing = self._owing, []
        for work in owing:
            work.wait()

    def _streams_of(self, device: torch.device) -> Streams | None:
        if device.type == "cuda" and device not in self._streams:
            self._streams[device] = Streams(self._communicator, device)
        return self._streams.get(device)

    @short_form()
    def barrier(self, opts: Any = None) -> Work:
        """Like NCCL's, it also waits for this rank's GPU."""
        for streams in self._streams.values():
            streams.drain()
        transfer = Transfer()
        transfer.calls.append(Call(calls.BARRIER))
        limit, usual = getattr(opts, "timeout", timedelta()).total_seconds(), self._communicator.timeout
        if limit <= 0 or not is_blocking(opts):
            return self._submit(transfer, opts)
        self._communicator.set_call_timeout(limit)
        try:
            return self._submit(transfer, opts)
        finally:
            self._communicator.set_call_timeout(usual)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every call names the ranks that it has waited for in vain."""
        opts = dist.BarrierOptions()
        opts.asyncOp, opts.timeout = False, timeout or timedelta()
        self.barrier(opts)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message(tensors, peer, tag, True)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message(tensors, peer, tag, False)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if not tensors[0].is_cpu:
            raise RefusedError("tutti: a receive from any rank takes a CPU tensor; name the source")
        return AnySourceWork(self._communicator, tensors[0], tag)

    recvAnysource = recv_anysource

    def _message(self, tensors: Tensors, peer: int, tag: int, is_send: bool) -> Work:
        transfer = self._batch or Transfer()
        for tensor in tensors:
            transfer.add_message(tensor, peer, tag, is_send)
        return Work([]) if transfer is self._batch else self._submit(transfer, None)

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch, self._batched = Transfer(), []

    def _end_coalescing(self, device: torch.device) -> Work:
        batch, works = self._batch, self._batched
        self._batch, self._batched = None, []
        if batch is not None and batch.messages:
            works.append(self._submit(batch, None))
        return works[0] if len(works) == 1 else Works(works)

    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        if self._communicator.rank not in ranks:
            return None
        communicator = self._communicator.subset(ranks)
        if timeout is not None:
            communicator.set_call_timeout(timeout.total_seconds())
        name = group_name or f"{self._name}:split:{list(ranks)}"
        part = ProcessGroup(communicator, PrefixStore(f"{name}/", self._store))
        part._name, part._description = name, group_desc or f"{self._description}:split"
        return part

    def shutdown(self) -> None:
        """An exception leaves destroy_process_group half done, so a program that is cleaning up after one failure
        is only warned of the next."""
        cleaning_up = _library.failures > self._earlier_failures
        try:
            self._communicator.close()
        except Error as error:
            if not cleaning_up:
                raise
            warnings.warn(str(error), RuntimeWarning, stacklevel=3)
        for work in self._owing:
            work.is_completed()  # which makes its copies

    def abort(self) -> None:
        self._communicator.abandon(Error("the process group was aborted"))

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.set_call_timeout(timeout.total_seconds())

    _set_default_timeout = set_timeout

    def _get_backend(self, device: torch.device) -> Any:
        return _Splitter(self) if device == torch.device("cuda") else self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _set_sequence_number_for_group(self) -> None:
        """PyTorch 2.11 has a group that it has split agree on a number for its calls. tutti's count from 0."""

    def get_group_store(self) -> Store:
        return self._store

    # The base class keeps these in its backends, of which it has none.

    def getBackendName(self) -> str:
        return "tutti"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, desc: str) -> None:
        self._description = desc

    name = _get_backend_name = getBackendName
    _set_group_name = setGroupName
    _set_group_desc = setGroupDesc
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
