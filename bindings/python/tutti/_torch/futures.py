"""Lets signal handlers run while the main thread waits for a future. PyTorch's own wait runs none."""

import functools
import threading
from typing import Any

import torch


@functools.cache
def make_waits_interruptible() -> None:
    plain = torch._C.Future.wait

    @functools.wraps(plain)
    def wait(self: Any) -> Any:
        if not self.done() and threading.current_thread() is threading.main_thread():
            pending = threading.Lock()
            pending.acquire()
            torch._C.Future.add_done_callback(self, lambda _: pending.release())
            while not self.done():  # an earlier callback may be waiting for this thread
                pending.acquire(timeout=0.1)
        return plain(self)

    torch._C.Future.wait = wait  # type: ignore[method-assign]
