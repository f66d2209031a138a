"""PyTorch's ways to train in parallel give what they give with Gloo."""

import pickle
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel


def network(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 7)).to(device)


def whole(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu() for p in model.parameters()]


def train(model, device, seed, backward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for batch in torch.randn(4, 8, 7, generator=torch.Generator().manual_seed(seed)).to(device):
        optimizer.zero_grad()
        if backward:
            backward(batch)
        else:
            mse_loss(model(batch), batch).backward()
        optimizer.step()
    return whole(model)


def ddp(mesh, device, **_):
    model = network(device, seed=dist.get_rank())
    return train(
        DistributedDataParallel(model, process_group=mesh.get_group(), bucket_cap_mb=1e-4), device, dist.get_rank()
    )


def ddp_with_extras(mesh, device, **_):
    model = nn.Sequential(network(device), nn.BatchNorm1d(7, device=device))
    model[1].unused = nn.Parameter(torch.ones(3, device=device))
    model = DistributedDataParallel(model, process_group=mesh.get_group(), find_unused_parameters=True)
    model.register_comm_hook(mesh.get_group(), fp16_compress_hook)
    with model.join():
        trained = train(model, device, dist.get_rank())
        if dist.get_rank() == 1:
            model(torch.eye(7, device=device)).sum().backward()
    return trained


def ddp_dividing_by_those_that_train(mesh, device, **_):
    model = DistributedDataParallel(network(device), process_group=mesh.get_group())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    trained = train(model, device, dist.get_rank())
    model = DistributedDataParallel(network(device), process_group=mesh.get_group())
    with model.join(divide_by_initial_world_size=False):
        for step in range(2 + dist.get_rank()):
            model(torch.eye(7, device=device) + step).sum().backward()
    return trained, model.module[0].weight.grad.cpu() if dist.get_rank() else None


def ddp_compiled(mesh, device, **_):
    model = DistributedDataParallel(network(device), process_group=mesh.get_group())
    return train(torch.compile(model, backend="aot_eager"), device, dist.get_rank())


def ddp_static_with_zero(mesh, device, **_):
    group = mesh.get_group()
    model = DistributedDataParallel(network(device), process_group=group, static_graph=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.1, foreach=False)
    for step in range(3):
        optimizer.zero_grad()
        model(torch.eye(7, device=device) + dist.get_rank() + step).square().mean().backward()
        optimizer.step()
    optimizer.consolidate_state_dict()
    return whole(model)


def ddp_sparse(mesh, device, **_):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(5, 3, sparse=True).to(device), process_group=mesh.get_group())
    model(torch.tensor([dist.get_rank(), 4, 4], device=device)).square().sum().backward()
    return model.module.weight.grad.to_dense().cpu()


def sharded(mesh, device, seed=0):
    model = network(device, seed)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(mesh, device, **_):
    return train(sharded(mesh, device), device, dist.get_rank())


def tensor_parallel(mesh, device, **_):
    model = parallelize_module(network(device), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(model, device, seed=0)


def pipeline(mesh, device, **_):
    rank, layers = dist.get_rank(), network(device)
    model = layers[2:] if rank else layers[:2]
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device(device), group=mesh.get_group()), 4, mse_loss)
    return train(model, device, 0, lambda batch: schedule.step(target=batch) if rank else schedule.step(batch))


def checkpoints(mesh, device, folder):
    saved, restored = sharded(mesh, device), sharded(mesh, device, seed=1)
    trained = train(saved, device, dist.get_rank())
    checkpoint.save(saved.state_dict(), checkpoint_id=folder, process_group=mesh.get_group())
    checkpoint.load(restored.state_dict(), checkpoint_id=folder, process_group=mesh.get_group())
    torch.testing.assert_close(whole(restored), trained, rtol=0, atol=0)
    return trained


@pytest.mark.parametrize(
    "way",
    [
        ddp,
        ddp_with_extras,
        ddp_dividing_by_those_that_train,
        ddp_compiled,
        ddp_static_with_zero,
        ddp_sparse,
        fsdp2,
        tensor_parallel,
        pipeline,
        checkpoints,
    ],
)
@ranks(2)
def test_like_gloo(rank, way, device, tmp_path):
    got = way(DeviceMesh.from_group(dist.group.WORLD, device), device, folder=tmp_path / "tutti")
    want = way(DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu"), "cpu", folder=tmp_path / "gloo")
    tolerance = 1e-6 if device == "cpu" else 1e-3
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


@ranks(2)
def test_power_sgd_keeps_its_buckets_apart(rank):
    def one_at_a_time(state, bucket):
        (future := powerSGD_hook(state, bucket)).wait()
        return future

    def trained(hook):
        def backward(batch):
            time.sleep(0.05 * rank)  # so that rank 0 comes to all buckets before the first is reduced
            mse_loss(model(batch), batch).backward()

        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(4)))
        model = DistributedDataParallel(layers, bucket_cap_mb=1e-4)
        model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), hook)
        assert hook is one_at_a_time or pickle.dumps(model)
        return train(model, "cpu", rank, backward)

    torch.testing.assert_close(trained(powerSGD_hook), trained(one_at_a_time), rtol=0, atol=0)
