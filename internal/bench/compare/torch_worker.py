"""One of PyTorch's ranks. It takes the orders that worker.go describes."""

import functools
import math
import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn


def timed(call, calls):
    dist.barrier()
    start = time.perf_counter_ns()
    for _ in range(calls):
        call()
    return time.perf_counter_ns() - start


def all_reduce(size, calls, fresh):
    """It is in place, so the data that stays unchanged is zeros."""
    tensor = torch.zeros(size // 4)
    call = functools.partial(dist.all_reduce, tensor)

    def on_new_data():
        tensor.fill_(RANK + 1)
        return timed(call, 1)

    def run(calls):
        return sum(on_new_data() for _ in range(calls)) if fresh else timed(call, calls)

    run(calls)
    start = time.perf_counter_ns()
    took = run(calls)
    wall = time.perf_counter_ns() - start
    on_new_data()
    return took, wall, int((tensor != SIZE * (SIZE + 1) / 2).sum())


@functools.cache
def trainer(size):
    width = max(1, math.isqrt(size // 4 // 6))
    model = nn.Sequential(*[layer for _ in range(6) for layer in (nn.Linear(width, width), nn.ReLU())])
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.rand(16, width) + RANK

    def step():
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()

    timed(step, 2)  # DDP arranges its buckets after the first
    return step, model.module[0].bias.data


def ddp_step(size, calls, fresh):
    step, bias = trainer(size)
    took = timed(step, calls)
    dist.broadcast(first := bias.clone(), 0)
    return took, took, int((first != bias).sum())


RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
backend, folder, orders = sys.argv[1:]
dist.init_process_group(backend, f"file://{folder}/store", rank=RANK, world_size=SIZE)
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(orders)
    for line in connection.makefile():
        operation, *numbers = line.split()
        answer = {"all_reduce": all_reduce, "ddp_step": ddp_step}[operation](*map(int, numbers))
        connection.sendall("{} {} {}\n".format(*answer).encode())
dist.destroy_process_group()
