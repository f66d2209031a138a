"""What kv_worker.go does, from Python: with tutti's store, or with a server on torch.distributed.rpc."""

import functools
import socket
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import rpc

ROLE, ORDERS, FOLDER = sys.argv[1:]
WIDTH, BATCH, BATCHES = 16, 4096, 256

held: dict[str, Tensor] = {}  # by the RPC server, whose table is a plain matrix


def make(key: str, shape: tuple[int, ...]) -> None:
    held[key] = torch.zeros(shape)


def step(key: str, grad: Tensor) -> Tensor:
    return held[key].sub_(grad)


def step_rows(key: str, ids: Tensor, grads: Tensor) -> None:
    held[key].index_add_(0, ids, grads, alpha=-1)


def look_up(key: str, ids: Tensor) -> Tensor:
    return held[key].index_select(0, ids)


class RPCStore:
    """The calls of a Store. It returns new tensors, which spares it a copy."""

    def __init__(self) -> None:
        self.call: Callable[..., Any] = functools.partial(rpc.rpc_sync, "rpc-server")

    def init(self, key: str, value: Tensor) -> None:
        self.call(make, (key, value.shape))

    def init_table(self, key: str, width: int) -> None:
        self.call(make, (key, (BATCH * BATCHES, width)))

    def push_pull(self, key: str, dst: Tensor, grad: Tensor) -> Any:
        return self.call(step, (key, grad))

    def push_rows(self, key: str, ids: Tensor, grads: Tensor) -> None:
        self.call(step_rows, (key, ids, grads))

    def pull_rows(self, key: str, ids: Tensor, dst: Tensor) -> Any:
        return self.call(look_up, (key, ids))


def warm_and_time(count: int, call: Callable[[], Any]) -> tuple[int, Any]:
    for _ in range(2):
        start = time.perf_counter_ns()
        for _ in range(count):
            result = call()
    return time.perf_counter_ns() - start, result


class Worker:
    def __init__(self, store: Any) -> None:
        self.store, self.turn, self.pushes = store, 0, [0] * BATCHES
        self.dense: dict[str, tuple[Tensor, Tensor]] = {}
        self.steps: dict[str, int] = {}
        store.init_table("table", WIDTH)
        for ids in torch.arange(BATCH * BATCHES).split(BATCH):
            store.pull_rows("table", ids.clone(), torch.empty(BATCH, WIDTH))
        self.ids = [ids.clone() for ids in torch.randperm(BATCH * BATCHES).split(BATCH)]

    def push_pull(self, key: str, count: int) -> tuple[int, int]:
        if key not in self.dense:
            self.dense[key] = torch.zeros(int(key) // 4), torch.ones(int(key) // 4)
            self.store.init(key, self.dense[key][0])
        self.steps[key] = self.steps.get(key, 0) + 2 * count
        took, value = warm_and_time(count, functools.partial(self.store.push_pull, key, *self.dense[key]))
        return took, int((value != -self.steps[key]).sum())

    def rows(self, operation: str, count: int) -> tuple[int, int]:
        rows, method = torch.ones(BATCH, WIDTH), getattr(self.store, operation)

        def call() -> None:
            self.turn = (self.turn + 1) % BATCHES
            self.pushes[self.turn] += operation == "push_rows"
            method("table", self.ids[self.turn], rows)

        took, _ = warm_and_time(count, call)
        return took, int((self.store.pull_rows("table", self.ids[self.turn], rows) != -self.pushes[self.turn]).sum())

    def serve(self) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(ORDERS)
            for line in connection.makefile():
                name, size, count, _ = line.split()
                took, wrong = self.push_pull(size, int(count)) if name == "push_pull" else self.rows(name, int(count))
                connection.sendall(f"{took} {took} {wrong}\n".encode())


if ROLE == "tutti":
    from tutti.kvstore import Optimizer, Store

    with Store(optimizer=Optimizer("sgd", 1)) as store:
        Worker(store).serve()
else:
    warnings.simplefilter("ignore")  # of deprecation
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{FOLDER}/store")
    rpc.init_rpc(ROLE, rank=int(ROLE == "rpc-server"), world_size=2, rpc_backend_options=options)
    if ROLE == "rpc-worker":
        Worker(RPCStore()).serve()
    rpc.shutdown()
