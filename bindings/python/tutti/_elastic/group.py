"""PyTorch's default process group in an elastic job. Each of its calls is a transaction."""

import warnings
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore, _create_work_from_future

from .._communicator import ALL_REDUCE, BROADCAST, OPS
from .._errors import RefusedError
from .._library import PEER, fail
from .member import Member

_NAME = "tutti-elastic"
_OP_NAMES = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "AVG": "avg"}
_OP_NAMES |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}


class Group(dist.ProcessGroup):
    def __init__(self, member: Member) -> None:
        super().__init__(0, 1)
        self._member = member

    def rank(self) -> int:
        return self._member.rank

    def size(self) -> int:
        return self._member.size

    def getBackendName(self) -> str:
        return _NAME

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        name = next((name for kind, name in _OP_NAMES.items() if opts.reduceOp == getattr(dist.ReduceOp, kind)), None)
        if name is None:
            raise RefusedError("tutti: Elastic has no pre-multiplied sum; multiply first")
        member = self._member
        results = self._transact(tensors, lambda copy: member.start(ALL_REDUCE, copy, OPS[name]))
        if name != "avg" and member.sharers != member.ids:  # a mean is that of the survivors, as the gradient is
            lost = next(rank for rank, sharer in enumerate(member.sharers) if sharer not in member.ids)
            member.sharers = member.ids
            message = (
                f"tutti: all_reduce: the {name} would lack the share of rank {lost}, which is lost; "
                "catch this PeerError and call again for the survivors' result, or use ReduceOp.AVG"
            )
            fail(PEER, message, lost)
        return _finished(tensors, results)

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:  # type: ignore[override]
        member = self._member
        if not 0 <= opts.rootRank < member.size:
            raise RefusedError(f"tutti: there is no rank {opts.rootRank} to broadcast from in a job of {member.size}")
        source = member.ids[opts.rootRank]
        results = self._transact(tensors, lambda copy: member.start(BROADCAST, copy, root=member.rank_of(source) or 0))
        if source not in member.ids:
            message = f"tutti: rank {opts.rootRank} was lost before its broadcast; the others can go on"
            fail(PEER, message, opts.rootRank)
        return _finished(tensors, results)

    def barrier(self, opts: Any = None) -> Any:
        if self._member.training or not self._member.newcomer:  # else the others have passed it long ago
            self._member.commit()
        return _finished([], [])

    def _transact(self, tensors: list[Tensor], start: Any) -> list[Tensor]:
        if not self._member.training:
            advice = (
                "tutti: a newcomer cannot communicate before its first step, since the other ranks are in theirs; "
                "hand Elastic an object whose state_dict has the value, and begin a loop over epochs at run.step"
            )
            if self._member.newcomer:
                raise RefusedError(advice)
            warnings.warn(advice, RuntimeWarning, stacklevel=5)
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) for tensor in tensors]

        def part() -> None:
            for copy, tensor in zip(copies, tensors, strict=True):
                start(copy.copy_(tensor.detach()))

        self._member.add(part)
        self._member.commit()
        return copies

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RefusedError("tutti: under Elastic, torch.distributed has all_reduce, broadcast and barrier, and no more")


for _call in dir(dist.ProcessGroup):
    if (
        _call.strip("_")
        .replace("_", "")
        .startswith(("allgather", "alltoall", "gather", "reduce", "scatter", "send", "recv"))
    ):
        setattr(Group, _call, Group._refuse)


def _finished(tensors: list[Tensor], results: list[Tensor]) -> Any:
    for tensor, result in zip(tensors, results, strict=True):
        tensor.detach().copy_(result)
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


def make_default(member: Member) -> None:
    group = Group(member)

    def create(options: Any, _: object) -> Group:
        if dist.is_initialized():
            raise RefusedError("tutti: under Elastic there are no groups but the default one")
        return group

    dist.Backend.register_backend(_NAME, create, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group(_NAME, store=HashStore(), rank=0, world_size=1)
