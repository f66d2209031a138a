"""Orders a group's calls on CUDA streams, and holds them to its timeout."""

import collections
import concurrent.futures
import time
from collections.abc import Hashable

import torch

from .._communicator import Communicator
from .transfer import Transfer
from .work import StreamWork, Work

_WATCH_EVERY = 0.2  # seconds


class Streams:
    """A group's side of one GPU.

    A blocking call goes on the current stream. Other collectives have one stream of their own, and messages have one
    for each route, so that they overlap with computing and a send never stands behind a receive.
    """

    def __init__(self, communicator: Communicator, device: torch.device) -> None:
        self._communicator = communicator
        self._device = device
        self._streams: dict[Hashable, torch.cuda.Stream] = {}
        self._unfinished: collections.deque[tuple[torch.cuda.Event, float]] = collections.deque()
        communicator.worker(("watch", device)).submit(self._watch)

    def run(self, transfer: Transfer) -> None:
        self._queue(transfer, torch.cuda.current_stream(self._device))

    def start(self, transfer: Transfer) -> Work:
        lone = transfer.messages[0] if len(transfer.messages) == 1 else None
        route = (lone.peer, lone.is_send) if lone else "batches" if transfer.messages else "collectives"
        if route not in self._streams:
            self._streams[route] = torch.cuda.Stream(self._device, priority=-1)
        stream = self._streams[route]
        ready = torch.cuda.current_stream(self._device).record_event()

        def queue() -> torch.cuda.Event:
            stream.wait_event(ready)
            for tensor in transfer.held:
                tensor.record_stream(stream)
            with torch.cuda.stream(stream):
                return self._queue(transfer, stream)

        if lone:  # the first message between two ranks can be queued only when both have come
            end = self._communicator.worker(route, sends=lone.is_send).submit(queue)
        else:
            end = concurrent.futures.Future()
            end.set_result(queue())
        return StreamWork(self._communicator, transfer.result, stream, end)

    def _queue(self, transfer: Transfer, stream: torch.cuda.Stream) -> torch.cuda.Event:
        transfer.run(self._communicator, (1, self._device.index, stream.cuda_stream))
        end: torch.cuda.Event = stream.record_event()
        self._unfinished.append((end, time.monotonic()))
        return end

    def _watch(self) -> None:
        while not self._communicator.closed.wait(_WATCH_EVERY):
            while self._unfinished and self._unfinished[0][0].query():
                self._unfinished.popleft()
            limit = self._communicator.timeout
            if self._unfinished and 0 < limit < time.monotonic() - self._unfinished[0][1]:
                self._communicator.abort(f"a call on {self._device} timed out after {limit:g}s")
                return

    def drain(self) -> None:
        """Waits on the host for the streams that carry collectives."""
        for stream in (torch.cuda.current_stream(self._device), self._streams.get("collectives")):
            if stream is not None:
                stream.synchronize()
