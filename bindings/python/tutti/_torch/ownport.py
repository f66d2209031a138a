"""Lets a script under tutti run choose its own port for PyTorch's store."""

import functools
import importlib
import os
from typing import Any


def allow_own_ports(served: int) -> None:
    """PyTorch takes a launcher's store to be at any port that a script names, and would wait there in vain."""
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_where_needed(hostname: str, port: int, *more: Any, **named: Any) -> Any:
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(port == served)
        return create(hostname, port, *more, **named)

    rendezvous._create_c10d_store = create_where_needed
