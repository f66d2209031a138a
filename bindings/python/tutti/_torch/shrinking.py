"""Lets a group that has shrunk take tensors of both devices.

PyTorch registers its backend for only one: the group's ``device_id``, or else the CPU.
"""

import functools
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d


@functools.cache
def keep_devices_of_shrunk_groups() -> None:
    create = c10d._create_shrunk_process_group

    @functools.wraps(create)
    def create_for_both(new_backend: Any, *args: Any, **kwargs: Any) -> Any:
        group = create(new_backend, *args, **kwargs)
        if new_backend.name() == "tutti":
            # Under the type that PyTorch has given it, the group still has the backend only once.
            if group.bound_device_id is None or group.bound_device_id.type == "cpu":
                group._register_backend(torch.device("cuda"), group.BackendType.GLOO, new_backend)
            else:
                group._register_backend(torch.device("cpu"), group.BackendType.NCCL, new_backend)
        return group

    vars(c10d)["_create_shrunk_process_group"] = create_for_both
