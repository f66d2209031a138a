"""Keeps the calls of PyTorch's compressing DDP hooks in one order on all ranks.

They make further calls in the callbacks of a future. On a GPU those run at once. On the CPU they run in another thread,
and would race with the next bucket's calls, so that the ranks would sum the data of different buckets.
"""

import functools
from typing import Any

from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

_CHAINING = "powerSGD_hook", "quantization_hooks"  # the modules that have such hooks


@functools.cache
def keep_hooks_in_order() -> None:
    """Other hooks are left alone, since one may hold a bucket back until a later one comes."""
    register = DistributedDataParallel.register_comm_hook

    @functools.wraps(register)
    def register_in_order(model: DistributedDataParallel, state: object, hook: Any) -> None:
        earlier: list[Future[Tensor]] = []

        @functools.wraps(hook)
        def after_earlier(state: object, bucket: GradBucket) -> Future[Tensor]:
            if earlier:
                earlier.pop().wait()
            future: Future[Tensor] = hook(state, bucket)
            if bucket.buffer().is_cpu and not bucket.is_last():
                earlier.append(future)
            return future

        chains = any(getattr(part, "__module__", "").endswith(_CHAINING) for part in (hook, state))
        register(model, state, after_earlier if chains else hook)
        model._comm_hooks[-1] = hook, state  # which are pickled with the model

    DistributedDataParallel.register_comm_hook = register_in_order  # type: ignore[method-assign,assignment]
