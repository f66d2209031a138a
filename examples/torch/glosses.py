"""Tells a noun's category, such as animal or food, from its definition in WordNet.

    tutti run -n 2 --servers 1 -- python glosses.py

The words' embeddings are a sparse table in a store, with no vocabulary: a word's id is its hash. The layers above
them are a DDP model. The data is Debian's package wordnet-base.
"""

import argparse
import functools
import hashlib
import itertools
import random
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tutti import kvstore

BATCH = 256  # definitions of one step, over all ranks
WIDTH = 32
CATEGORIES = 45

Example = tuple[str, int]


def load(folder: Path) -> list[Example]:
    text = (folder / "data.noun").read_text(encoding="utf-8-sig", errors="replace")
    examples = [(gloss, int(category)) for category, gloss in re.findall(r"^\d{8} (\d\d) n [^|]*\|(.*)", text, re.M)]
    random.Random(0).shuffle(examples)
    return examples


@functools.cache
def word_id(word: str) -> int:
    return int.from_bytes(hashlib.blake2b(word.encode(), digest_size=8).digest(), "little", signed=True)


def encode(examples: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns this rank's share: the ids of all words, where each definition begins, and the categories."""
    share = examples[dist.get_rank() :: dist.get_world_size()]
    bags = [[word_id(word) for word in re.findall(r"\w+", gloss.lower())] for gloss, _ in share]
    offsets = torch.tensor([0, *itertools.accumulate(map(len, bags))][:-1])
    return torch.tensor([*itertools.chain(*bags)]), offsets, torch.tensor([category for _, category in share])


def train(bag: nn.Module, network: nn.Module, examples: list[Example], steps: int) -> None:
    optimizer, draws = torch.optim.Adam(network.parameters(), lr=3e-3), random.Random(1)
    for _ in range(steps):
        ids, offsets, categories = encode(draws.choices(examples, k=BATCH))
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(bag(ids, offsets)), categories).backward()  # this also steps the table
        optimizer.step()


@torch.no_grad()
def accuracy(bag: nn.Module, network: nn.Module, examples: list[Example]) -> float:
    ids, offsets, categories = encode(examples)
    right = (network(bag(ids, offsets)).argmax(1) == categories).sum()
    dist.all_reduce(right)
    return int(right) / len(examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/wordnet"))
    args = parser.parse_args()
    try:
        examples = load(args.data)
    except OSError as error:
        sys.exit(f"{error}; install wordnet-base, or name its folder with --data")
    if len(examples) < 10 * BATCH:
        sys.exit(f"{args.data / 'data.noun'} has only {len(examples)} definitions")
    test, training = examples[: len(examples) // 10], examples[len(examples) // 10 :]

    dist.init_process_group("tutti")
    torch.manual_seed(0)
    network = DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, CATEGORIES)))
    with kvstore.Store(optimizer=kvstore.Optimizer("row-adagrad", 0.2)) as store:
        bag = kvstore.EmbeddingBag(store, "words", WIDTH, normal=0.05)
        train(bag, network, training, args.steps)
        score, rows = accuracy(bag, network, test), store.stats("words").rows
    if dist.get_rank() == 0:
        print(f"{args.steps} steps, {rows} words, test accuracy {score:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
