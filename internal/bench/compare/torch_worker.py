"""One of PyTorch's ranks. It takes the orders that worker.go describes, for the calls and steps of torch.go."""

import functools
import itertools
import math
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor, nn

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BACKEND, FOLDER, ORDERS = sys.argv[1:]
TENSORS = 8  # that take turns
BLOCKS = 8

# The newer names skip a warning.
all_gather_into_tensor = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_tensor = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def timed(calls: list[Callable[[], Any]], count: int) -> int:
    turns = list(itertools.islice(itertools.cycle(calls), count))
    dist.barrier()
    start = time.perf_counter_ns()
    for call in turns:
        call()
    return time.perf_counter_ns() - start


def prepare(
    name: str, form: str, elements: int
) -> tuple[Callable[[], Any], Tensor, Tensor | list[Tensor], list[float]]:
    """Returns a call, its input, its output, and the blocks that this has if each rank gives its number and one."""
    world = dist.distributed_c10d._get_default_group()
    whole, other, part = (torch.zeros(length) for length in (elements, elements, elements // SIZE))
    ranks = [rank + 1.0 for rank in range(SIZE)]
    parts = [part.clone() for _ in ranks]
    before, after = (RANK - 1) % SIZE, (RANK + 1) % SIZE

    def exchange() -> None:
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, whole, after), dist.P2POp(dist.irecv, other, before)]
        ):
            work.wait()

    calls: dict[str, tuple[Any, ...]] = {
        "all_reduce": (whole, whole, [sum(ranks)], dist.all_reduce, whole),
        "all_gather": (part, parts, ranks, dist.all_gather, parts, part),
        "all_gather_into_tensor": (part, whole, ranks, all_gather_into_tensor, whole, part),
        "reduce_scatter_tensor": (whole, part, [sum(ranks)], reduce_scatter_tensor, part, whole),
        "all_to_all_single": (whole, other, ranks, dist.all_to_all_single, other, whole),
        "batch_isend_irecv": (whole, other, [ranks[before]], exchange),
    }
    src, dst, want, function, *arguments = calls[name]
    call = functools.partial(function, *arguments)
    if form == "async":
        return lambda: call(async_op=True).wait(), src, dst, want
    if form == "functional":
        start: Callable[[], Any] = {
            "all_reduce": lambda: functional.all_reduce(src, "sum", world),
            "all_gather_into_tensor": lambda: functional.all_gather_tensor(src, 0, world),
            "reduce_scatter_tensor": lambda: functional.reduce_scatter_tensor(src, "sum", 0, world),
            "all_to_all_single": lambda: functional.all_to_all_single(src, None, None, world),
        }[name]
        return lambda: start().wait(), src, dst, want
    if BACKEND == "deepspeed":
        call = functools.partial(torch.ops.deepspeed.inference_all_reduce_, src)
    return call, src, dst, want


@functools.lru_cache(1)
def prepare_all(operation: str, size: int) -> list[Any]:
    name, _, form = operation.partition("/")
    return [prepare(name, form, max(1, size // 4 // SIZE) * SIZE) for _ in range(TENSORS)]


def time_calls(operation: str, size: int, count: int) -> tuple[int, int]:
    """The data is zeros, which a call in place leaves as they are. One more call has other values, and is checked."""
    prepared = prepare_all(operation, size)
    calls = [call for call, *_ in prepared]
    timed(calls, count)
    took = timed(calls, count)
    call, src, dst, want = prepared[0]
    src.fill_(RANK + 1)
    result = call()
    got = result if isinstance(result, Tensor) else torch.cat(dst) if isinstance(dst, list) else dst
    wrong = int((got.view(len(want), -1) != torch.tensor(want)[:, None]).sum())
    src.zero_()
    return took, wrong


def parallelize(way: str, model: nn.Sequential) -> nn.Module:
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if way == "ddp":
        ddp = nn.parallel.DistributedDataParallel(model, init_sync=False)
        if BACKEND == "fake":
            ddp.register_comm_hook(None, noop_hook)
        return ddp
    mesh = init_device_mesh("cpu", (SIZE,))
    for block in model:
        if way == "fsdp2":
            fully_shard(block, mesh=mesh)
        else:
            parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if way == "fsdp2":
        fully_shard(model, mesh=mesh)
    return model


@functools.lru_cache(1)
def trainer(way: str, size: int) -> tuple[Callable[[], None], Callable[[], Tensor]]:
    """Returns a step of a network whose parameters take about so many bytes, and its output for one input."""
    torch.manual_seed(0)
    width = max(1, math.isqrt(size // 4 // BLOCKS // 8))
    blocks = [nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(BLOCKS)]
    model: nn.Module = nn.Sequential(*blocks)
    steps: Iterator[int] = itertools.count()
    if BACKEND == "elastic":
        import tutti

        run = tutti.Elastic(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.01))
        model, steps = run.model, run.steps(10**9)
    else:
        model = parallelize(way, nn.Sequential(*blocks))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    probe = torch.rand(8, width)
    batch = probe + (0 if way == "tensor_parallel" else RANK)

    def step() -> None:
        next(steps)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()

    timed([step], 2)  # DDP arranges its buckets after the first
    return step, torch.no_grad()(lambda: model(probe) + 0)


def time_steps(way: str, size: int, count: int) -> tuple[int, int]:
    step, output = trainer(way, size)
    step()
    took = timed([step], count)
    dist.broadcast(first := (own := output()).clone(), 0)
    return took, int((first != own).sum())


def join() -> None:
    if BACKEND == "elastic":  # which joins with its model, at a port that follows from the folder's name
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=Path(FOLDER).name, TUTTI_TOKEN=FOLDER)
        return
    if BACKEND == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group(BACKEND, store=FakeStore(), rank=RANK, world_size=SIZE)
        return
    backend = "gloo" if BACKEND == "deepspeed" else BACKEND
    dist.init_process_group(backend, f"file://{FOLDER}/store", rank=RANK, world_size=SIZE)
    if BACKEND == "deepspeed":
        job = Path(FOLDER).name
        os.environ.update(LOCAL_SIZE=str(SIZE), MASTER_ADDR="localhost", MASTER_PORT=job)  # which name its memory
        from deepspeed.comm.torch import build_shm_op

        build_shm_op().initialize(SIZE, RANK)
        dist.barrier()
        for left in Path("/dev/shm").glob(f"*_{job}_{RANK}"):
            left.unlink()


warnings.simplefilter("ignore", FutureWarning)
join()
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(ORDERS)
    for line in connection.makefile():
        operation, size, count, _ = line.split()
        measure = time_steps if operation in ("ddp", "fsdp2", "tensor_parallel") else time_calls
        took, wrong = measure(operation, int(size), int(count))
        connection.sendall(f"{took} {took} {0 if BACKEND == 'fake' else wrong}\n".encode())
dist.destroy_process_group()
