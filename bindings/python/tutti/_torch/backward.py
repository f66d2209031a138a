"""Lets signals and tutti's own exceptions reach DDP's backward pass."""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket


def await_before_ddp(wait: Callable[[], Any]) -> None:
    """If DDP is asking for the future of a bucket, has the backward pass call wait first.

    DDP waits for its futures in C++, where no signal handler runs, in a callback that it queues for the end of the
    pass once the last bucket is under way. This callback comes before that one, so it adds no wait.
    """
    if threading.current_thread() is threading.main_thread() and _ddp_is_asking():
        torch.autograd.Variable._execution_engine.queue_callback(wait)


def _ddp_is_asking() -> bool:
    """The future of any other caller may be meant to outlast the pass."""
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe(3))]  # of get_future
    passes = [depth for depth, frame in enumerate(callers) if frame.f_code.co_name == "_engine_run_backward"]
    if len(passes) != 1:  # the end of a nested pass is too early
        return False
    if passes[0] == 0:  # from C++
        return True
    hook = callers[passes[0] - 1]
    return any(isinstance(value, GradBucket) for value in hook.f_locals.values())
