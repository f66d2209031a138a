"""Fine-tunes a small language model from the Hugging Face hub on text files, with DDP or with FSDP2.

    pip install transformers
    tutti run -n 2 -- python finetune.py ../../docs/*/*.md
    tutti run -n 2 -- python finetune.py --way fsdp --model HuggingFaceTB/SmolLM2-135M-Instruct --save tuned notes.txt

Nothing here is tutti's but the name of the backend.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 64  # tokens of a sample
BATCH = 2  # samples of a rank in one step
HELD_OUT = 2  # batches of each rank


def parallelize(model: Any, way: str, device: torch.device) -> nn.Module:
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:  # the transformer's layers
            fully_shard(module, mesh=mesh)
    sharded: nn.Module = fully_shard(model, mesh=mesh)
    return sharded


def batches(tokens: list[int]) -> Tensor:
    """Returns this rank's, in an order that all ranks share."""
    size = dist.get_world_size()
    count = len(tokens) // (size * BATCH * LENGTH)
    if count <= HELD_OUT:
        sys.exit(f"the text has {len(tokens)} tokens, and {size} ranks need {(HELD_OUT + 1) * size * BATCH * LENGTH}")
    samples = torch.tensor(tokens[: count * size * BATCH * LENGTH]).view(-1, LENGTH)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    return samples[order].view(count, size, BATCH, LENGTH)[:, dist.get_rank()].contiguous()


@torch.no_grad()
def report(model: nn.Module, held_out: Tensor, step: int) -> None:
    model.eval()
    loss = torch.stack([model(batch, labels=batch).loss for batch in held_out]).mean()
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    if dist.get_rank() == 0:
        print(f"step {step}: held-out loss {loss.item():.3f}")
    model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="+", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on the hub, or its folder")
    parser.add_argument("--way", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", type=Path, help="a folder for the result")
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("tutti")
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    data = batches(tokenizer("\n".join(path.read_text() for path in args.text), verbose=False).input_ids).to(device)
    held_out, training = data[:HELD_OUT], data[HELD_OUT:]
    pretrained: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = parallelize(pretrained.to(device), args.way, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    for step in range(args.steps):
        if step % 20 == 0:
            report(model, held_out, step)
        batch = training[step % len(training)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    report(model, held_out, args.steps)

    if args.save:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        pretrained.save_pretrained(args.save, state_dict=weights)  # only rank 0 writes
        if dist.get_rank() == 0:
            tokenizer.save_pretrained(args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
