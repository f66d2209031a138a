"""A module whose weights are a table in a store, and the optimizer that says when the table takes a step."""

import functools
import gc
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._communicator import ALL_REDUCE, OPS, TYPES, Call, Communicator
from .._errors import RefusedError
from ..kvstore import Op, Store

# The GradScalers and optimizers of this process.
_TRAINERS = torch.amp.GradScaler, torch.optim.Optimizer
_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


class _Gradient:
    """What backward passes have given one table since its last step, through whichever modules."""

    def __init__(self, key: str, clipped: bool) -> None:
        self.key, self.clipped = key, clipped  # by the table's optimizer
        self.parts: list[tuple[Tensor, Tensor]] = []  # ids, and a row for each

        # With an EmbeddingOptimizer, this stands in for the rows. Its grad is a factor on theirs, which is 1, or
        # infinite if they have overflowed on any worker. So a GradScaler checks and unscales them through it.
        self.proxy: nn.Parameter | None = None

        self.searched = False  # for trainers that were copied, or made before this module was loaded

        # Without one.
        self.watched: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # that share its passes
        self.ahead = False  # the table has taken a step since one of those has

    def drop(self) -> None:
        self.parts = []
        if self.proxy is not None:
            self.proxy.grad = None

    def merge(self) -> tuple[Tensor, Tensor]:
        """Sums the parts."""
        if len(self.parts) > 1:
            ids, places = torch.cat([ids for ids, _ in self.parts]).unique(return_inverse=True)
            rows = torch.cat([rows for _, rows in self.parts])
            self.parts = [(ids, rows.new_zeros(len(ids), rows.shape[1]).index_add_(0, places, rows))]
        return self.parts[0]

    def trainers(self) -> list[Any]:
        if not self.searched:
            _trainers.update(found for found in gc.get_objects() if issubclass(type(found), _TRAINERS))
            self.searched = True
        return list(_trainers)

    def refuse_clipping(self, factor: float) -> None:
        """Raises if anything but a GradScaler has changed the factor, which is no measure of the rows' gradient."""
        scales = (found.get_scale() for found in self.trainers() if isinstance(found, torch.amp.GradScaler))
        if not any(math.isclose(factor * scale, 1, rel_tol=1e-5) for scale in scales):
            raise RefusedError(
                f"tutti: {self.key!r}: the EmbeddingOptimizer's parameter has been clipped or scaled, but only stands "
                "in for the table; leave it out, and give the table's Optimizer a clip"
            )

    def refuse_misuse(self, training: bool) -> None:
        """Raises if the present backward pass is no whole, unscaled step. PyTorch does not say, so this looks."""
        key, advice = self.key, "make a kvstore.EmbeddingOptimizer(model), and step it beside the other optimizers"
        if not training:
            raise RefusedError(
                f"tutti: {key!r}: in eval mode, backward does not tell whether the table is to take a step; "
                f"freeze the bag with requires_grad_(False), or {advice}"
            )
        for found in self.trainers():
            if isinstance(found, torch.amp.GradScaler):
                if found.is_enabled():
                    raise RefusedError(f"tutti: {key!r}: a GradScaler cannot unscale the table's gradient; {advice}")
            elif found not in self.watched and _takes_part(found):
                self.watched.add(found)
                found.register_step_post_hook(self._catch_up)
        if self.ahead:
            raise RefusedError(
                f"tutti: {key!r}: the other parameters accumulate gradients, and the table would take a step for "
                f"each backward pass; {advice}"
            )

    def _catch_up(self, *_: object) -> None:
        self.ahead = False


@torch.enable_grad()
def _accumulates(parameter: Tensor) -> bool:
    """Returns whether the present backward pass adds to a parameter's grad."""
    if not parameter.requires_grad:
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # the pass is that of autograd.grad
        return False


