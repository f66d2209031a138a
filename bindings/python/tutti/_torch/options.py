"""Reads the options of a call, in each form in which PyTorch lets a caller give them."""

import dataclasses
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.distributed import ReduceOp

Method = TypeVar("Method", bound=Callable[..., Any])

_SUM = ReduceOp(ReduceOp.SUM)


@dataclasses.dataclass
class Options:
    """Stands in for any of PyTorch's classes of options."""

    asyncOp: bool = True
    reduceOp: Any = dataclasses.field(default_factory=lambda: _SUM)
    rootRank: int = 0
    timeout: timedelta = timedelta()


BLOCKING = Options(asyncOp=False)


def is_blocking(opts: Any) -> bool:
    return not getattr(opts, "asyncOp", True)


def op_of(opts: Any) -> Any:
    return getattr(opts, "reduceOp", _SUM)


def root_of(opts: Any) -> int:
    return getattr(opts, "rootRank", 0)


def short_form(*names: str) -> Callable[[Method], Method]:
    """Lets a method be called as in ``group.broadcast(x, root=0)``: with one list less around its tensors, and with
    these arguments and a timeout in the place of its options. As with options, the group's own timeout holds."""
    names += ("timeout",)

    def decorate(method: Method) -> Method:
        last = method.__code__.co_argcount - 2  # where the options are

        @functools.wraps(method)
        def either(self: object, *args: Any, **named: Any) -> Any:
            if "opts" in named or (len(args) > last and hasattr(type(args[last]), "timeout")):
                return method(self, *args, **named)
            if len(args) > last + len(names) or not named.keys() <= set(names):
                raise TypeError(f"after its tensors, {method.__name__} takes options, or {', '.join(names)}")
            tensors, named = args[:last], dict(zip(names, args[last:], strict=False)) | named
            if any(isinstance(item, Tensor) for item in tensors):
                tensors = tuple([item] for item in tensors)
            op = _SUM if named.get("op") is None else named["op"]
            op = ReduceOp(op) if type(op) is ReduceOp.RedOpType else op
            return method(self, *tensors, Options(reduceOp=op, rootRank=named.get("root") or 0))

        return cast(Method, either)

    return decorate
