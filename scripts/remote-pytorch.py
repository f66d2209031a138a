#!/usr/bin/env python3
"""Runs PyTorch on this host's GPU and through a GPU server, and compares the results, or else the times.

    remote-pytorch.py [-j JOBS] [CASE...]
    remote-pytorch.py --times [MODEL...]

It needs tutti's wheel, transformers, torchvision, pytorch-lightning and pytest.
"""

import argparse
import contextlib
import functools
import importlib
import json
import math
import os
import queue
import secrets
import socket
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any

import pytest

Step = Callable[[], float]

TUTTI = [sys.executable, "-m", "tutti"]
CASES: dict[str, Callable[[], list[float]]] = {}
RANKS = {"ddp_tutti": 2, "ddp_nccl": 2, "fsdp": 4, "fsdp_tp": 8, "pipeline": 4, "lightning": 4, "collective": 2}


def case(fn: Callable[[], list[float]]) -> Callable[[], list[float]]:
    CASES[fn.__name__] = fn
    return fn


def trainer(model: Any, loss_of: Callable[[], Any], rate: float) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)

    def step() -> float:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def train(model: Any, loss_of: Callable[[], Any]) -> list[float]:
    step = trainer(model, loss_of, 1e-3)
    return [step() for _ in range(6)]


def language_model(kind: str, **sizes: int) -> Callable[[], Any]:
    """Imports a model's code, and returns a function that makes it."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    return functools.partial(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)


def on_text(kind: str, **sizes: int) -> Callable[[], Step]:
    make = language_model(kind, **sizes)

    def start() -> Step:
        with torch.device("cuda"):
            model, tokens = make(), torch.randint(1000, (8, 512))
        return trainer(model, lambda: model(tokens, labels=tokens).loss, 1e-4)

    return start


def on_images(name: str, batch: int) -> Callable[[], Step]:
    import torchvision

    def start() -> Step:
        with torch.device("cuda"):
            model, x = torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224)
            y = torch.randint(1000, (batch,))
        return trainer(model, lambda: torch.nn.functional.cross_entropy(model(x), y), 1e-4)

    return start


# Each imports what it needs, and returns a function that makes the first use of the GPU.
MODELS: dict[str, Callable[[], Callable[[], Step]]] = {
    "gpt2": lambda: on_text("gpt2"),
    "resnet50": lambda: on_images("resnet50", 64),
    "llama": lambda: on_text("llama", hidden_size=1024, intermediate_size=2816, num_hidden_layers=4),
    "convnext": lambda: on_images("convnext_tiny", 32),
}


def losses_of(name: str) -> list[float]:
    step = MODELS[name]()()
    return [step() for _ in range(15)]


CASES.update({name: functools.partial(losses_of, name) for name in MODELS})


@case
def generate() -> list[float]:
    with torch.device("cuda"):
        model, prompt = language_model("gpt2", n_layer=2)().eval(), torch.randint(1000, (2, 8))
    return [float(token) for token in model.generate(prompt, max_new_tokens=16, do_sample=True).flatten()]


@case
def products() -> list[float]:
    results = []
    for dtype in torch.bfloat16, torch.half, torch.float, torch.double, torch.cfloat, torch.cdouble:
        a = torch.randn(16, 64, 64, dtype=dtype, device="cuda") / 8
        m, v = a[0], a[1, 0]
        results += [m @ m.T, a @ a, m @ v, v @ v, torch.vdot(v, v), torch.addmm(v, m, m), torch.addmm(m, m, m, beta=2)]
        if dtype.itemsize > 2:
            results += [torch.linalg.solve_triangular(x, x, upper=True, unitriangular=True) for x in (m, a)]
    eight, one = torch.randn(64, 64, device="cuda").to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    results.append(torch._scaled_mm(eight, eight.T, one, one, out_dtype=torch.bfloat16))
    return [float(r.cpu().to(torch.cdouble).abs().sum()) for r in results]


@case
def clusters() -> list[float]:
    """CUTLASS's kernel for scales by row takes tensor maps, and runs in clusters."""
    a, scales = torch.randn(2048, 2048, device="cuda").to(torch.float8_e4m3fn), torch.rand(2048, 1, device="cuda")
    groups, ends = a.bfloat16().reshape(4, 512, 2048), torch.tensor([512, 1024, 1536, 2048], dtype=torch.int32).cuda()
    scaled = torch._scaled_mm(a, a.T, scales, scales.T, out_dtype=torch.bfloat16)
    return [float(r.float().abs().sum()) for r in (scaled, torch._grouped_mm(a.bfloat16(), groups.mT, ends))]


