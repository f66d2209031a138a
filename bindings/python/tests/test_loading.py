"""How the package finds, or compiles, its libraries for the PyTorch that is running."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import PATIENCE

import tutti

PROGRAM = """
import torch, torch.distributed as dist
dist.init_process_group("tutti")
dist.all_reduce(x := torch.ones(1))
print("sum", x.item())
"""


def run(folder, *options, **variables):
    command = ["tutti", "run", "-n", "2", *options, "--", sys.executable, "-c", PROGRAM]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE
    )
    return done.stdout + done.stderr


def test_pytorch_starts_on_tuttis_nccl(tmp_path):
    assert torch.distributed.is_nccl_available()
    assert run(tmp_path, "--nccl", LD_BIND_NOW="1").count("sum 2.0") == 2


@pytest.fixture
def unloadable(tmp_path):
    """Returns a folder with a copy of the package, none of whose builds loads."""
    copy = shutil.copytree(Path(tutti.__file__).parent, tmp_path / "tutti")
    for build in copy.glob("lib/torch/*.so"):
        build.write_bytes(b"not a library")
    return tmp_path


@pytest.mark.parametrize(
    ("compiler", "text"), [("no-such-c++", "there is no no-such-c++; install g++"), ("false", "and false has failed")]
)
def test_a_compiler_that_is_missing_or_fails_is_named(unloadable, compiler, text):
    assert text in run(unloadable, CXX=compiler, XDG_CACHE_HOME=str(unloadable))
    assert list(unloadable.glob("tutti/torch/*.so")) == []
