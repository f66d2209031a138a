"""Refuses a DistributedSampler that is kept. After a loss, it would deal some samples twice and others never."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from .._errors import RefusedError


def refuse_kept_samplers(step: Callable[[], int]) -> None:
    """One that is made from now on serves until the next step. So a script is told at once, and not at a loss."""
    make, iterate = DistributedSampler.__init__, DistributedSampler.__iter__

    @functools.wraps(make)
    def make_and_mark(sampler: Any, *more: Any, **named: Any) -> None:
        make(sampler, *more, **named)
        sampler._tutti_step = step()

    @functools.wraps(iterate)
    def iterate_while_fresh(sampler: Any) -> Iterator[Any]:
        for sample in iterate(sampler):
            if getattr(sampler, "_tutti_step", step()) != step():
                raise RefusedError(
                    "tutti: ranks change under Elastic, and a DistributedSampler keeps the one that it was made with; "
                    "train with an ElasticLoader, and make a new sampler for each evaluation"
                )
            yield sample

    DistributedSampler.__init__ = make_and_mark  # type: ignore[method-assign,assignment]
    DistributedSampler.__iter__ = iterate_while_fresh  # type: ignore[method-assign]
