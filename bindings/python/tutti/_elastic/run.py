"""The class that users see."""

import contextlib
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._errors import Error, RefusedError
from .group import make_default
from .loader import ElasticLoader
from .member import Copy, Member
from .reducer import Reducer
from .sampler import refuse_kept_samplers
from .state import receive, send


class _Model(nn.Module):
    """The module, with what a script expects of DDP."""

    def __init__(self, module: nn.Module, reducer: Reducer) -> None:
        super().__init__()
        self.module, self._reducer = module, reducer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getstate__(self) -> NoReturn:
        raise RefusedError(
            "tutti: copy or save the module itself, not run.model; "
            "make a copy that changes, such as an average, first, and pass it to Elastic too"
        )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward pass in this context only accumulates. The next one outside averages the sums."""
        before, self._reducer.enabled = self._reducer.enabled, False
        try:
            yield
        finally:
            self._reducer.enabled = before


class _Snapshot(NamedTuple):
    step: int
    stop: int  # of the loop that the job is in
    states: list[Any]
    gradients: list[Tensor | None]
    trained: list[bool]
    modes: list[bool]


class _State:
    """What a newcomer gets. It waits in ``received`` until ``restore``."""

    def __init__(self, module: nn.Module, objects: list[Any], step: int) -> None:
        self.step, self.stop = step, 0
        self.reducer: Reducer | None = None
        self.received: _Snapshot | None = None
        self._module, self._objects = module, [module, *objects]
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._gpus = sorted({p.device for p in module.parameters() if p.is_cuda}, key=str)

    def save(self, write: Copy) -> None:
        self._synchronize()
        accumulating = self.reducer is not None and self.reducer.accumulating()
        snapshot = self.received or _Snapshot(
            self.step,
            self.stop,
            [each.state_dict() for each in self._objects],
            [parameter.grad if accumulating else None for parameter in self._module.parameters()],
            [parameter.requires_grad for parameter in self._module.parameters()],
            [part.training for part in self._module.modules()],
        )
        send(snapshot, write)

    def load(self, read: Copy) -> None:
        self.received = received = receive(read, self._gpus[0] if self._gpus else torch.device("cpu"))
        self.step, self.stop = received.step, received.stop
        self._synchronize()

    def restore(self) -> None:
        received, self.received = self.received, None
        if received is None:
            return
        if len(received.states) != len(self._objects):
            here, there = len(self._objects), len(received.states)
            raise RefusedError(f"tutti: Elastic has {here} arguments here, and {there} in the job")
        for each, state in zip(self._objects, received.states, strict=True):
            each.load_state_dict(state)
        for p, gradient, trained in zip(self._module.parameters(), received.gradients, received.trained, strict=True):
            p.requires_grad_(trained).grad = None if gradient is None else torch.empty_like(p).copy_(gradient)
        for part, mode in zip(self._module.modules(), received.modes, strict=True):
            part.training = mode

    def check_holds(self, optimizer: Optimizer, *_: object) -> None:
        """Refuses the step of an optimizer of the module whose state a newcomer would not get."""
        if optimizer in self._checked:
            return
        own = set(self._module.parameters())
        if optimizer not in self._objects and any(p in own for g in optimizer.param_groups for p in g["params"]):
            asked: list[Optimizer] = []  # an object may have the optimizer inside
            with optimizer.register_state_dict_pre_hook(asked.append):
                for each in self._objects:
                    each.state_dict()
            if not asked:
                name = type(optimizer).__name__
                raise RefusedError(
                    f"tutti: pass the {name} to Elastic too, or a newcomer would train without its state"
                )
        self._checked.add(optimizer)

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
    have a ``state_dict``. All ranks begin with those of rank 0. A newcomer has the running job's from its first step
    on. Each rank holds the whole model: sharded ones are not covered.

    To resume from a checkpoint, load the states first, and give the ``step`` that was saved with them as ``start``.
    """

    def __init__(self, module: nn.Module, *objects: Any, start: int = 0) -> None:
        _check(module, objects)
        self._loaders = [each for each in objects if isinstance(each, ElasticLoader)]
        self._state = _State(module, list(objects), start)
        self._member = Member(self._state)
        if not self._member.newcomer:
            self._state.restore()
        self._reducer = self._state.reducer = Reducer(module, self._member, self._settle)
        make_default(self._member)
        refuse_kept_samplers(lambda: self.step)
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

    @property
    def step(self) -> int:
        """How many steps the job has begun. Outside a loop, that is the number of the next."""
        return self._state.step

    def steps(self, stop: int) -> Iterator[int]:
        """Yields the numbers of the job's steps, from where it stands up to stop.

        Newcomers enter between two steps. There too, a rank that has had SIGTERM leaves, by ``SystemExit(143)``.
        """
        state, member = self._state, self._member
        if member.newcomer and not member.training:
            if stop != state.stop:  # the others have left this loop
                return
            state.restore()  # only now, so that nothing that the program has done meanwhile counts
        elif member.training and stop <= state.step:
            raise RefusedError(f"tutti: steps are counted through all loops, and {state.step} are done; {stop} is past")
        else:
            state.stop = stop
        with self._leaving_on_sigterm(), register_optimizer_step_pre_hook(state.check_holds):
            while state.step < stop:
                if self._reducer.in_pass:
                    raise Error("tutti: a backward pass has not finished, so this rank cannot go on with the others")
                if member.training and not member.next():
                    raise SystemExit(128 + signal.SIGTERM)
                member.training, member.sharers = True, member.ids
                state.step += 1
                yield state.step - 1
            if member.training:  # so that the rank 0 that saves the result is not one that died in the last step
                member.commit()
                member.sharers = member.ids

    def _settle(self) -> None:
        self._member.sharers = self._member.ids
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
