"""Deals out samples to the members of a job that changes."""

import dataclasses
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .._errors import RefusedError
from .member import Member


@functools.lru_cache(maxsize=4)
def _order(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")


@dataclasses.dataclass(frozen=True)
class _Queue:
    """The samples to come: those that lost ranks had, and then one shuffled epoch after another."""

    count: int
    seed: int
    position: int = 0
    returned: tuple[int, ...] = ()

    def take(self, wanted: int) -> tuple[list[int], "_Queue"]:
        taken, position = list(self.returned[:wanted]), self.position
        while len(taken) < wanted:
            epoch, first = divmod(position, self.count)
            part = _order(self.count, self.seed + epoch)[first : first + wanted - len(taken)].tolist()
            taken += part
            position += len(part)
        return taken, dataclasses.replace(self, position=position, returned=self.returned[wanted:])


@dataclasses.dataclass
class _Forecast:
    """The batch sampler, which the workers read ahead of time: one rank's batches, if nobody comes or goes."""

    queue: _Queue
    batch_size: int
    rank: int = 0
    size: int = 0

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches(self.queue, self.rank * self.batch_size, self.size * self.batch_size)

    def _batches(self, queue: _Queue, first: int, each_step: int) -> Iterator[list[int]]:
        while True:
            taken, queue = queue.take(each_step)
            yield taken[first : first + self.batch_size]


def _start_worker(then: Callable[[int], None] | None, number: int) -> None:
    """A scheduler sends SIGTERM to all processes, and the rank needs its workers until the end of the step."""

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_only_the_rank, daemon=True).start()
    if then:
        then(number)


class ElasticLoader:
    """An endless, shuffled DataLoader that uses each sample once in an epoch, whoever dies or joins.

    Pass it to ``Elastic``, and have all ranks call ``next(loader)`` equally often. Each gets ``batch_size`` samples of
    its own. Those of a rank that is lost before its gradients count are dealt again. Other options are DataLoader's.
    """

    def __init__(self, dataset: Any, batch_size: int, *, seed: int = 0, **options: Any) -> None:
        if batch_size < 1 or len(dataset) < 1:
            raise RefusedError(f"tutti: there are no batches of {batch_size} in a dataset of {len(dataset)} samples")
        if own := sorted(options.keys() & {"shuffle", "drop_last", "sampler", "batch_sampler"}):
            raise RefusedError(f"tutti: an ElasticLoader always shuffles, and deals whole batches; remove {own[0]}")
        self._member: Member | None = None
        self._queue = _Queue(len(dataset), seed)
        self._dealt: list[tuple[tuple[int, ...], list[int]]] = []  # since the last gradients: to whom, and what
        self._forecast = _Forecast(self._queue, batch_size)
        self._batches: Iterator[Any] | None = None
        options.setdefault("persistent_workers", options.get("num_workers", 0) > 0)
        options["worker_init_fn"] = functools.partial(_start_worker, options.get("worker_init_fn"))
        self._loader = DataLoader(dataset, batch_sampler=self._forecast, **options)

    @property
    def epoch(self) -> int:
        """How many times all samples have been dealt."""
        return (self._queue.position - len(self._queue.returned)) // self._queue.count

    def __iter__(self) -> "ElasticLoader":
        return self

    def __next__(self) -> Any:
        member, forecast = self._member, self._forecast
        if member is None or not member.training:  # a newcomer would take batches that the others do not deal
            raise RefusedError("tutti: pass the ElasticLoader to tutti.Elastic, and take batches only in its steps")
        if self._batches is None or (forecast.rank, forecast.size) != (member.rank, member.size):
            forecast.queue, forecast.rank, forecast.size = self._queue, member.rank, member.size
            self._batches = iter(self._loader)
        taken, self._queue = self._queue.take(member.size * forecast.batch_size)
        self._dealt.append((member.ids, taken))
        return next(self._batches)

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._queue) | {"dealt": list(self._dealt)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["count"] != self._queue.count:
            raise RefusedError(f"tutti: the state is for {state['count']} samples, and there are {self._queue.count}")
        self._queue = _Queue(state["count"], state["seed"], state["position"], tuple(state["returned"]))
        self._dealt, self._batches = list(state["dealt"]), None

    def _settle(self, counted: tuple[int, ...]) -> None:
        """Takes back the samples of the members whose gradients have not counted."""
        each = self._forecast.batch_size
        back = [
            sample
            for ids, taken in self._dealt
            if ids != counted
            for rank, member in enumerate(ids)
            if member not in counted
            for sample in taken[rank * each : (rank + 1) * each]
        ]
        self._dealt.clear()
        if back:
            self._queue, self._batches = dataclasses.replace(self._queue, returned=(*self._queue.returned, *back)), None
