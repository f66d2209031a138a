"""The entry point through which ``import torch`` learns of the backend. It loads nothing else."""

from typing import Any


def register() -> None:
    """Tells PyTorch of the backend "tutti". ``import torch`` does that, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("tutti", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, backend_options: object) -> Any:
    from ._torch.group import create

    return create(options)
