#!/usr/bin/env python3
"""Measures the GPU's calls, and this processor's kernels.
It needs a GPU and PyTorch.

The comparison times tutti, NCCL and Gloo on processes that share the GPU.
All three get float32 buffers on the GPU, out of place where their call allows. Calls are queued back to back and
then waited for; a time is the median of three such batches, on the slowest rank. NCCL refuses ranks that share a
GPU, so each poses as a host of its own, and NCCL goes through sockets.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

OPERATIONS = "all_reduce,broadcast,reduce,all_gather,reduce_scatter,alltoall,gather,scatter"
MIB = 1, 256  # the sizes of the larger buffer
BATCHES = 3
BATCH_SECONDS = 0.02

Row = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tutti", default=str(Path(__file__).with_name("tutti")), help="the tutti command")
    parser.add_argument("--ranks", default="2,4")
    parser.add_argument("--operations", default=OPERATIONS)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def torch_call(operation: str, group: Any, count: int) -> tuple[Callable[[], Any], Callable[[], bool]]:
    """Returns a function that makes the call, and one that tells whether its first result is right."""
    import torch
    import torch.distributed as dist

    rank, n = dist.get_rank(), dist.get_world_size()
    src = torch.full((count,), rank + 1.0, device="cuda")
    dst = torch.zeros_like(src)
    block, root = count // n, rank == 0
    total, last = n * (n + 1) / 2, count - 1
    call, result, want = {
        "all_reduce": (lambda: dist.all_reduce(src, group=group), src[last], total),
        "broadcast": (lambda: dist.broadcast(src, 0, group=group), src[last], 1),
        "reduce": (lambda: dist.reduce(src, 0, group=group), src[last], total if root else None),
        "all_gather": (lambda: dist.all_gather_into_tensor(dst, src[:block], group=group), dst[last], n),
        "reduce_scatter": (lambda: dist.reduce_scatter_tensor(dst[:block], src, group=group), dst[0], total),
        "alltoall": (lambda: dist.all_to_all_single(dst, src, group=group), dst[last], n),
        "gather": (
            lambda: dist.gather(src[:block], list(dst.chunk(n)) if root else None, 0, group=group),
            dst[last],
            n if root else None,
        ),
        "scatter": (lambda: dist.scatter(dst[:block], list(src.chunk(n)) if root else None, 0, group=group), dst[0], 1),
    }[operation]
    return call, lambda: want is None or result.item() == want


def time_torch(call: Callable[[], Any], is_right: Callable[[], bool]) -> float:
    """Returns the microseconds of one call."""
    import torch
    import torch.distributed as dist

    def batch(calls: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        seconds = torch.tensor([(time.perf_counter() - start) / calls])
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds.item())

    first = batch(1)
    if not is_right():
        sys.exit("a peer's result is wrong")
    calls = max(1, int(BATCH_SECONDS / batch(1))) if first < 0.1 else 1
    return statistics.median(batch(calls) for _ in range(BATCHES)) * 1e6


def run_rank(args: argparse.Namespace) -> None:
    os.environ.update(NCCL_HOSTID="rank" + os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    times: Row = {"versions": f"PyTorch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"}
    for backend in "nccl", "gloo":
        group = dist.new_group(backend=backend)
        for operation in args.operations.split(","):
            for mib in MIB:
                times[f"{backend} {operation} {mib}"] = time_torch(*torch_call(operation, group, mib << 18))
    if dist.get_rank() == 0:
        print(json.dumps(times), flush=True)
    dist.destroy_process_group()


def json_lines(*command: str, **env: str) -> list[Row]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | env).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def bench(args: argparse.Namespace, words: str, **env: str) -> list[Row]:
    """Returns the rows of tutti bench, which fails if a value is wrong."""
    timing = f"--batches {BATCHES} --batch-time {BATCH_SECONDS}s"
    return json_lines(args.tutti, "bench", *words.split(), "--json", *timing.split(), **env)


def print_table(title: str, columns: str, rows: Iterable[Iterable[Any]]) -> None:
    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.{2 if value < 2 else 1 if value < 100 else 0}f}"

    names = columns.split("; ")
    print(f"\n{title}\n")
    for row in names, ["---"] * len(names), *rows:
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)


def measure_host_kernels(args: argparse.Namespace) -> None:
    cases = [(size, "false") for size in (4 << 10, 64 << 10, 1 << 20, 16 << 20)] + [(16 << 20, "true")]
    pattern = f"Sum$/./=({'|'.join(str(size) for size, _ in cases)})$/dsts=1"
    command = [str(Path(args.tutti).with_name("reduce.test")), "-test.run=^$", f"-test.bench={pattern}"]
    output = subprocess.check_output([*command, "-test.benchtime=20ms", "-test.count=5"], text=True)

    def speed(element: str, size: int, non_temporal: str) -> float:
        found = re.findall(rf"/{element}/bytes={size}/dsts=1/stream={non_temporal}.*\s([\d.]+) MB/s", output)
        return statistics.median(map(float, found)) / 1000

    print_table(
        f"Sums on the host, in GB/s, median of 5; {re.findall('cpu: (.*)', output)[0]}",
        "type; 4 KiB; 64 KiB; 1 MiB; 16 MiB; 16 MiB, non-temporal",
        [[element, *(speed(element, *case) for case in cases)] for element in ("float32", "bfloat16", "float16")],
    )


def measure_queue(args: argparse.Namespace) -> None:
    rows = {(r["producers"], r["wait"]): r for r in bench(args, "fifo") if r["slots"] == 512}
    table = [[1, *(f"{rows[1, wait]['time_us']:.2f} µs" for wait in (False, True))]]
    for n in 64, 512:
        table.append([n, *(f"{rows[n, wait]['million_per_s']:.0f} million a second" for wait in (False, True))])
    longest = rows[512, False]
    title = f"The queue; {longest['wrong']} of {longest['triggers']:,} triggers from 512 producers were lost"
    print_table(title, "producers; push; push and wait", table)


def measure_channel(args: argparse.Namespace) -> None:
    rows = {r["bytes"]: r for r in bench(args, "channel")}
    row = [*(rows[size]["time_us"] for size in (0, 1 << 10, 1 << 20, 64 << 20)), rows[64 << 20]["algbw_gbs"]]
    print_table("Channels", "signal and wait, round trip; put with signal, 1 KiB; 1 MiB; 64 MiB; GB/s at 64 MiB", [row])


def measure_collectives(args: argparse.Namespace, ranks: str) -> None:
    launch = args.tutti, "run", "-n", ranks, "--unmarked", "--"
    peers = json_lines(*launch, sys.executable, __file__, *sys.argv[1:], "--as-rank")[-1]
    sizes = f"-n {ranks} -b {MIB[0]}M -e {MIB[1]}M -f {MIB[1] // MIB[0]}"
    ours = {name: bench(args, f"{name} {sizes} --memory cuda") for name in args.operations.split(",")}
    table, margins = [], []
    for name, rows in ours.items():
        table.append([ranks, name])
        for mib, row in zip(MIB, rows, strict=True):
            nccl, gloo = peers[f"nccl {name} {mib}"], peers[f"gloo {name} {mib}"]
            table[-1] += row["time_us"], nccl, gloo
            margins.append(min(nccl, gloo) / row["time_us"])
    title = f"{peers['versions']}; tutti is at least {min(margins):.0f} times faster than the better"
    print_table(title, "processes; operation; tutti, 1 MiB; NCCL; Gloo; tutti, 256 MiB; NCCL; Gloo", table)
    if "all_reduce" not in ours:
        return

    small, large = ours["all_reduce"]
    speed = large["memory_gbs"], f"{large['memory_gbs'] / large['copy_gbs']:.0%}"
    print_table(
        "All-reduce",
        "processes; 1 MiB; 256 MiB; GB/s at 256 MiB; of a plain copy; with own kernels, 1 MiB; 256 MiB",
        [[ranks, small["time_us"], large["time_us"], *speed, small["with_kernels_us"], large["with_kernels_us"]]],
    )
    words = f"all_reduce -n {ranks} -b {MIB[1]}M -e {MIB[1]}M --memory "
    gpu, host = (bench(args, words + memory, TUTTI_TRANSPORT="tcp")[0]["time_us"] for memory in ("cuda", "go"))
    print_table(
        "All-reduce of 256 MiB over TCP",
        "processes; from the GPU; from the host; ratio; Gloo, from the GPU",
        [[ranks, gpu, host, gpu / host, peers[f"gloo all_reduce {MIB[1]}"]]],
    )


def main() -> None:
    args = parse_arguments()
    if args.as_rank:
        run_rank(args)
        return
    start = time.monotonic()
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    print(f"{os.cpu_count()} cores; times are microseconds", flush=True)
    measure_host_kernels(args)
    measure_queue(args)
    measure_channel(args)
    print(f"\n{time.monotonic() - start:.0f} s so far", flush=True)
    for ranks in args.ranks.split(","):
        measure_collectives(args, ranks)
        print(f"\n{time.monotonic() - start:.0f} s so far", flush=True)


if __name__ == "__main__":
    main()
