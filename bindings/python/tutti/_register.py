"""The entry point through which ``import torch`` learns of the backend. It loads nothing else."""

import os
from typing import Any


def register() -> None:
    """Tells PyTorch of the backend "tutti". ``import torch`` does that, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0."""
    import torch.distributed as dist

    if not dist.is_available() or "TUTTI" in dist.Backend._plugins:
        return
    dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])
    if os.environ.get("TUTTI_GLOO") == "1":
        from ._torch.gloo import replace_gloo

        replace_gloo()
    if "TUTTI_STORE_PORT" in os.environ and os.environ.get("TORCHELASTIC_RUN_ID", "").startswith("tutti-run"):
        from ._torch.ownport import allow_own_ports

        allow_own_ports(int(os.environ["TUTTI_STORE_PORT"]))


def _create(options: Any, backend_options: object) -> Any:
    from ._torch.group import create

    return create(options)
