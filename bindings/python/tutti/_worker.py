"""Threads that wait so that the program need not."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Runs functions in order. Unlike an executor's thread, it does not keep the interpreter from exiting."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="tutti", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._tasks.put((task, outcome))
        return outcome

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Returns when all that has been submitted has run."""
        self._tasks.put(None)
        if not self.is_current():
            self._thread.join()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A function of its own, so that an idle worker holds no tensors."""
        item = self._tasks.get()
        if item is None:
            return False
        task, outcome = item
        try:
            outcome.set_result(task())
        except Exception as error:
            outcome.set_exception(error)
        return True