@case
def layers() -> list[float]:
    torch.backends.cudnn.benchmark = True
    nn, results = torch.nn, []
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ConvTranspose2d(16, 8, 3)).cuda()
    for layout in torch.contiguous_format, torch.channels_last:
        x = torch.randn(4, 8, 32, 32, device="cuda").to(memory_format=layout).requires_grad_()
        model.train()(x).square().sum().backward()
        results += [x.grad, model.eval()(x)]
    q = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
        nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.3).square().sum().backward()
    return [
        float(r.detach().float().abs().sum()) for r in (*results, q.grad, torch.erfinv(torch.rand(99, device="cuda")))
    ]


@case
def recurrent() -> list[float]:
    """Also the spatial transformers, which like these layers use cuDNN's older interface."""
    nn, x, results = torch.nn, torch.randn(9, 4, 16, device="cuda", requires_grad=True), []
    packed = nn.utils.rnn.pack_padded_sequence(x, [9, 7, 7, 2])
    for layer in (
        nn.LSTM(16, 32, 2, dropout=0.3, bidirectional=True),
        nn.GRU(16, 8, bias=False),
        nn.LSTM(16, 8, proj_size=4),
    ):
        for y in layer.cuda()(x)[0], layer(x)[0], layer(packed)[0].data:
            results += [y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()], retain_graph=True)]
    theta = torch.randn(1, 2, 3, device="cuda", requires_grad=True)
    y = nn.functional.grid_sample(x[None], nn.functional.affine_grid(theta, [1, 9, 8, 8], True), align_corners=True)
    results += [y, *torch.autograd.grad(y.square().sum(), [x, theta])]
    return [float(r.detach().abs().sum()) for r in results]


@case
def compiled() -> list[float]:
    nn, x = torch.nn, torch.randn(64, 256, device="cuda")
    model = torch.compile(nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)).cuda())
    return train(model, lambda: (model(x) - x).square().mean())


@case
def graph() -> list[float]:
    nn, x, losses = torch.nn, torch.randn(8, 8, 16, 16, device="cuda"), []
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 14 * 14, 16)).cuda()
    optimizer, captured = torch.optim.SGD(model.parameters(), 1e-3), torch.cuda.CUDAGraph()

    def step() -> Any:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(captured, stream=side):
        loss = step()
    for _ in range(4):
        captured.replay()
        losses.append(loss.item())
    return losses


@case
def loader() -> list[float]:
    data = torch.utils.data.TensorDataset(torch.randn(256, 1024))
    batches = torch.utils.data.DataLoader(data, 32, num_workers=2, pin_memory=True)
    return [float(x.cuda(non_blocking=True).abs().sum()) for (x,) in batches]


@case
def refusals() -> list[float]:
    """What a remote GPU cannot do is an exception, after which the program goes on."""
    a = torch.randn(64, 64, device="cuda")
    for refused in (
        lambda: torch.fft.fft(a),
        lambda: torch.linalg.svd(a),
        lambda: a.to_sparse_csr() @ a,
    ):
        with pytest.raises(RuntimeError) if "TUTTI_GPU" in os.environ else contextlib.nullcontext():
            refused()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 42, device="cuda")
    with torch.profiler.profile():
        return [float((a @ a).abs().sum())]


