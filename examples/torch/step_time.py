"""Times a DDP step of a network with 25 million parameters, on the GPU if there is one.

tutti run -n 2 -- python step_time.py tutti gloo
tutti run -n 2 --nccl -- python step_time.py nccl
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def step_time(backend: str, device: torch.device, steps: int) -> tuple[float, float]:
    """Returns the median seconds of a step, and the last loss."""
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(2048, 2048, device=device), nn.ReLU())]
    model = DistributedDataParallel(nn.Sequential(*layers), process_group=dist.new_group(backend=backend))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = torch.rand(16, 2048, device=device) + dist.get_rank()
    times = []
    for _ in range(3 + steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        last = loss.item()  # waits for the GPU
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:]), last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(args.backends[0])
    for backend in args.backends:
        seconds, loss = step_time(backend, device, args.steps)
        if dist.get_rank() == 0:
            print(f"{backend}: {seconds * 1e3:.2f} ms a step on {device.type}, last loss {loss:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