def _takes_part(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether the present backward pass reaches a parameter of the optimizer."""
    return any(_accumulates(p) for group in getattr(optimizer, "param_groups", ()) for p in group["params"])


class _StandInGrad(Tensor):
    """The grad of a stand-in. It has no elements, but notices what is done to it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    table: _Gradient

    def zero_(self) -> Tensor:
        self.table.drop()
        return self

    def mul_(self, *_: Any, **__: Any) -> Tensor:
        if not self.table.clipped:
            raise RefusedError(
                f"tutti: {self.table.key!r}: a table's gradient cannot be clipped or scaled through parameters(); "
                "give the table's Optimizer a clip, or leave the bag out"
            )
        return self

    clamp_ = mul_


class _StandIn(nn.Parameter):
    """A bag's only parameter, which has no elements. Through it, a loop over parameters() reaches the table."""

    table: _Gradient | None = None  # from the bag's first use in training

    @property
    def grad(self) -> Tensor | None:
        grad: Any = super().grad
        if grad is not None and self.table:
            grad.__class__, grad.table = _StandInGrad, self.table
        return grad  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is None and self.table:
            self.table.drop()
        Tensor.grad.__set__(self, grad)  # type: ignore[union-attr]


def _after(kind: type, name: str, more: Callable[[Any], object]) -> None:
    """Has a method of PyTorch's, which offers no hook, call more with its object when it is done."""
    plain = getattr(kind, name)

    @functools.wraps(plain)
    def extended(self: Any, *args: Any, **keywords: Any) -> None:
        plain(self, *args, **keywords)
        more(self)

    setattr(kind, name, extended)


def _leave_out_stand_ins(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that does not step a table must not drop its gradient either."""
    _trainers.add(optimizer)
    group = optimizer.param_groups[-1]
    kept = [not isinstance(parameter, _StandIn) for parameter in group["params"]]
    if kept and not any(kept):
        raise RefusedError(
            f"tutti: the store's Optimizer trains an EmbeddingBag, and not the {type(optimizer).__name__}; "
            "to say when, and at what rate, make a kvstore.EmbeddingOptimizer(model)"
        )
    for field in group.keys() & {"params", "param_names"}:
        group[field] = list(itertools.compress(group[field], kept))


_after(torch.amp.GradScaler, "__init__", _trainers.add)
_after(torch.optim.Optimizer, "add_param_group", _leave_out_stand_ins)


class _Tables:
    """The gradients of one store's tables."""

    def __init__(self) -> None:
        self.gradients: dict[str, _Gradient] = {}
        self.reached: set[str] = set()  # by the present backward pass
        self.ending: Callable[[], object] = lambda: None  # a weak reference to the callback that will end it
        self.workers: Communicator | None = None  # that agree on overflows


_tables: weakref.WeakKeyDictionary[Store, _Tables] = weakref.WeakKeyDictionary()


def _begin_pass(store: Store) -> None:
    """Has _end_pass called after the present backward pass, unless that lies within one for which it will be."""
    tables = _tables[store]
    if tables.ending():
        return
    for key in tables.reached:  # by a pass that has raised, and so has let go of its callbacks
        if tables.gradients[key].proxy is None:
            tables.gradients[key].parts = []
    ending = functools.partial(_end_pass, store)
    tables.reached, tables.ending = set(), weakref.ref(ending)
    torch.autograd.Variable._execution_engine.queue_callback(ending)


def _collect(bag: "EmbeddingBag", training: bool, ids: Tensor, grad: Tensor | None) -> None:
    """Takes the gradient of one use of a table."""
    store, key = bag.store, bag.key
    tables = _tables[store]
    gradient = tables.gradients[key]
    if grad is None or not _accumulates(bag._stand_in):
        return
    _begin_pass(store)
    if gradient.proxy is None:
        gradient.refuse_misuse(training)
    elif gradient.proxy.device != grad.device:  # a GradScaler does not wait for its copies to the host
        gradient.proxy.data = gradient.proxy.data.to(grad.device)
    gradient.parts.append((ids, grad.detach().cpu()))
    tables.reached.add(key)


def _end_pass(store: Store) -> None:
    tables = _tables[store]
    tables.ending = lambda: None
    reached, tables.reached = {key: tables.gradients[key] for key in sorted(tables.reached)}, set()
    if held := [(gradient, gradient.proxy) for gradient in reached.values() if gradient.proxy is not None]:
        finite = [bool(gradient.merge()[1].isfinite().all()) for gradient, _ in held]
        factors = torch.tensor([1 if fits else math.inf for fits in finite], dtype=torch.float32, device="cpu")
        if tables.workers:  # so that all skip the same steps, and keep one scale
            at = factors.data_ptr()
            tables.workers.run(Call(ALL_REDUCE, TYPES["float32"], at, at, len(factors), OPS["max"]))
        for (_, proxy), factor in zip(held, factors, strict=True):
            proxy.grad = factor.to(proxy.device, copy=True)
    due = {key: gradient for key, gradient in reached.items() if gradient.proxy is None}
    for gradient in due.values():
        gradient.ahead = bool(gradient.watched)
    _push(store, dict.fromkeys(due, 1.0))


def _push(store: Store, factors: dict[str, float]) -> None:
    """Has tables take one step each, on their gradients times the factors."""
    share = 1 if store.mode == "geo" else store.size  # which averages by itself
    ops = []
    for key, factor in sorted(factors.items()):
        gradient = _tables[store].gradients[key]
        ids, rows = gradient.merge()
        gradient.parts = []
        ops.append(Op(key, ids, push=rows / (share / factor)))
    if ops:
        store._run_all(ops)


class EmbeddingBag(nn.Module):
    """Like torch.nn.EmbeddingBag, for any 64-bit ids, with its rows in a table that the store's optimizer trains.

    It can sit inside or beside a DDP or FSDP2 model. Its one parameter is empty, and is there to freeze the table or
    drop its gradient; optimizers and state_dicts leave it out, and deep copies share the table. Forward pulls the rows.
    All uses of a table in a backward pass are one gradient, and the table takes a step when the pass ends. To
    accumulate gradients, to train in eval mode, or with a GradScaler, make an EmbeddingOptimizer; without one,
    backward refuses these.

    As under DDP, the workers' gradients are averaged, and in a synchronous store all must run backward through the
    same tables. In eval mode, forward makes no rows.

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
        clipped = bool(getattr(table.get("optimizer") or store._optimizer, "clip", 0))
        _tables.setdefault(store, _Tables()).gradients.setdefault(key, _Gradient(key, clipped))
        self.store, self.key, self.embedding_dim, self.mode = store, key, embedding_dim, mode
        self._stand_in = _StandIn(torch.empty(0))

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        places, rows = self._look_up(input)
        return nn.functional.embedding_bag(places, rows, offsets, mode=self.mode, per_sample_weights=per_sample_weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each id's place among the distinct ones, and their rows."""
        if not isinstance(self._stand_in, _StandIn):
            raise RefusedError(
                f"tutti: {self.key!r}: the bag's parameter has been replaced, and no longer stands for the table; "
                "leave it out of whatever replaces parameters"
            )
        if torch._C._current_graph_task_id() >= 0:  # activation checkpointing, which may nest a pass in this one
            _begin_pass(self.store)
        ids, places = input.unique(return_inverse=True)
        ids, learning = ids.cpu(), self._stand_in.requires_grad and torch.is_grad_enabled()
        rows = torch.empty(len(ids), self.embedding_dim, dtype=torch.float32, device="cpu")
        fetch = self.store.pull_rows if learning and self.training else self.store.peek_rows
        rows = fetch(self.key, ids, rows).to(input.device)
        if learning:
            self._stand_in.table = _tables[self.store].gradients[self.key]
            rows = rows + self._stand_in.sum().to(rows.device)  # autograd knows only the stand-in
            rows.register_hook(functools.partial(_collect, self, self.training, ids.long()))
        return places, rows

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Gives none without recurse, which is how DDP, FSDP2 and their checkpoints ask what to reduce or shard."""
        return super().named_parameters(prefix, recurse, remove_duplicate) if recurse else iter(())

    def requires_grad_(self, requires_grad: bool = True) -> "EmbeddingBag":
        """Freezes the table for this module, or thaws it."""
        return super().requires_grad_(requires_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the table's gradient, unless this module is frozen and has no part in it."""
        if self._stand_in.requires_grad:
            _tables[self.store].gradients[self.key].drop()
        super().zero_grad(set_to_none)

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """The rows are in the store's checkpoints."""

    _load_from_state_dict = _save_to_state_dict

    def extra_repr(self) -> str:
        return f"{self.key!r}, {self.embedding_dim}, mode={self.mode!r}"


class EmbeddingOptimizer(torch.optim.Optimizer):
    """Steps the tables of the EmbeddingBags in some modules, each by its optimizer in the store. All workers make it.

    From then on their gradients add up, as those of parameters do, until ``step`` pushes them or ``zero_grad`` drops
    them. A GradScaler takes it like any optimizer. ``lr`` replaces the tables' rates, and lets a scheduler set them.

    >>> from tutti.kvstore import EmbeddingBag, EmbeddingOptimizer, Optimizer, Store
    >>> with Store(optimizer=Optimizer("sgd", 1)) as store:
    ...     bag = EmbeddingBag(store, "words", 1, normal=0)
    ...     optimizer, scaler = EmbeddingOptimizer(bag), torch.amp.GradScaler("cpu")
    ...     for _ in range(3):
    ...         scaler.scale(bag(torch.tensor([[7]])).sum()).backward()
    ...     scaler.step(optimizer)
    ...     bag.eval()(torch.tensor([[7]])).item(), store.step("words")
    (-3.0, 1)
    """

    _step_supports_amp_scaling = True  # so a GradScaler calls step also after an overflow, and sets two attributes

    def __init__(self, *modules: nn.Module, lr: float | None = None) -> None:
        if not all(isinstance(module, nn.Module) for module in modules):
            raise RefusedError("tutti: an EmbeddingOptimizer takes modules, and not their parameters")
        bags = (bag for module in modules for bag in module.modules() if isinstance(bag, EmbeddingBag))
        self._gradients = {(bag.store, bag.key): _tables[bag.store].gradients[bag.key] for bag in bags}
        if not self._gradients:
            raise RefusedError("tutti: an EmbeddingOptimizer needs a module that is or has a kvstore.EmbeddingBag")
        groups = []
        for (store, _), gradient in self._gradients.items():
            if store.mode == "sync" and store.size > 1 and not _tables[store].workers:
                _tables[store].workers = store._split()
            if gradient.proxy is None:
                gradient.proxy = nn.Parameter(torch.zeros((), dtype=torch.float32, device="cpu"))
            groups.append({"params": [gradient.proxy]})
        super().__init__(groups, {} if lr is None else {"lr": lr})

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the tables' gradients."""
        for gradient in self._gradients.values():
            gradient.drop()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes the tables' gradients, and drops them."""
        with torch.enable_grad():
            loss = closure() if closure else None
        scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", False)
        due: dict[Store, dict[str, float]] = {}
        for (store, key), group in zip(self._gradients, self.param_groups, strict=True):
            if "lr" in group:
                store.set_rate(float(group["lr"]), key)
            if (grad := group["params"][0].grad) is not None and not overflowed:
                factor = float(grad) if grad.isfinite() else 1  # with no scaler, an overflow goes to its own rows
                if factor != 1:
                    self._gradients[store, key].refuse_clipping(factor)
                due.setdefault(store, {})[key] = factor / (1 if scale is None else float(scale))
        for store, factors in due.items():
            _push(store, factors)
        self.zero_grad()
        return loss
