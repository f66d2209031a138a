"""Trains a small network on Fashion-MNIST, with DDP or with FSDP2.

    tutti run -n 2 -- python fashion.py ddp
    torchrun --nproc-per-node 2 fashion.py fsdp

Nothing here is tutti's but the name of the backend. The data is Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

BATCH = 128  # images of one step, over all ranks


def load(folder: Path, part: str, device: torch.device) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header).to(device)

    return read("images-idx3", 16).view(-1, 28 * 28), read("labels-idx1", 8).long()


def network(device: torch.device) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)


def build(way: str, device: torch.device) -> nn.Module:
    model = network(device)
    if way == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    draws = torch.Generator().manual_seed(1)  # all ranks draw the same batch, and each takes its share
    for _ in range(steps):
        batch = torch.randint(len(images), (BATCH,), generator=draws)[dist.get_rank() :: dist.get_world_size()]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch] / 255), labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    share = slice(dist.get_rank(), None, dist.get_world_size())
    right = (model(images[share] / 255).argmax(1) == labels[share]).sum()
    dist.all_reduce(right)
    return int(right) / len(labels)


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("way", choices=["ddp", "fsdp"])
    parser.add_argument("--backend", default="tutti")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    device = choose_device()
    try:
        training, test = load(args.data, "train", device), load(args.data, "t10k", device)
    except OSError as error:
        sys.exit(f"{error}; install dataset-fashion-mnist, or name its folder with --data")
    model = build(args.way, device)
    start = time.perf_counter()
    train(model, *training, args.steps)
    score = accuracy(model, *test)
    if dist.get_rank() == 0:
        print(f"{args.steps} steps in {time.perf_counter() - start:.1f} s on {device.type}, test accuracy {score:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
