"""What only CUDA tensors do. These tests run with --device cuda."""

import os
import re
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import ranks


@pytest.fixture(autouse=True)
def _on_gpu(device):
    if device != "cuda":
        pytest.skip("needs --device cuda")


def test_the_guide(tmp_path):
    page = (Path(__file__).parents[3] / "docs/guide/gpu.md").read_text()
    script, console = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "console"))
    (tmp_path / "total.py").write_text(script)
    command, *shown = console.splitlines()
    printed = subprocess.check_output(command.split()[1:], cwd=tmp_path, text=True, timeout=120)
    assert sorted(printed.splitlines()) == shown


@ranks(2)
def test_calls_in_a_graph(rank):
    x, peer = torch.zeros(1000, device="cuda"), 1 - rank
    total, gathered, swapped, passed = x.clone(), [x.clone(), x.clone()], x.clone(), x.clone()

    def calls():
        dist.all_reduce(total.copy_(x), async_op=True).wait()
        dist.all_gather(gathered, total + rank)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, swapped, peer)]):
            work.wait()
        if rank == 0:
            dist.send(swapped + 1, 1)
        else:
            dist.recv(passed, 0)

    calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        calls()
    for i in range(20):
        x.fill_(i + rank)
        (calls if i % 7 == 3 else graph.replay)()
        got = [tensor.unique().item() for tensor in (total, *gathered, swapped, passed)]
        assert got == [2 * i + 1, 2 * i + 1, 2 * i + 2, i + peer, (i + 2) * rank]


@pytest.mark.parametrize("form", ["barrier", "wait", "replay"])
@ranks(2)
def test_a_wait_for_the_gpu_raises_a_death(rank, form):
    x = torch.ones(4, device="cuda")
    dist.all_reduce(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(x)
    if rank == 1:
        time.sleep(1)
        os._exit(0)
    work = graph.replay() if form == "replay" else dist.all_reduce(x, async_op=True)
    with pytest.raises(RuntimeError, match=r"rank 1 .* exited"):
        work.wait(timedelta(minutes=1)) if form == "wait" else dist.barrier()
    torch.cuda.synchronize()
    os._exit(0)


@ranks(2)
def test_an_error_that_is_not_raised_yet_releases_nothing(rank):
    x = torch.ones(4, device="cuda")
    dist.all_reduce(x)
    torch.cuda.synchronize()
    if rank == 1:
        time.sleep(1)
        os._exit(0)
    dist.all_reduce(x)
    time.sleep(3)
    work = dist.irecv(x, 1)  # the first message for a peer is queued by another thread
    time.sleep(2)
    assert not torch.cuda.current_stream().query()
    with pytest.raises(RuntimeError, match=r"rank 1 .* exited"):
        work.wait()
    torch.cuda.synchronize()
    os._exit(0)


@ranks(2)
def test_a_batch_follows_the_first_message_of_its_route(rank):
    move = dist.isend if rank == 0 else dist.irecv
    for _ in range(8):
        group, messages = dist.new_group(), torch.tensor([[1], [2], [3]] if rank == 0 else [[0]] * 3).cuda()
        batch = [dist.P2POp(move, message, 1 - rank, group) for message in messages[1:]]
        first = move(messages[0], 1 - rank, group)
        if rank == 1:
            first.wait()
        for work in first, *dist.batch_isend_irecv(batch):
            work.wait()
        assert messages.tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("late", [0, 2])
@ranks(2)
def test_first_sends_are_queued_before_a_kernel_is_loaded(rank, late):
    """Loading keeps other threads out of CUDA, and waits for the receive, which is the answer to those sends."""
    x, answer = torch.ones(200, 4, device="cuda"), torch.zeros(4, device="cuda")
    if rank == 1:
        time.sleep(late)
        for row in x:
            dist.recv(row, 0)
        dist.send(x[-1], 0)
        return
    works = [dist.isend(row, 1) for row in x]
    dist.irecv(answer, 1).wait()
    assert answer.cummax(0).values.tolist() == [1] * 4
    for work in works:
        work.wait()


@ranks(2)
def test_calls_on_memory_that_is_staged(rank):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    count = 40 << 20
    x = torch.arange(2 * count, device="cuda", dtype=torch.int32) + rank
    y = torch.empty_like(x)
    dist.all_to_all_single(y, x, [count, count], [count, count])
    own = x[rank * count : (rank + 1) * count] - rank
    assert torch.equal(y, torch.cat([own, own + 1]))
    dist.all_reduce(x)
    assert torch.equal(x, 2 * torch.arange(2 * count, device="cuda", dtype=torch.int32) + 1)


@ranks(2)
def test_compiled_calls_that_are_replayed(rank):
    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def layer(x):
        total = functional.all_reduce(x * 2, "sum", dist.group.WORLD)
        return functional.all_gather_tensor(total + rank, 0, dist.group.WORLD) + 1

    replay, replays = torch.cuda.CUDAGraph.replay, []
    torch.cuda.CUDAGraph.replay = lambda graph: replays.append(replay(graph))
    for i in range(8):
        got = layer(torch.full((1000,), float(i + rank), device="cuda"))
        assert got.view(2, -1).unique(dim=1).tolist() == [[4 * i + 3], [4 * i + 4]]
    assert len(replays) >= 6
