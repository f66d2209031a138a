"""Keeps the calls of a DDP communication hook in one order on all ranks.

A hook such as PowerSGD's makes further calls in the callbacks of a future. On a GPU those run at once. On the CPU they
run in another thread, and would race with the next bucket's calls, so that ranks would sum different buckets.
"""

import functools
from typing import Any

from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .library import library


@functools.cache
def keep_hooks_in_order() -> None:
    register = DistributedDataParallel.register_comm_hook

    @functools.wraps(register)
    def register_in_order(model: DistributedDataParallel, state: object, hook: Any) -> None:
        @functools.wraps(hook)
        def after_earlier(state: object, bucket: GradBucket) -> Future[Tensor]:
            # Not for the earlier bucket's own future, since the hook may hold that back until this one comes.
            while not library().tutti_torch_await_bucket():
                pass
            future: Future[Tensor] = hook(state, bucket)
            return future

        register(model, state, after_earlier)
        model._comm_hooks[-1] = hook, state  # which are pickled with the model

    DistributedDataParallel.register_comm_hook = register_in_order  # type: ignore[method-assign,assignment]
