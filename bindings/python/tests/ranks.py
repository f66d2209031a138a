"""Runs a test in several processes.

They are forked, so that PyTorch is imported only once. The process of pytest must therefore never call tutti.
"""

import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
from datetime import timedelta

import torch._dynamo  # which optimizers and assert_close would load in every rank
import torch.distributed as dist
import torch.distributed.tensor  # noqa: F401

PATIENCE = 240  # seconds


def ranks(size, backend="tutti"):
    """Makes a test run on each of size ranks, in a process group of that backend.

    With backend None there is no group, and the environment is as a launcher leaves it for tutti.join. The test's
    first parameter is its rank, and the others are pytest's.
    """

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            with tempfile.TemporaryDirectory() as folder, socket.socket() as held:
                held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                held.bind(("127.0.0.1", 0))
                place = (backend, size, folder, held.getsockname()[1])
                _run_all([functools.partial(_be_rank, test, fixtures, rank, *place) for rank in range(size)])

        run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return run

    return decorate


def _be_rank(test, fixtures, rank, backend, size, folder, port):
    if backend is None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), TUTTI_ADDR=f"127.0.0.1:{port}", TUTTI_TOKEN=folder)
    else:
        limit = timedelta(seconds=PATIENCE)
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size, timeout=limit)
    test(rank, **fixtures)
    if dist.is_initialized():
        dist.destroy_process_group()


def _run_all(functions):
    processes = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        process.start()
    try:
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            multiprocessing.connection.wait([process.sentinel for process in processes if process.is_alive()], 1)
            if any(process.exitcode for process in processes):
                break
        assert [process.exitcode for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
            process.join()
