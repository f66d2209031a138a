"""Orders a group's calls on CUDA streams."""

from collections.abc import Hashable
from concurrent.futures import Future

import torch

from .._communicator import Communicator
from .transfer import Transfer
from .work import StreamWork, Work


class Streams:
    """A group's side of one GPU.

    A blocking call goes on the current stream. Other collectives have one stream of their own, and messages have one
    for each route, so that they overlap with computing and a send never stands behind a receive.
    """

    def __init__(self, communicator: Communicator, device: torch.device) -> None:
        self._communicator = communicator
        self._device = device
        self._streams: dict[Hashable, torch.cuda.Stream] = {}
        self._latest: dict[Hashable, Future[torch.cuda.Event]] = {}

    def run(self, transfer: Transfer) -> None:
        """Queues a transfer on the current stream."""
        transfer.run(self._communicator, (1, self._device.index, torch.cuda.current_stream(self._device).cuda_stream))

    def start(self, transfer: Transfer) -> Work:
        lone = transfer.messages[0] if len(transfer.messages) == 1 else None
        route = (lone.peer, lone.is_send) if lone else "batches" if transfer.messages else "collectives"
        if route not in self._streams:
            self._streams[route] = torch.cuda.Stream(self._device, priority=-1)
        stream, latest = self._streams[route], self._latest.get(route)
        ready = torch.cuda.current_stream(self._device).record_event()

        def queue() -> torch.cuda.Event:
            stream.wait_event(ready)
            for tensor in transfer.held:
                tensor.record_stream(stream)
            with torch.cuda.stream(stream):
                self.run(transfer)
            end: torch.cuda.Event = stream.record_event()
            return end

        if lone and not (latest and latest.done()):  # a route's first message is queued only when the peer has come
            end = self._communicator.worker(route, sends=lone.is_send).submit(queue)
        else:
            end = Future()
            end.set_result(queue())
        self._latest[route] = end
        return StreamWork(self._communicator, transfer.result, stream, end)

    def drain(self) -> None:
        """Waits on the host for the streams that carry collectives."""
        for stream in (torch.cuda.current_stream(self._device), self._streams.get("collectives")):
            if stream is not None:
                stream.synchronize()
