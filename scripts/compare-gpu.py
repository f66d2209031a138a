#!/usr/bin/env python3
"""Times tutti, NCCL and Gloo on processes that share one GPU. It needs PyTorch with CUDA.

All three get float32 buffers on the GPU, out of place where their call allows. Calls are queued back to back and
then waited for; a time is the median of three such batches, on the slowest rank. NCCL refuses ranks that share a
GPU, so each poses as a host of its own, and NCCL goes through sockets.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

OPERATIONS = "all_reduce,broadcast,reduce,all_gather,reduce_scatter,alltoall,gather,scatter"
BATCHES = 3
BATCH_SECONDS = 0.02


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tutti", default="tutti", help="the tutti command")
    parser.add_argument("--ranks", default="2,4")
    parser.add_argument("--mib", default="1,256", help="sizes of the larger buffer")
    parser.add_argument("--operations", default=OPERATIONS)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def torch_call(operation, group, count):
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


def time_torch(call, is_right):
    """Returns the microseconds of one call."""
    import torch
    import torch.distributed as dist

    def batch(calls):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        seconds = torch.tensor([(time.perf_counter() - start) / calls])
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    first = batch(1)
    if not is_right():
        sys.exit("a peer's result is wrong")
    calls = max(1, int(BATCH_SECONDS / batch(1))) if first < 0.1 else 1
    return statistics.median(batch(calls) for _ in range(BATCHES)) * 1e6


def run_rank(args):
    os.environ.update(NCCL_HOSTID="rank" + os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    times = {"versions": f"PyTorch {torch.__version__}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"}
    for backend in "nccl", "gloo":
        group = dist.new_group(backend=backend)
        for operation in args.operations.split(","):
            for mib in args.mib.split(","):
                times[f"{backend} {operation} {mib}"] = time_torch(*torch_call(operation, group, int(mib) << 18))
    if dist.get_rank() == 0:
        print(json.dumps(times), flush=True)
    dist.destroy_process_group()


def last_json(*command, **env):
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | env).stdout
    return json.loads(output.splitlines()[-1])


def time_tutti(args, operation, ranks, mib, memory="cuda", **env):
    options = f"-n {ranks} -b {mib}M -e {mib}M --memory {memory} --batches {BATCHES} --batch-time {BATCH_SECONDS}s"
    return last_json(args.tutti, "bench", operation, "--json", *options.split(), **env)["time_us"]


def compare(args, ranks):
    launch = args.tutti, "run", "-n", ranks, "--unmarked", "--"
    peers = last_json(*launch, sys.executable, __file__, *sys.argv[1:], "--as-rank")
    print(f"\n{ranks} processes; {peers['versions']}; microseconds\n")
    print("| operation | MiB | tutti | NCCL | Gloo | times faster than the better |\n" + "| --- " * 6 + "|")
    operations, sizes = args.operations.split(","), args.mib.split(",")
    for operation in operations:
        for mib in sizes:
            ours = time_tutti(args, operation, ranks, mib)
            nccl, gloo = (peers[f"{backend} {operation} {mib}"] for backend in ("nccl", "gloo"))
            ratio = min(nccl, gloo) / ours
            print(f"| {operation} | {mib} | {ours:,.1f} | {nccl:,.0f} | {gloo:,.0f} | {ratio:,.1f} |", flush=True)
    if "all_reduce" in operations:
        gpu, host = (time_tutti(args, "all_reduce", ranks, sizes[-1], m, TUTTI_TRANSPORT="tcp") for m in ("cuda", "go"))
        print(f"\nall_reduce of {sizes[-1]} MiB over TCP: {gpu:,.0f} from the GPU, {host:,.0f} from the host", flush=True)


def main():
    args = parse_arguments()
    if args.as_rank:
        run_rank(args)
    else:
        for ranks in args.ranks.split(","):
            compare(args, ranks)


if __name__ == "__main__":
    main()
