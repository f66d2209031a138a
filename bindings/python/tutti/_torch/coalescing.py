"""Ends a batch of calls that an exception has cut short.

PyTorch leaves it open, and would add the group's later calls to it instead of making them.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


@functools.cache
def drop_failed_batches(is_ours: Callable[[Any], object]) -> None:
    coalesce = inspect.unwrap(c10d._coalescing_manager)

    @contextlib.contextmanager
    @functools.wraps(coalesce)
    def coalesce_or_drop(group: Any = None, device: Any = None, async_ops: bool = False) -> Iterator[Any]:
        try:
            yield from coalesce(group, device, async_ops)
        except BaseException:
            if (group := group or dist.group.WORLD) and is_ours(group):
                c10d._world.pg_coalesce_state.pop(group, None)
                if device:
                    group._start_coalescing(device)  # which empties the batch
                    group._end_coalescing(device)
            raise

    for module in dist, c10d:
        vars(module)["_coalescing_manager"] = coalesce_or_drop
