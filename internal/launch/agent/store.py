"""Serves PyTorch's store for tutti run, at the host and port in the arguments. An empty host is all addresses."""

import sys

sys.path = [folder for folder in sys.path if folder]  # the user's own random.py is not meant

import importlib.util  # noqa: E402
import os  # noqa: E402
import signal  # noqa: E402
import socket  # noqa: E402
import time  # noqa: E402
from importlib.metadata import distributions  # noqa: E402

agent = os.getppid()

# Slurm signals every process of a job, and ranks that save their state may still need the store.
for ignored in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(ignored, signal.SIG_IGN)

# Before 2.1, a store cannot be given its socket.
if not importlib.util.find_spec("torch") or any(d.version.startswith(("1.", "2.0.")) for d in distributions(name="torch")):
    sys.exit()

# Listening before the import lets early ranks wait in the queue, and not in their back-off.
host, port = sys.argv[1], int(sys.argv[2])
both = not host and socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
try:
    listener = socket.create_server((host, port), family=family, backlog=65535, dualstack_ipv6=both)
except OSError as error:
    sys.exit(f"PyTorch's store cannot listen at MASTER_PORT: {error}")

print("listening", flush=True)
os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the agent reads to the end

try:
    from torch.distributed import TCPStore
except (ImportError, OSError):
    sys.exit()  # a rank that needs PyTorch fails in the same way, and says so

store = TCPStore(host or "localhost", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
while os.getppid() == agent:  # the agent kills this process, where the system lets it
    time.sleep(1)
