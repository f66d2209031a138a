"""The frameworks that people train with, and a real language model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import PATIENCE

HERE = Path(__file__).parent
ROOT = HERE.parents[2]

# Ray tries addresses by itself, and leaves processes and files. So a job has its own network, processes and /tmp/ray.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
ISOLATED += ['PATH=$PATH:/usr/sbin ip link set lo up; mount -t tmpfs none /dev/shm; RAY_TMPDIR=/dev/shm "$@"', "sh"]

RUN = ["tutti", "run", "-n", "2"]


def run(command, folder, **variables):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 2 * PATIENCE}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize(
    ("framework", "launcher", "checks"),
    [
        ("accelerate", [*RUN, "--gloo", "--"], 2),
        ("trainer", [*RUN, "--gloo", "--"], 2),
        ("lightning", [], 2),
        ("deepspeed", [*RUN, "--"], 6),
        ("ray", [], 2),
    ],
)
def test_framework(framework, launcher, checks, tmp_path):
    command = [*ISOLATED, *launcher, sys.executable, HERE / "frameworks.py", framework]
    output = run(command, tmp_path, VERDICTS=str(tmp_path / "verdicts"), TORCHINDUCTOR_COMPILE_THREADS="1")
    assert (tmp_path / "verdicts").read_text() == checks * "right\n", output


def test_fine_tuning(tmp_path):
    fetch = "from transformers import pipeline; pipeline('text-generation', 'distilbert/distilgpt2')"
    run([sys.executable, "-c", fetch], tmp_path)
    example = [ROOT / "examples/torch/finetune.py", "--way", "fsdp", "--steps", "6", "--save", "tuned"]
    text = sorted(ROOT.glob("docs/*/*.md"))
    output = run([*ISOLATED, *RUN, "--", sys.executable, *example, *text], tmp_path, HF_HUB_OFFLINE="1")
    before, after = map(float, re.findall(r"held-out loss ([\d.]+)", output))
    assert after < before - 0.1 and (tmp_path / "tuned/model.safetensors").stat().st_size > 300e6, output
