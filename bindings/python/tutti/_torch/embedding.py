"""A module whose weights are a table in a store."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._errors import RefusedError
from ..kvstore import Store


class EmbeddingBag(nn.Module):
    """Like torch.nn.EmbeddingBag, for any 64-bit ids, with its rows in a table that the store's optimizer trains.

    It has no parameters, so it can sit inside or beside a DDP model. Forward pulls the rows, and backward pushes
    their gradient, which is one step of the optimizer; so in a synchronous store all workers must run it equally
    often. As under DDP, the workers' gradients are averaged. In eval mode it makes no rows and pushes nothing.

    ``table`` goes to Store.init_table. Rows start from the standard normal distribution, as PyTorch's do.

    >>> from tutti.kvstore import EmbeddingBag, Optimizer, Store
    >>> with Store(optimizer=Optimizer("sgd", 1)) as store:
    ...     bag = EmbeddingBag(store, "words", 2, mode="sum", normal=0)
    ...     bag(torch.tensor([[7, 2**62, 7]])).sum().backward()
    ...     bag.eval()(torch.tensor([[7], [8]])).tolist()
    [[-2.0, -2.0], [0.0, 0.0]]
    """

    def __init__(
        self, store: Store, key: str, embedding_dim: int, mode: Literal["sum", "mean", "max"] = "mean", **table: Any
    ) -> None:
        super().__init__()
        if mode not in ("sum", "mean", "max"):
            raise RefusedError(f"tutti: mode is {mode!r}; choose from 'sum', 'mean', 'max'")
        if "uniform" not in table:
            table.setdefault("normal", 1)
        store.init_table(key, embedding_dim, **table)
        self.store, self.key, self.embedding_dim, self.mode = store, key, embedding_dim, mode

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        ids, places = input.unique(return_inverse=True)
        ids, learning = ids.cpu(), self.training and torch.is_grad_enabled()
        rows = torch.empty(len(ids), self.embedding_dim, dtype=torch.float32, device="cpu")
        rows = (self.store.pull_rows if learning else self.store.peek_rows)(self.key, ids, rows).to(input.device)
        if learning:
            share = 1 if self.store.mode == "geo" else self.store.size  # which averages by itself
            rows.requires_grad_().register_hook(lambda grad: self.store.push_rows(self.key, ids, (grad / share).cpu()))
        return nn.functional.embedding_bag(places, rows, offsets, mode=self.mode, per_sample_weights=per_sample_weights)

    def extra_repr(self) -> str:
        return f"{self.key!r}, {self.embedding_dim}, mode={self.mode!r}"