@case
def messages() -> list[float]:
    """A kernel's printf and its failed assertion reach the program's own output."""
    source = '__global__ void say(int n) { printf("said %d\\n", n); }'
    program = f"""import torch
x = torch.ones(1, device="cuda")
torch.cuda._compile_kernel({source!r}, "say")(args=[42])
torch.cuda.synchronize()
x[torch.tensor([5], device="cuda")].item()"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "said 42" in done.stdout and "index out of bounds" in done.stderr, (done.stdout, done.stderr)
    return [done.returncode]


def data_parallel(backend: str, wrap: Callable[[Any], Any], together: int = 1) -> list[float]:
    """The mean loss of the ranks, each on a device of its own; or that of one process with the whole batch."""
    nn, dist = torch.nn, torch.distributed
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.cuda.set_device(rank)
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).cuda()
    x = torch.randn(64, 256).chunk(max(size // together, 1))[rank // together].cuda()
    if size > 1:
        dist.init_process_group(backend)
        model = wrap(model)
    losses = torch.tensor(train(model, lambda: (model(x) - x).square().mean()), device="cuda")
    if size > 1:
        dist.all_reduce(losses)
        dist.destroy_process_group()
    return [float(loss) / size for loss in losses]


@case
def ddp_tutti() -> list[float]:
    return data_parallel("tutti", torch.nn.parallel.DistributedDataParallel)


@case
def ddp_nccl() -> list[float]:
    return data_parallel("nccl", torch.nn.parallel.DistributedDataParallel)


@case
def fsdp() -> list[float]:
    from torch.distributed.fsdp import fully_shard

    return data_parallel("nccl", fully_shard)


@case
def torchrun() -> list[float]:
    return ddp_nccl()


@case
def torchrun_local() -> list[float]:
    return ddp_tutti()


@case
def lightning() -> list[float]:
    import pytorch_lightning

    class Model(pytorch_lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(64, 64)

        def training_step(self, x: Any) -> Any:
            return (self.layer(x) - x).square().mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 3)

    size, model, x = int(os.environ.get("WORLD_SIZE", 1)), Model(), torch.randn(256, 64)
    fit = pytorch_lightning.Trainer(accelerator="gpu", devices=size, max_epochs=8, barebones=True).fit
    fit(model, torch.utils.data.DataLoader(x, len(x) // size))
    return [float(model.cpu().training_step(x).detach())]


@case
def fsdp_tp() -> list[float]:
    """Four replicas, each of two ranks, which all have the whole batch."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    def wrap(model: Any) -> Any:
        mesh = torch.distributed.init_device_mesh("cuda", (4, 2), mesh_dim_names=("data", "tensor"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return fully_shard(parallel.parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])

    return data_parallel("tutti", wrap, together=2)


@case
def pipeline() -> list[float]:
    from torch.distributed import pipelining

    nn, dist, mse = torch.nn, torch.distributed, torch.nn.functional.mse_loss
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.cuda.set_device(rank)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4))).cuda()
    x, norms = torch.randn(32, 64).cuda(), torch.zeros(4, device="cuda")
    if size == 1:
        mse(model(x), x).backward()
    else:
        dist.init_process_group("tutti")
        stage = pipelining.PipelineStage(model[rank], rank, size, x.device)
        pipelining.ScheduleGPipe(stage, 4, mse).step(*[x][: rank == 0], target=x)
    for i in range(4) if size == 1 else [rank]:
        norms[i] = model[i][0].weight.grad.norm()
    if size > 1:
        dist.all_reduce(norms)
        dist.destroy_process_group()
    return [float(norm) for norm in norms]


def collective() -> list[float]:
    """The microseconds of a kernel, an all-reduce of 1 MiB and a kernel with each backend, and of the kernels alone."""
    dist, rank, medians = torch.distributed, int(os.environ["RANK"]), []
    torch.cuda.set_device(rank)
    dist.init_process_group("tutti")
    for group in dist.group.WORLD, dist.new_group(backend="nccl"), None:
        x, times = torch.zeros(1 << 18, device="cuda"), []
        for _ in range(21):
            start = time.perf_counter()
            for _ in range(200):
                x.add_(2 * rank if group else 1)
                if group:
                    dist.all_reduce(x, dist.ReduceOp.AVG, group)
                x.sub_(1)
            assert not x.any()
            times.append((time.perf_counter() - start) / 200)
        medians.append(1e6 * statistics.median(times))
    dist.destroy_process_group()
    return medians


