"""Making, splitting and shrinking groups, and how their ranks meet."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import ranks
from torch.distributed.device_mesh import init_device_mesh

import tutti

SIZE = 3


@ranks(SIZE)
def test_groups(rank, device):
    for members in ([0, 2], [1], [0, 2], [0, 1, 2]):
        group = dist.new_group(members)
        if rank in members:
            assert (group.rank(), group.size()) == (members.index(rank), len(members))
            assert dist.get_backend(group) == "tutti"
            dist.broadcast(x := torch.tensor(rank, device=device), src=members[-1], group=group)
            assert x.item() == members[-1]
            dist.destroy_process_group(group)
    if rank > 0:
        dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))
    if torch.__version__ >= "2.14":  # older ones keep it for Gloo
        dist.monitored_barrier()


@ranks(SIZE, backend=None)
def test_split_group(rank, device, tmp_path, monkeypatch):
    gpu = torch.device("cuda", 0)
    if device == "cpu":  # PyTorch splits only where it sees one
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=SIZE, device_id=gpu)

    def total(group):
        dist.all_reduce(x := torch.tensor(rank + 1, device=device), group=group)
        return x.item()

    assert total(dist.split_group(split_ranks=[[0, 2], [1]])) == (2 if rank == 1 else 4)
    for group in (dist.split_group(split_ranks=[[1, 2]]), dist.new_group([1, 2])):
        if rank == 0:
            assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
        else:
            assert total(group) == 5 and dist.get_process_group_ranks(group) == [1, 2]
    mesh = init_device_mesh(device, (1, SIZE))
    assert [total(mesh.get_group(axis)) for axis in (0, 1)] == [rank + 1, 6]


@ranks(SIZE, backend="gloo")
def test_a_group_beside_gloo(rank):
    group = dist.new_group([1, 2], backend="tutti")
    if rank > 0:
        dist.all_reduce(x := torch.tensor(rank), group=group)
        assert x.item() == 3
    dist.barrier()


@pytest.mark.parametrize("flags", [0, 1])
@pytest.mark.parametrize("dies", [False, True])
@ranks(SIZE)
def test_shrink_group(rank, dies, flags, device):
    dist.barrier(other := dist.new_group())
    if rank == 1 and dies:
        os._exit(0)
    if dies:
        with pytest.raises(tutti.PeerError, match=r"rank 1 .*; call torch.distributed.shrink_group to") as caught:
            dist.all_reduce(torch.ones(1))
        assert caught.value.rank == 1
    if rank == 1:
        with pytest.raises(tutti.PeerError):
            dist.barrier(other)
        return
    dist.shrink_group([1], shrink_flags=flags)
    assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
    for group in (dist.group.WORLD, dist.new_group([0, 1])):
        assert [group._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")] == ["tutti"] * 2
        dist.all_reduce(x := torch.tensor(rank + 1, device=device), group=group)
        assert x.item() == 4
        dist.barrier(group)


@ranks(SIZE, backend=None)
def test_a_shrunk_group_of_a_gpu_takes_cpu_tensors(rank, device, tmp_path):
    dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=SIZE)
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    if rank == 1:
        os._exit(0)
    dist.shrink_group([1], shrink_flags=1)
    for kind in "cpu", device:
        dist.all_reduce(x := torch.tensor(rank + 1, device=kind))
        assert x.item() == 4


@ranks(2, backend="cpu:gloo,cuda:tutti")
def test_gloo_keeps_the_device_that_it_was_given(rank, device):
    for group in (dist.group.WORLD, dist.new_group()):
        assert [group._get_backend(torch.device(kind)).name() for kind in ("cpu", "cuda")] == ["gloo", "tutti"]
        dist.all_reduce(x := torch.ones(1, device=device), group=group)
        assert x.item() == 2


@ranks(2)
def test_saving_while_training(rank, device, tmp_path):
    """On a GPU, one group serves both, since its CPU and CUDA calls have an order each."""
    x, group = torch.ones(1000, device=device), dist.new_group() if device == "cpu" else None
    saving = checkpoint.async_save({"x": x}, checkpoint_id=tmp_path, process_group=group)
    for _ in range(300):
        dist.all_reduce(x, dist.ReduceOp.AVG)
        time.sleep(0.001 * rank)
    saving.result()
    checkpoint.load(loaded := {"x": torch.zeros(1000)}, checkpoint_id=tmp_path)
    assert loaded["x"].sum() == x.sum().item() == 1000


@ranks(SIZE, backend=None)
def test_meeting_at_a_store_that_failed_attempts_have_used(rank, tmp_path):
    def join(limit):
        dist.init_process_group("tutti", store=store, rank=rank, world_size=SIZE, timeout=timedelta(seconds=limit))

    def meet(name):
        store.set(f"{name}{rank}", "")
        store.wait([f"{name}{r}" for r in range(SIZE)], timedelta(minutes=3))

    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    store = dist.FileStore(str(tmp_path / "store"), SIZE)
    for lone, error in enumerate([tutti.TimedOutError, RuntimeError]):
        if rank == lone:
            store.set_timeout(timedelta(seconds=0.2))
            with pytest.raises(error, match=["only 1 of 3 ranks", "(?i)timeout"][lone]):
                join(0.2)
            store.set_timeout(timedelta(minutes=3))
            dist.distributed_c10d._world.group_count = 0  # as in a new process
        meet(lone)
    join(180)
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == SIZE


@ranks(2)
def test_threads_on_groups_of_their_own(rank):
    def work(group, totals):
        for _ in range(200):
            totals += dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()[0]

    jobs = [(dist.new_group(), torch.zeros(1)) for _ in range(3)]
    threads = [threading.Thread(target=work, args=job) for job in (jobs[::-1] if rank else jobs)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert [totals.item() for _, totals in jobs] == [400] * 3
