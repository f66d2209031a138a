"""Puts tutti in the place of Gloo, for tutti run --gloo."""

import functools
import re
from typing import Any

from torch.distributed import distributed_c10d as c10d


def replace_gloo() -> None:
    """A group keeps the name that it was asked for, since frameworks check that. Only its backend changes."""
    make: Any = c10d._new_process_group_helper

    @functools.wraps(make)
    def make_with_tutti(size: int, rank: int, ranks: list[int], backend: str, *more: Any, **named: Any) -> Any:
        ours = c10d.Backend(re.sub(r"\b(gloo|undefined)\b", "tutti", backend))
        group, store = make(size, rank, ranks, ours, *more, **named)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (backend, store)
        return group, store

    c10d._new_process_group_helper = make_with_tutti  # type: ignore[assignment]
    c10d.Backend.default_device_backend_map["cuda"] = "tutti"  # for a device_id with no backend
