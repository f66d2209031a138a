"""The collectives of a process group, under the names and with the arguments that PyTorch gives them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _communicator as calls
from .._errors import RefusedError
from .options import BLOCKING, is_blocking, op_of, root_of, short_form
from .transfer import DTYPES, REDUCTIONS, Transfer
from .work import HostWork, Work

Tensors = Sequence[Tensor]

_DONE = Work([])


class Collectives:
    """Each method describes a transfer, and hands it to _submit. Options may be left out, as they may in C++."""

    _communicator: calls.Communicator

    # Collectives whose results reach their tensors only when somebody waits for them. A later call does that.
    _owing: list[HostWork]

    def _submit(self, transfer: Transfer, opts: Any) -> Work:
        raise NotImplementedError

    @short_form("op")
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor = _only(tensors)
        if is_blocking(opts) and type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided:
            kind, op = DTYPES.get(tensor.dtype), REDUCTIONS.get(hash(opts.reduceOp))
            if kind and op and tensor.is_contiguous() and not tensor.is_neg() and not self._owing:
                self._communicator.all_reduce(tensor.data_ptr(), tensor.numel(), kind, op)
                return _DONE
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op_of(opts))
        transfer = Transfer([tensor])
        plain = transfer.write(tensor, also_read=True)
        transfer.add(calls.ALL_REDUCE, plain, plain, plain.numel(), op=op_of(opts))
        return self._submit(transfer, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        transfer = Transfer(tensors)
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = transfer.write_all(alike, True) if len(alike) > 1 else transfer.write(alike[0], True)
            transfer.add(calls.ALL_REDUCE, flat, flat, flat.numel(), op=op_of(opts))
        return self._submit(transfer, opts)

    def _allreduce_sparse(self, tensor: Tensor, op: Any) -> Work:
        if op.op != dist.ReduceOp.SUM:
            raise RefusedError(f"tutti: sparse tensors can be summed, but there is no {op.op.name} of them")
        own = tensor.detach().coalesce()
        entries = torch.empty(self._communicator.size, dtype=torch.int64)
        self.all_gather_single(entries, torch.tensor(own._nnz()), BLOCKING)
        gathered = []
        for part in (own.indices().T, own.values()):
            gathered.append(part.new_empty((int(entries.sum()), *part.shape[1:])))
            self.allgather([gathered[-1].split(entries.tolist())], [part], BLOCKING)
        total = torch.sparse_coo_tensor(gathered[0].T, gathered[1], own.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work([tensor])

    @short_form("root", "op")
    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root, transfer = _only(tensors), root_of(opts), Transfer(tensors)
        dst = transfer.write(tensor, also_read=True) if root == self._communicator.rank else None
        src = transfer.read(tensor) if dst is None else dst
        transfer.add(calls.REDUCE, dst, src, src.numel(), op=op_of(opts), root=root)
        return self._submit(transfer, opts)

    @short_form("root")
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root, transfer = _only(tensors), root_of(opts), Transfer(tensors)
        plain = transfer.read(tensor) if root == self._communicator.rank else transfer.write(tensor)
        transfer.add(calls.BROADCAST, plain, plain, plain.numel(), root=root)
        return self._submit(transfer, opts)

    @short_form()
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        transfer = Transfer(_only(outputs))
        self._add_allgather(transfer, _only(outputs), _only(inputs))
        return self._submit(transfer, opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """There is a list of outputs for each rank, and in it a tensor for each input."""
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise RefusedError(f"tutti: each rank's list of outputs needs {len(inputs)} tensors, as the inputs have")
        transfer = Transfer([tensor for of_rank in outputs for tensor in of_rank])
        for index, tensor in enumerate(inputs):
            self._add_allgather(transfer, [of_rank[index] for of_rank in outputs], tensor)
        return self._submit(transfer, opts)

    def _add_allgather(self, transfer: Transfer, blocks: Tensors, own: Tensor) -> None:
        counts = self._uneven_counts(blocks, own)
        transfer.add(calls.ALL_GATHER, transfer.write_all(blocks), transfer.read(own), own.numel(), dst_counts=counts)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [own], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        transfer = Transfer(outputs)
        for whole, own in zip(outputs, inputs, strict=True):
            self._check_whole(whole, own)
            dst = transfer.write(whole)
            src = transfer.apart(transfer.read(own), dst, self._communicator.rank)
            transfer.add(calls.ALL_GATHER, dst, src, own.numel())
        return self._submit(transfer, opts)

    @short_form("op")
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        own, blocks, transfer = _only(outputs), _only(inputs), Transfer(outputs)
        counts = self._uneven_counts(blocks, own)
        dst, src = transfer.write(own), transfer.read_all(blocks)
        transfer.add(calls.REDUCE_SCATTER, dst, src, own.numel(), op=op_of(opts), src_counts=counts)
        return self._submit(transfer, opts)

    def reduce_scatter_single(self, own: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([own], [whole], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        transfer = Transfer(outputs)
        for own, whole in zip(outputs, inputs, strict=True):
            self._check_whole(whole, own)
            dst = transfer.write(own)
            src = transfer.apart(transfer.read(whole), dst, self._communicator.rank)
            transfer.add(calls.REDUCE_SCATTER, dst, src, own.numel(), op=op_of(opts))
        return self._submit(transfer, opts)

    @short_form("root")
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        own, root = _only(inputs), root_of(opts)
        blocks = self._even_blocks(outputs, own, root)
        transfer = Transfer(blocks)
        dst = transfer.write_all(blocks) if blocks else None
        transfer.add(calls.GATHER, dst, transfer.read(own), own.numel(), root=root)
        return self._submit(transfer, opts)

    def gather_single(self, whole: Tensor, own: Tensor, opts: Any = None) -> Work:
        root, transfer, dst = root_of(opts), Transfer([whole]), None
        if root == self._communicator.rank:
            self._check_whole(whole, own)
            dst = transfer.write(whole)
        transfer.add(calls.GATHER, dst, transfer.read(own), own.numel(), root=root)
        return self._submit(transfer, opts)

    @short_form("root")
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        own, root, transfer = _only(outputs), root_of(opts), Transfer(outputs)
        blocks = self._even_blocks(inputs, own, root)
        src = transfer.read_all(blocks) if blocks else None
        transfer.add(calls.SCATTER, transfer.write(own), src, own.numel(), root=root)
        return self._submit(transfer, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        transfer, received, sent = Transfer(outputs), self._counts(outputs), self._counts(inputs)
        dst, src = transfer.write_all(outputs), transfer.read_all(inputs)
        transfer.add(calls.ALL_TO_ALL, dst, src, dst_counts=received, src_counts=sent)
        return self._submit(transfer, opts)

    def all_to_all_single(
        self, output: Tensor, source: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        received, sent = self._split_counts(output, output_rows), self._split_counts(source, input_rows)
        transfer = Transfer([output])
        dst, src = transfer.write(output), transfer.read(source)
        if output_rows or input_rows:
            transfer.add(calls.ALL_TO_ALL, dst, src, dst_counts=received, src_counts=sent)
        elif received == sent:
            transfer.add(calls.ALL_TO_ALL, dst, src, sent[0])
        else:
            raise RefusedError(f"tutti: the output has {output.numel()} elements, but the input has {source.numel()}")
        return self._submit(transfer, opts)

    # The names of older versions of PyTorch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _counts(self, blocks: Tensors) -> list[int]:
        if len(blocks) != self._communicator.size:
            raise RefusedError(f"tutti: the list has {len(blocks)} tensors, for {self._communicator.size} ranks")
        return [block.numel() for block in blocks]

    def _uneven_counts(self, blocks: Tensors, own: Tensor) -> list[int] | None:
        counts, rank = self._counts(blocks), self._communicator.rank
        if counts[rank] != own.numel():
            raise RefusedError(f"tutti: tensor {rank} of the list has {counts[rank]} elements, not {own.numel()}")
        return counts if len(set(counts)) > 1 else None

    def _even_blocks(self, lists: Sequence[Tensors], own: Tensor, root: int) -> Tensors:
        if root != self._communicator.rank:
            return []
        if self._uneven_counts(_only(lists), own):
            raise RefusedError(f"tutti: all tensors of the root's list need {own.numel()} elements")
        return lists[0]

    def _check_whole(self, whole: Tensor, own: Tensor) -> None:
        size = self._communicator.size
        if whole.numel() != size * own.numel():
            raise RefusedError(f"tutti: {whole.numel()} elements are not {own.numel()} for each of {size} ranks")

    def _split_counts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        size, length = self._communicator.size, len(tensor) if tensor.dim() else 1
        rows = rows or [length // size] * size
        if len(rows) != size or sum(rows) != length:
            raise RefusedError(f"tutti: {length} rows cannot be split into {list(rows)} for {size} ranks")
        return [n * math.prod(tensor.shape[1:]) for n in rows]


def _only(items: Any) -> Any:
    if len(items) != 1:
        raise RefusedError(f"tutti: a rank gives one tensor, or one list, to a call, not {len(items)}")
    return items[0]