def obey(name: str) -> None:
    """Trains a model as a Runner asks."""
    step = functools.cache(MODELS[name]())

    def seconds() -> float:
        began = time.perf_counter()
        step()()
        return time.perf_counter() - began

    def waits() -> int:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            step()()
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(w.message) for w in caught)

    def failure() -> float:
        began = time.perf_counter()
        with pytest.raises(RuntimeError):
            step()()
        return time.perf_counter() - began

    importlib.import_module("torch._dynamo")  # as the optimizer would during the first step

    for line in sys.stdin:
        measure = {"ready": int, "seconds": seconds, "waits": waits, "failure": failure}[line.split()[0]]
        report([measure() for _ in range(int(line.split()[1]))])


def report(values: list[float]) -> None:
    with open("/proc/self/maps") as maps:
        drivers = {line.split()[-1] for line in maps if "/libcuda.so" in line}
    assert "TUTTI_GPU" not in os.environ or all("/remote/" in path for path in drivers), drivers
    print("result", json.dumps(values), flush=True)


def read_report(lines: Any) -> Any:
    found = (line.partition("result ")[2] for line in lines if "result " in line)
    return json.JSONDecoder().raw_decode(next(found, "null"))[0]


class Relay:
    """Its address leads to a server, and it adds delay seconds to each round trip."""

    def __init__(self, server: str, delay: float) -> None:
        host, _, port = server.rpartition(":")
        listener = socket.create_server((host, 0))
        self.address, self.delay = f"{host}:{listener.getsockname()[1]}", delay
        Thread(target=self.accept, args=(listener, (host, int(port))), daemon=True).start()

    def accept(self, listener: socket.socket, server: tuple[str, int]) -> None:
        while True:
            near, far = listener.accept()[0], socket.create_connection(server)
            for ends in (near, far), (far, near):
                Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        pieces: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def deliver() -> None:
            with contextlib.suppress(OSError):
                while (piece := pieces.get())[1]:
                    if (left := piece[0] - time.perf_counter()) > 0:
                        time.sleep(left)
                    sink.sendall(piece[1])
                sink.shutdown(socket.SHUT_WR)

        Thread(target=deliver, daemon=True).start()
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                pieces.put((time.perf_counter() + self.delay / 2, data))
        pieces.put((0, b""))


