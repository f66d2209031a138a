"""Trains on Fashion-MNIST, and goes on when you kill its ranks.

    tutti run -n 3 --elastic 2 -- python survive.py
    tutti status   # in another terminal; then kill -9 any of its pids

The data is Debian's package dataset-fashion-mnist.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from fashion import choose_device, load, network
from torch import nn

import tutti


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20000)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    args = parser.parse_args()

    device = choose_device()
    images, labels = load(args.data, "train", device)
    net = network(device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, args.steps)
    loader = tutti.ElasticLoader(range(len(images)), batch_size=32)

    run, losses = tutti.Elastic(net, optimizer, scheduler, loader), []
    for step in run.steps(args.steps):
        batch = next(loader)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(run.model(images[batch] / 255), labels[batch])
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
        if (step + 1) % 100 == 0:
            dist.all_reduce(mean := torch.stack(losses).mean(), dist.ReduceOp.AVG)
            losses.clear()
            if run.rank == 0:
                print(f"step {step + 1} loss {mean:.4f} ranks {run.size} pid {os.getpid()}")

    if run.rank == 0:
        images, labels = load(args.data, "t10k", device)
        print(f"test accuracy {net(images / 255).argmax(1).eq(labels).float().mean():.4f}")


if __name__ == "__main__":
    main()
