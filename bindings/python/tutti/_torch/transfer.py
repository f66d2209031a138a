"""Turns tensors of any layout and dtype into calls on plain memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._communicator import HOST, OPS, TYPES, Call, Communicator, Message, Place, Request
from .._errors import RefusedError

DTYPES = {getattr(torch, name): number for name, number in TYPES.items()}

_OP_NAMES = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "AVG": "avg"}
_OP_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}

# By the hash of a ReduceOp, which is its number. Asking for its kind and comparing that takes microseconds.
REDUCTIONS = {hash(ReduceOp(getattr(ReduceOp, theirs))): OPS[ours] for theirs, ours in _OP_NAMES.items()}
assert len(REDUCTIONS) == len(OPS)


def is_plain(tensor: Tensor) -> bool:
    """Returns whether a dense tensor's memory is just its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def travels_as(tensor: Tensor) -> tuple[int, int]:
    """Returns tutti's type for a tensor, and how many of those make one of its elements."""
    if tensor.dtype in DTYPES:
        return DTYPES[tensor.dtype], 1
    if tensor.is_complex():
        return DTYPES[tensor.dtype.to_real()], 2
    return TYPES["uint8"], tensor.element_size()


class Transfer:
    """What one method of a process group has to do: some calls, or messages, and then some copies.

    It keeps all tensors that those use alive.
    """

    def __init__(self, result: Sequence[Tensor] = ()) -> None:
        self.result = list(result)
        self.device = torch.device("cpu")
        self.held: list[Tensor] = []
        self.calls: list[Call] = []
        self.messages: list[Message] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor) -> Tensor:
        """Returns plain memory with the tensor's values."""
        tensor = self._admit(tensor)
        return tensor if is_plain(tensor) else self._admit(tensor.detach().resolve_conj().resolve_neg().contiguous())

    def write(self, tensor: Tensor, also_read: bool = False) -> Tensor:
        """Returns plain memory whose values will end up in the tensor."""
        tensor = self._admit(tensor)
        if is_plain(tensor):
            return tensor
        plain = self.read(tensor) if also_read else self._admit(tensor.new_empty(tensor.shape))
        self._copies.append((tensor, plain))
        return plain

    def apart(self, src: Tensor, dst: Tensor, rank: int) -> Tensor:
        """Returns src, or a copy if it overlaps dst and the shorter is not this rank's block of the longer."""
        part, whole = (src, dst) if src.nbytes < dst.nbytes else (dst, src)
        offset = part.data_ptr() - whole.data_ptr()
        overlaps = -part.nbytes < offset < whole.nbytes
        return self._admit(src.detach().clone()) if overlaps and offset != rank * part.nbytes else src

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the tensors' values, one after another."""
        _check_dtypes(tensors)
        return self._admit(torch.cat([self.read(tensor).detach().view(-1) for tensor in tensors]))

    def write_all(self, tensors: Sequence[Tensor], also_read: bool = False) -> Tensor:
        """Returns memory whose values will be dealt out to the tensors."""
        _check_dtypes(tensors)
        sizes = [tensor.numel() for tensor in tensors]
        flat = self.read_all(tensors) if also_read else self._admit(tensors[0].new_empty(sum(sizes)))
        for tensor, part in zip(tensors, flat.split(sizes), strict=True):
            self._copies.append((self._admit(tensor), part.view(tensor.shape)))
        return flat

    def add(
        self,
        operation: int,
        dst: Tensor | None,
        src: Tensor | None,
        block: int = 0,
        *,
        op: Any = None,
        root: int = 0,
        dst_counts: Sequence[int] | None = None,
        src_counts: Sequence[int] | None = None,
    ) -> None:
        """Adds a call on plain memory. Lengths are in the tensors' own elements."""
        tensors = [tensor for tensor in (dst, src) if tensor is not None]
        _check_dtypes(tensors)
        kind, width = travels_as(tensors[0])
        reduction = 0
        if src is not None and op is not None:
            src, reduction = self._reduction(src, op)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (dst, src)]
        lists = [None if counts is None else [n * width for n in counts] for counts in (dst_counts, src_counts)]
        self.calls.append(Call(operation, kind, addresses[0], addresses[1], block * width, reduction, root, *lists))

    def add_message(self, tensor: Tensor, peer: int, tag: int, is_send: bool) -> None:
        plain = self.read(tensor) if is_send else self.write(tensor)
        kind, width = travels_as(plain)
        self.messages.append(Message(plain.data_ptr(), plain.numel() * width, kind, peer, tag, is_send))
        self.result.append(tensor)

    def run(self, communicator: Communicator, place: Place = HOST) -> None:
        """Does all of it or, on a GPU, queues it on the current stream, which must be that of place."""
        for call in self.calls:
            communicator.run(call, place)
        if self.messages:
            communicator.exchange(self.messages, place)
        self.finish()

    def start(self, communicator: Communicator) -> list[Request]:
        """Starts the calls, on the host. When they are done, finish must follow."""
        requests = []
        for call in self.calls:
            requests.append(Request(self.held))
            communicator.run(call, HOST, requests[-1])
        if self.messages:
            requests.append(Request(self.held))
            communicator.exchange(self.messages, HOST, requests[-1])
        return requests

    def has_copies(self) -> bool:
        return bool(self._copies)

    def finish(self) -> None:
        if self._copies:
            with torch.inference_mode():  # the only mode in which every tensor may be written
                for tensor, values in self._copies:
                    once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # if it is expanded
                    tensor.data[once].copy_(values[once])
            self._copies = []

    def _admit(self, tensor: Tensor) -> Tensor:
        if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
            tensor = tensor.trigger_wait()
        if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            raise RefusedError(
                f"tutti: this call takes dense CPU or CUDA tensors, not {tensor.layout} on {tensor.device}"
            )
        if self.held and tensor.device != self.device:
            raise RefusedError(f"tutti: the tensors of one call are on {self.device} and on {tensor.device}")
        self.device = tensor.device
        self.held.append(tensor)
        return tensor

    def _reduction(self, src: Tensor, op: Any) -> tuple[Tensor, int]:
        reduction = REDUCTIONS.get(hash(op))
        if reduction is None and op.op.name == "PREMUL_SUM":
            factor = op.__getstate__()[1]
            src, reduction = self._admit((src.detach() * factor).to(src.dtype)), OPS["sum"]
        linear = reduction in (OPS["sum"], OPS["avg"])
        if reduction is None or not (src.dtype in DTYPES or (src.is_complex() and linear)):
            raise RefusedError(f"tutti: there is no {op.op.name} of {src.dtype}")
        return src, reduction


def _check_dtypes(tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise RefusedError("tutti: the list of tensors is empty")
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            raise RefusedError(f"tutti: the tensors of one call have the dtypes {tensors[0].dtype} and {tensor.dtype}")