@contextlib.contextmanager
def serve() -> Iterator[tuple[str, "subprocess.Popen[str]"]]:
    command = [*TUTTI, "gpu", "serve", "--listen", "127.0.0.1:0", "--jobs", "32"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[2], server
        finally:
            server.terminate()


def client_of(address: str) -> list[str]:
    return ["env", "CUDA_VISIBLE_DEVICES=", *TUTTI, "run", "--gpu", address, "--"]


def launcher_of(name: str, address: str) -> list[str]:
    if name in RANKS:
        return [*TUTTI, "run", "-n", str(RANKS[name]), "--gpu", "local", "--"]
    if not name.startswith("torchrun"):
        return client_of(address)
    outer = [*TUTTI, "run", "--gpu", "local", "--"] if name == "torchrun_local" else client_of(address)
    options = ["--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    return [*outer, sys.executable, "-m", "torch.distributed.run", *options]


def play(name: str, launcher: list[str], seconds: float) -> Any:
    command = ["timeout", "-k", "2", str(seconds), *launcher, sys.executable, __file__, "--play", name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return read_report(done.stdout.splitlines())
    print(f"{name}: {launcher} has ended with {done.returncode}", flush=True)
    print(done.stdout[-2000:] + done.stderr[-5000:], flush=True)
    return None


def judge(name: str, local: Any, remote: Any) -> bool:
    if not local or not remote:
        return False
    pairs = list(zip(local, remote, strict=True))
    right, off = (
        all(math.isclose(a, b, rel_tol=0.01) for a, b in pairs),
        max(abs(a - b) / max(abs(a), 1e-9) for a, b in pairs),
    )
    print(f"{name}: {'ok' if right else pairs}, off by {off:.1e}", flush=True)
    return right


def compare(names: list[str], jobs: int, seconds: float) -> bool:
    with serve() as (address, _), ThreadPoolExecutor(jobs) as pool:
        runs = [(n, *(pool.submit(play, n, way, seconds) for way in ([], launcher_of(n, address)))) for n in names]
        return sum(not judge(name, local.result(), remote.result()) for name, local, remote in runs) == 0


class Runner(subprocess.Popen[str]):
    """A process that trains a model, and does nothing until it is asked."""

    def __init__(self, name: str, launcher: list[str]) -> None:
        command = [*launcher, sys.executable, __file__, "--times", "--play", name]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, what: str, count: int = 1) -> Any:
        print(what, count, file=self.stdin, flush=True)
        return read_report(self.stdout)


def time_model(name: str, relay: Relay, runners: list[Runner]) -> None:
    """The runners take turns. The far one is first, and so finds no cache filled."""
    first, steps = [r.ask("seconds")[0] for r in runners], [[] for _ in runners]
    for _ in range(16):
        for r, times in zip(runners, steps, strict=True):
            times += r.ask("seconds", 6)[1:]
    medians = [statistics.median(times) for times in steps]
    for way, start, step in zip(("1 ms added", "loopback", "local"), first, medians, strict=True):
        print(f"{name}, {way}: first step {start:.1f} s, then {1e3 * step:.1f} ms ({step / medians[-1]:.3f})")
    delay, relay.delay = relay.delay, 0.3
    trips, relay.delay = (runners[0].ask("seconds")[0] - medians[0]) / relay.delay, delay
    print(f"{name}: a step waits {runners[-1].ask('waits')[0]} times, and takes {trips:.1f} round trips", flush=True)


def measure(names: list[str], seconds: float) -> None:
    os.environ["TUTTI_TIMEOUT"] = "5s"
    with serve() as (address, server), contextlib.ExitStack() as running:
        relays, runners = {name: Relay(address, 0.001) for name in names}, {}
        for name, relay in relays.items():
            runners[name] = [
                running.enter_context(Runner(name, way)) for way in (client_of(relay.address), client_of(address), [])
            ]
        for name in names:
            for r in runners[name]:
                r.ask("ready")
        for name in names:
            time_model(name, relays[name], runners[name])
        relays[names[0]].delay = 3600
        silent = runners[names[0]][0].ask("failure")[0]
        server.kill()
        killed = runners[names[0]][1].ask("failure")[0]
        print(f"TUTTI_TIMEOUT=5s: an exception {silent:.2f} s after silence, {killed:.2f} s after a kill")
    tutti, nccl, alone = play("collective", launcher_of("collective", address), seconds)
    print(f"1 MiB between two kernels: tutti {tutti:.0f} µs, nccl {nccl:.0f} µs, the kernels alone {alone:.0f} µs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("-j", type=int, default=1, help="processes at a time")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each")
    parser.add_argument("--times", action="store_true", help="time the models, a collective and the loss of the server")
    parser.add_argument("--play", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    known = list(MODELS if arguments.times else CASES)
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"{', '.join(unknown)} is none of {', '.join(known)}")
    if arguments.play:
        import torch

        torch.manual_seed(1)
        obey(arguments.play) if arguments.times else report({**CASES, "collective": collective}[arguments.play]())
        sys.exit()
    os.environ["TUTTI_GPU_TOKEN"] = secrets.token_hex()
    if arguments.times:
        measure(arguments.cases or known, arguments.seconds)
    else:
        sys.exit(not compare(arguments.cases or known, arguments.j, arguments.seconds))
