"""The installed package, under the launchers, in programs that never import it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, ranks

import tutti

EXAMPLES = Path(__file__).parents[3] / "examples/torch"
FASHION = Path("/usr/share/datasets/fashion-mnist")

SPAWNS = """
import sys, torch, torch.distributed as dist

def work(rank, port):
    dist.init_process_group("tutti", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)
    dist.barrier(group := dist.new_group())
    if rank == 0:  # the end of the program must deliver this
        dist.isend(torch.arange(1e6), 1)
    else:
        dist.recv(x := torch.zeros(10**6), 0)
        print("received", x[-1].item())

if __name__ == "__main__":
    assert "libtutti-core" not in open("/proc/self/maps").read()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    torch.multiprocessing.spawn(work, (store.port,), nprocs=2)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE, **options)
    return done.returncode, done.stdout + done.stderr


def test_spawn_writes_no_file(tmp_path):
    (tmp_path / "spawns.py").write_text(SPAWNS)
    (home := tmp_path / "home").mkdir()
    bare = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    status, output = run(sys.executable, tmp_path / "spawns.py", env=bare | {"HOME": str(home)}, cwd=home)
    assert status == 0 and "received 999999" in output, output
    assert list(home.iterdir()) == []


def test_an_uncaught_exception_reaches_the_others():
    program = "import tutti; comm = tutti.join(); 1 / comm.rank; comm.barrier()"
    status, output = run("tutti", "run", "-n", 2, "--keep-going", "--", sys.executable, "-Pc", program)
    assert status == 1 and re.search(r"tutti\.PeerError: .*rank 0 .*ZeroDivisionError", output), output


def test_the_numpy_example_makes_each_call():
    example = EXAMPLES.parent / "numpy/calls.py"
    source = example.read_text()
    assert [name for name in vars(tutti.Comm) if name[0] != "_" and f".{name}(" not in source] == []
    printed = "".join(line + "\n" for line in re.findall(r"# prints (.*)", source))
    assert run("tutti", "run", "-n", 2, "--unmarked", "--", sys.executable, example) == (0, printed)


def test_in_the_place_of_gloo():
    program = """
import os, torch, torch.distributed as dist, tutti
for backend in ("gloo", None, "cpu:gloo"):
    store = dist.PrefixStore(str(backend), next(dist.rendezvous("env://"))[0])
    dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=2)
    assert backend is None or dist.get_backend() == backend
    try:
        dist.all_reduce(torch.ones(1 + dist.get_rank()), group=dist.new_group())
    except tutti.MismatchError:
        print("tutti has noticed")
    dist.barrier()
    dist.destroy_process_group()
"""
    status, output = run("tutti", "run", "-n", 2, "--gloo", "--", sys.executable, "-Pc", program)
    assert status == 0 and output.count("tutti has noticed") == 6, output


def test_a_script_chooses_its_own_port():
    program = """
import os, socket, torch.distributed as dist
given = os.environ["MASTER_PORT"]
dist.init_process_group("tutti")
with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
    ports = [first.getsockname()[1], second.getsockname()[1]]
dist.broadcast_object_list(ports)
dist.destroy_process_group()
for method, port in ("env://", ports[0]), (f"tcp://127.0.0.1:{ports[1]}", given), ("env://", given):
    os.environ["MASTER_PORT"] = str(port)
    dist.init_process_group("tutti", method, rank=int(os.environ["RANK"]), world_size=2)
    dist.barrier()
    dist.destroy_process_group()
"""
    status, output = run("tutti", "run", "-n", 2, "--", sys.executable, "-Pc", program)
    assert status == 0, output


def test_the_command_finds_its_nccl():
    program = "import ctypes; print(ctypes.CDLL(None).ncclGroupStart())"
    assert run("tutti", "run", "--nccl", "--", sys.executable, "-Pc", program) == (0, "0\n")


@ranks(2, backend=None)
def test_init_methods_and_starting_anew(rank, tmp_path):
    host, port = os.environ.pop("TUTTI_ADDR").split(":")
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)
    store = dist.FileStore(str(tmp_path / "store"), 2)
    for backend, options in [
        ("tutti", {"init_method": "env://"}),
        ("tutti", {"store": store, "rank": rank, "world_size": 2}),
        ("cpu:tutti,cuda:tutti", {"store": store, "rank": rank, "world_size": 2}),
    ]:
        dist.init_process_group(backend, **options)
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == 2
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("launcher", "way"),
    [
        (
            [
                "torchrun",
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=127.0.0.1:0",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
            ],
            "ddp",
        ),
        (["tutti", "run", "-n", 2, "--", sys.executable], "fsdp"),
    ],
)
def test_example_learns(launcher, way):
    if not FASHION.exists() and not os.environ.get("CI"):
        pytest.skip("needs Debian's dataset-fashion-mnist")
    status, output = run(*launcher, EXAMPLES / "fashion.py", way, "--steps", 150)
    assert status == 0 and float(re.findall(r"accuracy ([\d.]+)", output)[-1]) > 0.7, output
