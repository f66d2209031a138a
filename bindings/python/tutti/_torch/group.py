"""Makes the backend of a process group. Its calls are all in C++: see bindings/torch."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .._communicator import Communicator, close_at_exit, join_id, subset
from .._library import check
from .coalescing import drop_failed_batches
from .futures import make_waits_interruptible
from .hooks import keep_hooks_in_order
from .library import library
from .rendezvous import agree_on_id
from .shrinking import keep_devices_of_shrunk_groups


class _Groups:
    """All of this process's, for its end."""

    def close(self) -> None:
        library().tutti_torch_close_all(None)

    def abandon(self, cause: BaseException) -> None:
        library().tutti_torch_close_all(f"{type(cause).__name__}: {cause}".encode(errors="replace"))


_groups = _Groups()


def create(options: Any) -> Any:
    """Makes the backend that PyTorch describes. Sub-groups of a tutti world share its connections."""
    attach, seconds = library().tutti_torch_attach, options.timeout.total_seconds()
    rank, size = options.group_rank, options.group_size
    world = communicator_of(dist.group.WORLD) if options.global_ranks_in_group else None
    if world:
        handle = subset(world.handle, options.global_ranks_in_group)
    else:
        handle = join_id(agree_on_id(options.store, rank, size, seconds), rank, size, seconds)
    close_at_exit(_groups)
    _choose_defaults()
    drop_failed_batches(communicator_of)
    make_waits_interruptible()
    keep_hooks_in_order()
    keep_devices_of_shrunk_groups()

    # Without Python's interface, C++ can hand an object to Python only inside one that both can look up.
    carrier, name = dist.ProcessGroup(options.store, rank, size), dist.distributed_c10d.GroupName(f"tutti:{handle}")
    c10d._register_process_group(name, carrier)
    try:
        check(attach(name.encode(), options.group_id.encode(), handle, options.timeout // timedelta(milliseconds=1)))
    finally:
        c10d._unregister_process_group(name)
    return carrier._get_backend(torch.device("cpu"))


def _choose_defaults() -> None:
    """Only with these does PyTorch let the backend allocate DDP's buckets, and leave the flight recorder to those who
    ask for it. That takes the interpreter lock in each call, and more time than a small call does."""
    os.environ.setdefault("DDP_DISABLE_COMM_MEM", "0")
    unrecorded: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
    unrecorded.discard("tutti")
    if not os.environ.keys() & {"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}:
        unrecorded.add("tutti")


def communicator_of(group: Any) -> Communicator | None:
    """Returns that of a group's CPU tensors, if the group is tutti's. It stays the group's to close."""
    handle = library.cache_info().currsize and library().tutti_torch_find(group.group_name.encode())
    return Communicator(handle) if handle else None


# PyTorch asks these of any backend that can split, though only its own subclasses have them.
for _name, _default in ("perform_nocolor_split", lambda self, device: None), ("options", None):
    if not hasattr(c10d.Backend, _name):
        setattr(c10d.Backend, _name, _default)
