"""The handles that asynchronous calls return."""

import concurrent.futures
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._communicator import Communicator
from .._errors import Error, RefusedError, TimedOutError
from .._worker import Worker
from .backward import await_before_ddp
from .transfer import Transfer


class Work(dist.Work):
    """A call that has finished. Subclasses stand for those that may not have."""

    def __init__(self, result: list[Tensor]) -> None:
        super().__init__()
        self._result = result

    def _await(self, seconds: float) -> bool:
        """Returns whether the call has finished within that time, which is no limit if negative. Raises its failure."""
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._await(timeout.total_seconds() if timeout else -1):
            raise TimedOutError(f"tutti: the call has not finished after {timeout}")
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self.exception() is not None or self._await(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            self._await(0)
        except Error as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=list({tensor.device for tensor in self._result if tensor.is_cuda}))
        future.set_result(self._result)
        return future

    def _future_from(self, worker: Worker) -> Future[Any]:
        """Returns a future that the worker completes. One that holds an exception as its value would crash DDP, so
        a failure is raised inside a callback."""
        finished: Future[Any] = Future()
        future = finished.then(lambda _: self.result())

        def complete() -> None:
            try:
                self._await(-1)
            finally:
                finished.set_result(None)

        if worker.is_current():  # a callback of an earlier future has made this call, and may wait for it
            complete()
        else:
            worker.submit(complete)
        return future


class Works(Work):
    """Several calls."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__([tensor for work in works for tensor in work._result])
        self._works = works

    def _await(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(work._await(-1 if seconds < 0 else max(0, deadline - time.monotonic())) for work in self._works)

    def get_future(self) -> Future[Any]:
        return torch.futures.collect_all([work.get_future() for work in self._works]).then(lambda _: self.result())


class HostWork(Work):
    """Calls on host memory, which run in the library's own threads."""

    def __init__(self, communicator: Communicator, transfer: Transfer) -> None:
        super().__init__(transfer.result)
        self._communicator = communicator
        self._transfer = transfer
        self._requests = transfer.start(communicator)
        self._finishing = threading.Lock()

    def _await(self, seconds: float) -> bool:
        limit = self._communicator.timeout  # for messages, it counts from here
        limited = seconds < 0 and limit > 0 and bool(self._transfer.messages)
        if not all(request.wait(limit if limited else seconds) for request in self._requests):
            if not limited:
                return False
            peers = ", ".join(map(str, sorted({message.peer for message in self._transfer.messages})))
            reason = f"a message timed out after {limit:g}s while waiting for rank {peers}"
            self._communicator.abort(reason)
            raise TimedOutError(f"tutti: {reason}")
        with self._finishing:
            self._transfer.finish()
        return True

    def source_rank(self) -> int:
        sources = [message.peer for message in self._transfer.messages if not message.is_send]
        if len(sources) != 1:
            raise RefusedError("tutti: only a single receive has a source")
        return sources[0]

    _source_rank = source_rank

    def owes_copies(self) -> bool:
        return self._transfer.has_copies()

    def get_future(self) -> Future[Any]:
        await_before_ddp(self.wait)
        # Collectives finish in order, and so do the messages of one route.
        route = [(message.peer, message.tag, message.is_send) for message in self._transfer.messages]
        return self._future_from(self._communicator.worker(("futures", *route)))


class AnySourceWork(Work):
    """A receive from whichever rank sends first."""

    def __init__(self, communicator: Communicator, tensor: Tensor, tag: int) -> None:
        super().__init__([tensor])
        self._worker = communicator.worker(("any source", tag))

        def receive() -> int:
            transfer, source = Transfer(), communicator.probe(tag)
            transfer.add_message(tensor, source, tag, False)
            transfer.run(communicator)
            return source

        self._source = self._worker.submit(receive)

    def _await(self, seconds: float) -> bool:
        return _settled(self._source, seconds)

    def source_rank(self) -> int:
        return self._source.result()

    _source_rank = source_rank

    def get_future(self) -> Future[Any]:
        return self._future_from(self._worker)


class StreamWork(Work):
    """Calls on a GPU. Waiting for them holds up the current stream, and the host only if there is a timeout."""

    def __init__(
        self,
        communicator: Communicator,
        result: list[Tensor],
        stream: torch.cuda.Stream,
        end: concurrent.futures.Future[torch.cuda.Event],
    ) -> None:
        super().__init__(result)
        self._communicator = communicator
        self._stream = stream
        self._end = end

    def _await(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        if not _settled(self._end, seconds):
            return False
        event = self._end.result()
        if seconds < 0:
            torch.cuda.current_stream(self._stream.device).wait_event(event)
        while seconds >= 0 and not event.query():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.001)
        self._communicator.check()
        return True

    def get_future(self) -> Future[Any]:
        self._end.result()
        with torch.cuda.stream(self._stream):  # the future's users wait for the stream on which it is completed
            return super().get_future()


def _settled(outcome: concurrent.futures.Future[Any], seconds: float) -> bool:
    try:
        outcome.result(None if seconds < 0 else seconds)
    except concurrent.futures.TimeoutError:
        return False
    return True
