"""Serves PyTorch's store for tutti run, at the host and port in the arguments. An empty host is all addresses."""

import importlib.util
import os
import signal
import socket
import sys
import time

agent = os.getppid()

# Slurm signals every process of a job, and ranks that save their state may still need the store.
for ignored in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(ignored, signal.SIG_IGN)

if importlib.util.find_spec("torch") is None:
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

from torch.distributed import TCPStore  # noqa: E402

store = TCPStore(host or "localhost", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
while os.getppid() == agent:  # the agent kills this process, where the system lets it
    time.sleep(1)
