"""What happens when a rank dies, disagrees or never comes, and when the program forks or gets a signal."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import ranks
from torch.nn.parallel import DistributedDataParallel

import tutti


def exit_after_word_from_rank_0(rank):
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        os._exit(0)
    return dist.isend(torch.zeros(1), 1)


@ranks(2)
def test_a_dead_rank_is_named(rank, device):
    x = torch.ones(4, device=device)
    dist.all_reduce(x)
    assert x[0].item() == 2
    exit_after_word_from_rank_0(rank)
    with pytest.raises(tutti.PeerError, match=r"rank 1 \(host .*\) exited") as caught:
        dist.all_reduce(x)
        x.cpu()  # on a GPU the call was only queued, and the next one tells
        dist.all_reduce(x, async_op=True).wait()
    assert caught.value.rank == 1


@ranks(2)
def test_a_dead_rank_fails_backward(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    exit_after_word_from_rank_0(rank)
    with pytest.raises(RuntimeError, match="rank 1"):
        loss.backward()


@ranks(2)
def test_ranks_that_disagree(rank):
    group = dist.new_group()
    work = dist.all_reduce(torch.ones(4 + rank), group=group, async_op=True)
    with pytest.raises(tutti.MismatchError, match=r"rank 0 has .* x 4.* rank 1 has .* x 5"):
        work.wait()
    assert work.is_completed() and not work.is_success()


@ranks(2)
def test_timeout(rank, device):
    groups = [dist.new_group(timeout=timedelta(minutes=3)) for _ in range(3)]
    x = torch.ones(1, device=device)
    dist.all_reduce(x, group=groups[0])
    dist.barrier()
    if rank == 0:
        groups[0].set_timeout(timedelta(seconds=0.2))
        with pytest.raises(tutti.Error, match="timed out after"):
            dist.all_reduce(x, group=groups[0])
            x.cpu()
            dist.all_reduce(x, group=groups[0])
        with pytest.raises(tutti.TimedOutError, match="waiting for rank 1"):
            groups[1].monitored_barrier(timedelta(seconds=0.2))
        work = dist.barrier(groups[2], async_op=True)
        with pytest.raises(tutti.TimedOutError):
            work.wait(timedelta(seconds=0.01))
    dist.barrier()
    if rank == 1:
        for group in groups[:2]:
            with pytest.raises(tutti.PeerError, match=r"rank 0 .*timed out"):
                dist.recv(torch.zeros(1), 0, group)
        work = dist.barrier(groups[2], async_op=True)
    work.wait()


@ranks(2)
def test_a_receive_times_out_only_while_it_is_waited_for(rank):
    group = dist.new_group()
    if rank == 0:
        group.set_timeout(timedelta(seconds=0.05))
        standing = dist.irecv(torch.zeros(1), 1, group)
        time.sleep(0.4)
        assert not standing.is_completed()
        with pytest.raises(tutti.TimedOutError, match="waiting for rank 1"):
            standing.wait()
    else:
        with pytest.raises(tutti.PeerError, match="timed out"):
            dist.recv(torch.zeros(1), 0, group)
    dist.barrier()


@ranks(2)
def test_signals_reach_a_waiting_rank(rank):
    group = dist.new_group()
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
        dist.barrier(group)
        dist.barrier()
        with pytest.raises(tutti.PeerError, match="rank 0"):
            dist.recv(torch.zeros(1), 0, group)
        return

    def later(number):
        """The timer needs the interpreter lock while the main thread waits."""
        threading.Timer(0.3, os.kill, (os.getpid(), number)).start()

    signal.signal(signal.SIGUSR1, lambda *_: dist.send(torch.zeros(1), 1))
    later(signal.SIGUSR1)
    dist.barrier(group)  # a handler that returns lets the call go on

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wait in (lambda: dist.recv(torch.zeros(1), 1, tag=9), lambda: dist.barrier(group)):
        with pytest.raises(KeyboardInterrupt):
            later(signal.SIGINT)
            wait()
    dist.barrier()


@ranks(2)
def test_forked_loaders(rank):
    loader = torch.utils.data.DataLoader(range(8), batch_size=2, num_workers=2, multiprocessing_context="fork")
    for index, batch in enumerate(loader):
        dist.all_reduce(batch)
        assert batch.tolist() == [4 * index, 4 * index + 2]

    if (child := os.fork()) == 0:
        try:
            dist.barrier()
        except tutti.Error as error:
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
