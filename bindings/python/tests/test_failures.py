"""What happens when a rank dies, disagrees or never comes, and when the program forks or gets a signal."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import ranks
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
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
        dist.barrier()  # on a GPU the call was only queued, and the next one tells
    assert caught.value.rank == 1


@ranks(2)
def test_a_dead_rank_fails_backward(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    exit_after_word_from_rank_0(rank)
    with pytest.raises(tutti.PeerError, match="rank 1"):
        loss.backward()


@ranks(2)
def test_a_failure_leaves_no_cycle_that_keeps_the_model(rank):
    def step(model):
        model(torch.ones(4)).sum().backward()

    gc.disable()
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    alive = weakref.ref(model)
    exit_after_word_from_rank_0(rank)
    try:
        step(model)
    except tutti.PeerError:
        del model
    assert alive() is None


def later(number):
    """Sends this process a signal. The timer needs the interpreter lock while the main thread waits."""
    threading.Timer(0.3, os.kill, (os.getpid(), number)).start()


@pytest.mark.parametrize("hook", [None, fp16_compress_hook])
@ranks(2)
def test_ctrl_c_ends_backward(rank, hook):
    model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=(group := dist.new_group()))
    if hook:
        model.register_comm_hook(group, hook)
    loss = model(torch.ones(4)).sum()
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            later(signal.SIGINT)
            loss.backward()
    dist.barrier()
    group.abort()


@ranks(2)
def test_ctrl_c_ends_the_wait_for_a_future(rank):
    group = dist.new_group()
    if rank == 1:
        dist.barrier()
    future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for wait in future.wait, future.then(lambda done: done).wait, lambda: torch.futures.wait_all([future]):
            with pytest.raises(KeyboardInterrupt):
                later(signal.SIGINT)
                wait()
        dist.barrier()
    assert future.wait()[0].item() == 2


@ranks(2)
def test_the_future_of_a_result_needs_no_other_wait(rank):
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    result = dist.all_reduce(torch.ones(1), async_op=True).get_future_result()
    if rank == 0:
        dist.send(torch.zeros(1), 1)
    assert result.wait() == 0


@ranks(2)
def test_other_futures_may_outlast_backward(rank):
    x, futures = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: futures.append(dist.all_reduce(torch.ones(1), async_op=True).get_future()))
    if rank == 1:
        dist.recv(torch.zeros(1), 0)
    x.sum().backward()
    if rank == 0:
        dist.send(torch.zeros(1), 1)
    assert futures[0].wait()[0].item() == 2


@ranks(2)
def test_a_handler_may_destroy_the_group(rank):
    if rank == 1:
        with pytest.raises(tutti.PeerError, match="rank 0"):
            dist.recv(torch.zeros(1), 0)
        return

    def leave(*_):
        dist.destroy_process_group()
        sys.exit()

    signal.signal(signal.SIGTERM, leave)
    with pytest.raises(SystemExit):
        later(signal.SIGTERM)
        dist.barrier()


@ranks(2)
def test_starting_anew_after_a_failure(rank):
    dist.barrier(group := dist.new_group())
    if rank == 0:
        dist.barrier(group, async_op=True)
    exit_after_word_from_rank_0(rank)
    with pytest.raises(tutti.PeerError):
        dist.barrier()
    with pytest.warns(RuntimeWarning, match="rank 1"):
        dist.destroy_process_group()
    dist.init_process_group("tutti", store=dist.HashStore(), rank=0, world_size=1)
    dist.barrier()


@ranks(2)
def test_aborting_all_groups(rank):
    dist.barrier(group := dist.new_group())
    if rank == 0:
        dist.recv(torch.zeros(1), 1)
        dist.distributed_c10d._abort_process_group()
        assert not dist.is_initialized()
    else:
        dist.isend(torch.zeros(1), 0)
        for each in (group, None):
            with pytest.raises(tutti.PeerError, match="aborted"):
                dist.barrier(each)


@ranks(2)
def test_a_receive_needs_the_length_and_dtype_of_its_message(rank):
    for room, text in [(torch.zeros(3), "float32 x 3"), (torch.zeros(2, dtype=torch.int32), "int32 x 2")]:
        dist.barrier(group := dist.new_group())
        with pytest.raises(tutti.MismatchError, match=f"float32 x 2.*{text}"):
            if rank == 0:
                dist.send(torch.zeros(2), 1, group)
                dist.recv(room, 1, group)
            dist.recv(room, 0, group)


@ranks(2)
def test_destroying_raises_a_failure_that_nobody_has_seen(rank):
    group = dist.new_group()
    with pytest.raises(tutti.MismatchError):
        dist.broadcast(torch.zeros(1), rank, group)  # a root need not hear from anybody
        dist.destroy_process_group(group)
    dist.barrier()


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
            dist.barrier(groups[0])  # on a GPU the call was only queued, and the next one tells
        with pytest.raises(tutti.TimedOutError, match="waiting for rank 1"):
            groups[1].monitored_barrier(timedelta(seconds=0.2))
        work = dist.barrier(groups[2], async_op=True)
        with pytest.raises(tutti.TimedOutError):
            work.wait(timedelta(seconds=0.01))
    dist.barrier()
    if rank == 1:
        for group, room in zip(groups, (x, torch.zeros(1)), strict=False):
            with pytest.raises(tutti.PeerError, match=r"rank 0 .*timed out"):
                dist.recv(room, 0, group)
                dist.barrier(group)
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


@pytest.mark.parametrize("last", ["broadcast", "isend", "destroy"])
@ranks(2, backend=None)
def test_forked_ranks_may_end_without_cleaning_up(rank, last, tmp_path):
    def program():
        dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=2)
        dist.barrier()
        time.sleep(0.5 * rank)
        x = torch.full((10**6 if last == "isend" else 4,), 7 - 7 * rank)
        if last == "broadcast":
            dist.broadcast(x, 0)
        elif last == "isend":
            dist.recv(x, 0) if rank else dist.isend(x, 1)
        elif rank == 1:
            dist.destroy_process_group()
        assert x[-1] == 7 or last == "destroy"

    (child := multiprocessing.get_context("fork").Process(target=program)).start()
    child.join()
    assert child.exitcode == 0
