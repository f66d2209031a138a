"""The class that users see."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._errors import Error, RefusedError
from .group import make_default
from .loader import ElasticLoader
from .member import Copy, Member
from .reducer import Reducer
from .state import receive, send


class _Model(nn.Module):
    """The module, with what a script expects of DDP."""

    def __init__(self, module: nn.Module, reducer: Reducer) -> None:
        super().__init__()
        self.module, self._reducer = module, reducer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward pass in this context only accumulates. The next one outside averages the sums."""
        before, self._reducer.enabled = self._reducer.enabled, False
        try:
            yield
        finally:
            self._reducer.enabled = before


class _State:
    """What a newcomer gets."""

    def __init__(self, module: nn.Module, objects: list[Any]) -> None:
        self.step = 0
        self.reducer: Reducer | None = None
        self._module, self._objects = module, [module, *objects]
        self._gpus = sorted({p.device for p in module.parameters() if p.is_cuda}, key=str)

    def save(self, write: Copy) -> None:
        self._synchronize()
        accumulating = self.reducer is not None and self.reducer.accumulating()
        gradients = [p.grad if accumulating else None for p in self._module.parameters()]
        send((self.step, [each.state_dict() for each in self._objects], gradients), write)

    def load(self, read: Copy) -> None:
        self._synchronize()
        self.step, states, gradients = receive(read, self._gpus[0] if self._gpus else torch.device("cpu"))
        if len(states) != len(self._objects):
            raise RefusedError(f"tutti: Elastic has {len(self._objects)} objects here, and {len(states)} in the job")
        for each, state in zip(self._objects, states, strict=True):
            each.load_state_dict(state)
        for parameter, gradient in zip(self._module.parameters(), gradients, strict=True):
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
        self._synchronize()

    def _synchronize(self) -> None:
        """Saving and loading have a thread, and so streams, of their own."""
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


class Elastic:
    """Data-parallel training that goes on when ranks die, and takes in those that replace them::

        run = tutti.Elastic(net, optimizer, scheduler)
        for step in run.steps(1000):
            x, y = batch(step, run.rank, run.size)
            optimizer.zero_grad()
            criterion(run.model(x), y).backward()
            optimizer.step()

    It joins the job, and takes the places of ``init_process_group`` and DDP. After the module come any objects that
    have a ``state_dict``. All ranks begin with those of rank 0, and a newcomer with those of the running job. Each rank
    holds the whole model: sharded ones are not covered.
    """

    def __init__(self, module: nn.Module, *objects: Any) -> None:
        _check(module, objects)
        self._loaders = [each for each in objects if isinstance(each, ElasticLoader)]
        self._state = _State(module, list(objects))
        self._member = Member(self._state)
        self._reducer = self._state.reducer = Reducer(module, self._member, self._settle)
        self._group = make_default(self._member)
        self._stepped = False
        for loader in self._loaders:
            loader._member = self._member
        self.model = _Model(module, self._reducer)

    @property
    def rank(self) -> int:
        """This process's number among the ranks that took part in the latest backward pass or call."""
        return self._member.rank

    @property
    def size(self) -> int:
        """How many those were. It can fall during a step, and rises only between two."""
        return self._member.size

    @property
    def members(self) -> tuple[int, ...]:
        """Their ids, by rank. A process keeps its id, and no other gets it."""
        return self._member.ids

    def steps(self, stop: int, start: int = 0) -> Iterator[int]:
        """Yields the numbers of the job's steps, from where it stands or start, up to stop.

        Newcomers enter between two steps. There too, a rank that has had SIGTERM leaves, by ``SystemExit(143)``.
        """
        state = self._state
        state.step = max(state.step, start)
        with self._leaving_on_sigterm():
            while state.step < stop:
                if self._reducer.in_pass:
                    raise Error("tutti: a backward pass has not finished, so this rank cannot go on with the others")
                if self._stepped and not self._member.next():
                    raise SystemExit(128 + signal.SIGTERM)
                self._stepped, self._group.entering = True, False
                state.step += 1
                yield state.step - 1

    def _settle(self) -> None:
        for loader in self._loaders:
            loader._settle(self._member.ids)

    @contextlib.contextmanager
    def _leaving_on_sigterm(self) -> Iterator[None]:
        """A handler of the program's own stays."""
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM):
            yield
            return
        signal.signal(signal.SIGTERM, lambda *_: self._member.leave())
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # another thread may collect the generator
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _check(module: nn.Module, objects: tuple[Any, ...]) -> None:
    if not isinstance(module, nn.Module):
        raise RefusedError(f"tutti: Elastic takes the module first, and that is a {type(module).__name__}")
    if isinstance(module, nn.parallel.DistributedDataParallel) or dist.is_initialized():
        raise RefusedError("tutti: Elastic joins the job by itself, once; remove init_process_group and DDP")
    for name, parameter in module.named_parameters():
        if type(parameter.data) is not Tensor or nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise RefusedError(f"tutti: Elastic needs whole, initialised parameters on each rank, and {name} is none")
    if any(isinstance(part, nn.SyncBatchNorm) for part in module.modules()):
        raise RefusedError("tutti: Elastic does not cover SyncBatchNorm; use BatchNorm, whose buffers it shares")
    for each in objects:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise RefusedError(f"tutti: Elastic needs state_dict and load_state_dict of the {type(each).__name__}")
