#!/usr/bin/env python3
"""Runs PyTorch on this host's GPU and through a GPU server, and compares the results.

    remote-pytorch.py [-j JOBS] [--delay SECONDS] [CASE...]

It needs tutti's wheel, transformers, torchvision and pytest.
"""

import argparse
import contextlib
import fcntl
import json
import math
import os
import queue
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Any

import pytest

TUTTI = [sys.executable, "-m", "tutti"]
CASES: dict[str, Callable[[], list[float]]] = {}
RANKS = {"ddp_tutti": 2, "ddp_nccl": 2, "fsdp": 4, "fsdp_tp": 8, "pipeline": 4}
times: list[float] = []


def case(fn: Callable[[], list[float]]) -> Callable[[], list[float]]:
    CASES[fn.__name__] = fn
    return fn


def train(model: Any, loss_of: Callable[[], Any], timed: bool = False) -> list[float]:
    """Processes that are timed take turns."""
    steps, rate = (15, 1e-4) if timed else (6, 1e-3)
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate, fused=True), []
    with open(__file__) as turn:
        if timed:
            fcntl.flock(turn, fcntl.LOCK_EX)
        for _ in range(steps):
            start = time.perf_counter()
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if timed:
                times.append(time.perf_counter() - start)
    return losses


def language_model(kind: str, **sizes: int) -> Any:
    import transformers

    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def train_on_text(model: Any) -> list[float]:
    tokens = torch.randint(1000, (8, 512), device="cuda")
    return train(model, lambda: model(tokens, labels=tokens).loss, timed=True)


def train_on_images(name: str, batch: int) -> list[float]:
    import torchvision

    with torch.device("cuda"):
        model, x, y = torchvision.models.get_model(name), torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    return train(model, lambda: torch.nn.functional.cross_entropy(model(x), y), timed=True)


@case
def gpt2() -> list[float]:
    return train_on_text(language_model("gpt2"))


@case
def llama() -> list[float]:
    return train_on_text(language_model("llama", hidden_size=1024, intermediate_size=2816, num_hidden_layers=4))


@case
def resnet50() -> list[float]:
    return train_on_images("resnet50", 64)


@case
def convnext() -> list[float]:
    return train_on_images("convnext_tiny", 32)


@case
def generate() -> list[float]:
    model, prompt = language_model("gpt2", n_layer=2).eval(), torch.randint(1000, (2, 8), device="cuda")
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
        lambda: torch.nn.LSTM(64, 8).cuda()(a),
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


def relay(server: str, delay: float) -> str:
    """Returns an address that leads to the server, and adds delay seconds to each round trip."""
    host, _, port = server.rpartition(":")
    listener = socket.create_server((host, 0))

    def carry(source: socket.socket, sink: socket.socket) -> None:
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
                pieces.put((time.perf_counter() + delay / 2, data))
        pieces.put((0, b""))

    def accept() -> None:
        while True:
            near, far = listener.accept()[0], socket.create_connection((host, int(port)))
            for ends in (near, far), (far, near):
                Thread(target=carry, args=ends, daemon=True).start()

    Thread(target=accept, daemon=True).start()
    return f"{host}:{listener.getsockname()[1]}"


def play(name: str, launcher: list[str], seconds: float) -> Any:
    command = ["timeout", "-k", "2", str(seconds), *launcher, sys.executable, __file__, "--play", name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    for line in done.stdout.splitlines():
        if "result " in line and done.returncode == 0:
            return json.JSONDecoder().raw_decode(line.partition("result ")[2])[0]
    print(
        f"{name}: {launcher} has ended with {done.returncode}\n{done.stdout[-2000:]}{done.stderr[-5000:]}", flush=True
    )
    return None


def judge(name: str, local: Any, remote: Any) -> bool:
    if not local or not remote:
        return False
    pairs = list(zip(local["values"], remote["values"], strict=True))
    right = all(math.isclose(a, b, rel_tol=0.01) for a, b in pairs)
    line = f"{name}: {'ok' if right else pairs}, off by {max(abs(a - b) / max(abs(a), 1e-9) for a, b in pairs):.1e}"
    for side, result in ("local", local), ("remote", remote):
        if steps := result["times"]:
            line += f"; {side} first step {steps[0]:.2f} s, median {1e3 * sorted(steps)[len(steps) // 2]:.1f} ms"
    print(line, flush=True)
    return right


def compare(names: list[str], jobs: int, seconds: float, delay: float) -> bool:
    os.environ["TUTTI_GPU_TOKEN"] = secrets.token_hex()
    serve = [*TUTTI, "gpu", "serve", "--listen", "127.0.0.1:0", "--jobs", "32"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(jobs) as pool:
        try:
            assert server.stdout
            address = server.stdout.readline().split()[2]
            client = ["env", "CUDA_VISIBLE_DEVICES=", *TUTTI, "run", "--gpu", address, "--"]
            runs = []
            for name in names:
                launcher = [*TUTTI, "run", "-n", str(RANKS[name]), "--gpu", "local", "--"] if name in RANKS else client
                if name == "torchrun":
                    launcher = [*client, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
                    launcher += ["--master-addr=127.0.0.1", "--no-python"]
                local = pool.submit(play, name, [], seconds)
                runs.append((name, local, pool.submit(play, name, launcher, seconds)))
                if delay and launcher is client:
                    far = [*client[:-2], relay(address, delay), "--"]
                    runs.append((f"{name} with the delay", local, pool.submit(play, name, far, seconds)))
            return sum(not judge(name, local.result(), remote.result()) for name, local, remote in runs) == 0
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("-j", type=int, default=1, help="processes at a time")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each")
    parser.add_argument("--delay", type=float, default=0, help="also run with these seconds added to a round trip")
    parser.add_argument("--play", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.play:
        sys.exit(not compare(arguments.cases, arguments.j, arguments.seconds, arguments.delay))
    import torch

    torch.manual_seed(1)
    values = CASES[arguments.play]()
    with open("/proc/self/maps") as maps:
        drivers = {line.split()[-1] for line in maps if "/libcuda.so" in line}
    assert "TUTTI_GPU" not in os.environ or all("/remote/" in path for path in drivers), drivers
    print("result", json.dumps({"values": values, "times": times}), flush=True)
