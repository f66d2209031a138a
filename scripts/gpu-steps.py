#!/usr/bin/env python3
"""Times training steps, and an all-reduce between a process's own kernels, on ranks that share a GPU.

    tutti run -n 1 -- python gpu-steps.py nccl
    tutti run -n 2 -- python gpu-steps.py tutti fake gloo
    tutti run -n 2 --nccl -- python gpu-steps.py nccl

The network has 8 blocks of 256 x 1024 x 256, and each rank has 8 rows. A time is the median of 7 batches on rank 0.
The backend "fake" moves nothing, and so gives PyTorch's own share.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def seconds(work: Callable[[], Any], count: int) -> float:
    times = []
    for _ in range(2 + 7):
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count)
    return statistics.median(times[2:])


def trainer(way: str, group: dist.ProcessGroup) -> Callable[[], None]:
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).cuda() for _ in range(8)]
    model: nn.Module = nn.Sequential(*blocks)
    mesh = DeviceMesh.from_group(group, "cuda")
    if way == "DDP":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
        if dist.get_backend(group) == "fake":
            model.register_comm_hook(None, noop_hook)
    elif way == "FSDP2":
        for part in *blocks, model:
            fully_shard(part, mesh=mesh)
    else:
        for block in blocks:
            parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(8, 256, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return step


def between_kernels(group: dist.ProcessGroup) -> dict[str, float]:
    """Returns the seconds of an average of 1 MiB with a kernel before and after it, by how it is called."""
    x = torch.zeros(1 << 18, device="cuda")

    def call(asynchronous: bool) -> None:
        x.add_(dist.get_rank())
        if work := dist.all_reduce(x, dist.ReduceOp.AVG, group, asynchronous):
            work.wait()
        x.sub_((dist.get_world_size() - 1) / 2)

    times = {"blocking": seconds(lambda: call(False), 50), "async_op": seconds(lambda: call(True), 50)}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call(True)
    times["replayed"] = seconds(graph.replay, 50)
    if x.any():
        sys.exit("the average is wrong")
    return times


def main() -> None:
    dist.init_process_group(sys.argv[1])
    for backend in sys.argv[1:]:
        group = dist.new_group(backend=backend)
        row = [f"{way} {seconds(trainer(way, group), 5) * 1e3:.1f} ms" for way in ("DDP", "FSDP2", "tensor parallel")]
        if backend not in ("gloo", "fake") and dist.get_world_size() > 1:
            row += [f"{form} {took * 1e6:.0f} µs" for form, took in between_kernels(group).items()]
        if dist.get_rank() == 0:
            print(f"{backend}, {dist.get_world_size()} ranks: {', '.join(row)}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
