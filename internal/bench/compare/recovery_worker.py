"""One rank of the jobs whose ranks recovery.go kills. It sends that a datagram after each step that it has applied."""

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch._dynamo  # which an optimizer would load in each process that is forked
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed.rendezvous import rendezvous

SYSTEM, REPORTS = sys.argv[1:3]
RANKS, WIDTH, STEPS = 3, 256, 10**9


class Trainer:
    """16 MiB of parameters, and as much momentum."""

    def __init__(self) -> None:
        layers = [(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(8)]
        self.net = nn.Sequential(*(layer for block in layers for layer in block))
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01, momentum=0.9)
        self.passes = 0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def backward(self, model: nn.Module) -> None:
        self.passes += 1
        batch = torch.rand(8, WIDTH)
        nn.functional.mse_loss(model(batch), batch).backward()

    def report(self, step: int, size: int, group: object) -> None:
        """group changes whenever the ranks do."""
        report = {"pid": os.getpid(), "step": step, "passes": self.passes, "size": size, "group": str(group)}
        self._socket.sendto(json.dumps(report | {"at": time.time_ns()}).encode(), REPORTS)


def with_tutti() -> None:
    import tutti

    t = Trainer()
    run = tutti.Elastic(t.net, t.optimizer)
    for step in run.steps(STEPS):
        t.optimizer.zero_grad()
        t.backward(run.model)
        t.optimizer.step()
        t.report(step, run.size, run.members)


def with_torchrun() -> None:
    """It has nothing to load when it starts again, which flatters it."""
    t, attempt = Trainer(), os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, rank, size = next(rendezvous("env://"))
    dist.init_process_group("gloo", store=PrefixStore(attempt, store), rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(t.net)
    for step in range(STEPS):
        t.optimizer.zero_grad()
        t.backward(model)
        t.optimizer.step()
        t.report(step, size, attempt)


def with_torchft() -> None:
    import torchft

    t, store = Trainer(), TCPStore("localhost", 0, is_master=True, wait_for_workers=False)

    def load(state: list[dict[str, object]]) -> None:
        t.net.load_state_dict(state[0])
        t.optimizer.load_state_dict(state[1])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=1)),
        load_state_dict=load,
        state_dict=lambda: [t.net.state_dict(), t.optimizer.state_dict()],
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
    )
    optimizer = torchft.Optimizer(manager, t.optimizer)
    while True:
        optimizer.zero_grad()
        step = manager.current_step()
        t.backward(t.net)
        # With torchft 0.2's DistributedDataParallel, Gloo's error would end the survivors too.
        gradients = [p.grad.view(-1) for p in t.net.parameters() if p.grad is not None]
        flat = torch.cat(gradients)
        with contextlib.suppress(RuntimeError):  # the manager knows of it, and drops the step
            manager.allreduce(flat).wait()
        torch._foreach_copy_(gradients, list(flat.split([len(gradient) for gradient in gradients])))
        optimizer.step()
        if manager.current_step() > step:
            t.report(step, manager.num_participants(), manager._quorum_id)


def lighthouse() -> None:
    """Its limits are a tenth of the default for heartbeats, and a hundredth of the advice for joining."""
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(os.environ["BIND"], RANKS - 1, 100, 10, 500)
    time.sleep(STEPS)
    server.shutdown()


def keep_forking(train: Callable[[], None], pause: float) -> None:
    """Takes a launcher's place, so that a replacement need not import PyTorch."""

    def start(program: Callable[[], None], rank: int) -> int:
        if (pid := os.fork()) == 0:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS))
            program()
        return pid

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    os.environ.update(BIND=address, TORCHFT_LIGHTHOUSE=f"http://{address}")
    os.environ.update(TUTTI_ADDR=address, TUTTI_TOKEN=REPORTS, TUTTI_ELASTIC=str(RANKS))
    if train is with_torchft:
        start(lighthouse, 0)
    ranks = {start(train, rank): rank for rank in range(RANKS)}
    while True:
        rank = ranks.pop(os.wait()[0])
        time.sleep(pause)
        ranks[start(train, rank)] = rank


programs: dict[str, Callable[[], None]] = {
    "tutti": with_tutti,
    "torchrun": with_torchrun,
    "tutti-forked": lambda: keep_forking(with_tutti, 0),
    "torchft": lambda: keep_forking(with_torchft, 3),
}
programs[SYSTEM]()
