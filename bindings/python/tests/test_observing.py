"""PyTorch's compiler and its tools for looking at a program see tutti's calls."""

import json
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import ranks
from torch._C import _distributed_c10d as c10d
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@ranks(2)
def test_compiled_calls(rank, device):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def whole(x):
        dist.all_reduce(y := 2 * x)
        return functional.all_gather_tensor(y + rank, 0, dist.group.WORLD) + 1

    @torch.compile(backend="aot_eager")
    def in_parts(x):
        dist.broadcast(y := x + rank, 1)
        dist.send(y * 3, 1) if rank == 0 else dist.recv(y, 0)
        return y + 1

    assert whole(torch.ones(1, device=device)).tolist() == [5, 6]
    assert in_parts(torch.ones(1, device=device)).item() == [3, 7][rank]


@ranks(2)
def test_the_calls_that_inductor_emits(rank, device):
    operators, name = torch.ops._c10d_functional, dist.group.WORLD.group_name
    x, out = torch.full((1,), rank + 1.0, device=device), torch.zeros(2, device=device)
    assert operators.wait_tensor(operators.all_gather_into_tensor_out(x, 2, name, out=out)).tolist() == [1, 2]
    assert operators.wait_tensor(operators.all_reduce_(x, "sum", name)).item() == 3


@ranks(2)
def test_fake_tensors_send_nothing(rank):
    if rank == 0:
        with FakeTensorMode():
            dist.all_reduce(torch.ones(5))
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 2


@ranks(2)
def test_profiler(rank):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        dist.all_reduce(torch.ones(1000))
        dist.broadcast(torch.ones(2, 3), 0, async_op=True).wait()
    events = {event.name: event.input_shapes for event in profile.events() if event.name.startswith("tutti:")}
    assert events == {"tutti:all_reduce": [[1000]], "tutti:broadcast": [[2, 3]]}


@ranks(2)
def test_comm_debug_mode(rank):
    with CommDebugMode() as mode:
        dist.all_reduce(torch.ones(1))
        functional.all_gather_tensor(torch.ones(1), 0, dist.group.WORLD).wait()
    assert mode.get_total_counts() == 2


@ranks(2, backend=None)
def test_detailed_debugging(rank, tmp_path):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=2)
    dist.all_reduce(x := torch.ones(1), group=dist.new_group())
    assert x.item() == 2
    with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
        dist.all_reduce(torch.ones((2, 3) if rank else (3, 2)))


if hasattr(c10d, "FlightRecorderHook"):  # before which only PyTorch's own backends could reach the recorder

    @ranks(2, backend=None)
    def test_flight_recorder(rank, tmp_path):
        os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
        dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.all_reduce(torch.ones(3))
        work = dist.irecv(torch.ones(4), 1 - rank)
        entries = json.loads(c10d._dump_fr_trace_json(backend="tutti"))["entries"]
        assert [(entry["profiling_name"].split()[0], entry["state"]) for entry in entries] == [
            ("tutti:all_reduce", "completed"),
            ("tutti:recv", "scheduled"),
        ]
        dist.barrier()
        dist.send(torch.ones(4), 1 - rank)
        work.wait()
