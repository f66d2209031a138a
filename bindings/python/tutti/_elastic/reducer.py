"""Averages a module's gradients during the backward pass.

Each gradient is copied into a bucket, which is reduced as soon as it is full. The gradients themselves change only
after the commit, so a bucket can be filled again if a rank is lost.
"""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .._communicator import ALL_REDUCE, BROADCAST, OPS
from .._errors import RefusedError
from .._library import check, function
from .member import Member

# As in DDP: the first bucket is small, so that it leaves early.
_FIRST_BUCKET, _BUCKET = 1 << 20, 25 << 20

_alloc = function("alloc", ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)
_free = function("free", ctypes.c_void_p)
_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback


class _Bucket:
    """Room for some tensors of one type and device. On the host, the other ranks there can map it."""

    def __init__(self, tensors: Sequence[Tensor], numbers: list[int]) -> None:
        self.numbers = numbers
        first, sizes = tensors[numbers[0]], [tensors[n].numel() for n in numbers]
        if first.is_cpu and sum(sizes) > 0:
            address, size = ctypes.c_void_p(), sum(sizes) * first.itemsize
            check(_alloc(size, None, ctypes.byref(address)))
            memory = (ctypes.c_char * size).from_address(address.value or 0)
            weakref.finalize(memory, _free, address).atexit = False
            self.flat = torch.frombuffer(memory, dtype=first.dtype)
        else:
            self.flat = torch.empty(sum(sizes), dtype=first.dtype, device=first.device)
        self.views = [view.view(tensors[n].shape) for view, n in zip(self.flat.split(sizes), numbers, strict=True)]


def _buckets(tensors: Sequence[Tensor]) -> Iterator[_Bucket]:
    filling: dict[object, tuple[list[int], int]] = {}
    limit = _FIRST_BUCKET
    for number, tensor in enumerate(tensors):
        numbers, size = filling.pop(kind := (tensor.dtype, tensor.device), ([], 0))
        numbers.append(number)
        if size + tensor.nbytes < limit:
            filling[kind] = numbers, size + tensor.nbytes
        else:
            limit = _BUCKET
            yield _Bucket(tensors, numbers)
    yield from (_Bucket(tensors, numbers) for numbers, _ in filling.values())


class Reducer:
    """At the end of a backward pass, all members hold the same mean gradients, and their first one's buffers."""

    def __init__(self, module: nn.Module, member: Member, on_commit: Callable[[], None]) -> None:
        self.enabled = True
        self.in_pass = False
        self._member, self._on_commit = member, on_commit
        # Gradients mostly come in the reverse order of their parameters.
        self._everything = [p for p in module.parameters() if p.is_floating_point() or p.is_complex()][::-1]
        for parameter in self._everything:
            trained = parameter.requires_grad  # one that is frozen may thaw
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(self._ready)
            parameter.requires_grad_(trained)
        self._reduced_at: int | None = None
        self._buffer_slots = [
            (owner._buffers, name)
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and name not in owner._non_persistent_buffers_set
        ]
        self._buffer_buckets = list(_buckets(self._buffers()))
        # Once glibc has seen a block this large freed, it keeps the gradients' pages from step to step. DDP's first
        # broadcast has the same effect. Without it, 16 MiB of gradients cost 3,000 page faults a step.
        torch.empty(_BUCKET, dtype=torch.uint8, device="cpu")
        self._arrange()

    def accumulating(self) -> bool:
        """Returns whether the gradients are means that no optimizer has used yet."""
        return self._reduced_at == self._version()

    def _version(self) -> int:
        return sum(parameter._version for parameter in self._parameters)

    def _buffers(self) -> list[Tensor]:
        """A change through ``data`` does not spoil a graph that has saved the buffer."""
        return [buffer.data for owner, name in self._buffer_slots if (buffer := owner[name]) is not None]

    def _arrange(self) -> None:
        """The buckets follow from which parameters are trained now, so they are the same on a newcomer."""
        self._trained = [parameter.requires_grad for parameter in self._everything]
        self._parameters = list(itertools.compress(self._everything, self._trained))
        self._buckets = list(_buckets(self._parameters))
        self._places = {
            id(self._parameters[number]): (index, number)
            for index, bucket in enumerate(self._buckets)
            for number in bucket.numbers
        }
        self._flags = bytearray(len(self._parameters) + 1)  # whether each has a gradient, and whether one came late
        self._flag_tensor = torch.frombuffer(self._flags, dtype=torch.uint8)

    def _ready(self, parameter: Tensor) -> None:
        if not self.enabled:
            self._reduced_at = None
            return
        if not self.in_pass:
            self.in_pass = True
            if self._trained != [each.requires_grad for each in self._everything]:
                self._arrange()
            self._begin()
            _at_end_of_pass(self._end_of_pass)
        index, number = self._places[id(parameter)]
        self._late |= index < self._started  # a reentrant pass has added to a gradient that is under way
        self._missing[index].discard(number)
        while self._started < len(self._buckets) and not self._missing[self._started]:
            self._start_next()

    def _begin(self) -> None:
        self._missing = [set(bucket.numbers) for bucket in self._buckets]
        self._started, self._late = 0, False
        self._commits, self._ids = self._member.commits, self._member.ids

    def _start_next(self) -> None:
        self._member.add(functools.partial(self._reduce, self._buckets[self._started]))
        self._started += 1

    @torch.no_grad()
    def _reduce(self, bucket: _Bucket) -> None:
        gradients = [self._parameters[number].grad for number in bucket.numbers]
        if any(gradient is not None and gradient.is_sparse for gradient in gradients):
            raise RefusedError("tutti: Elastic takes no sparse gradients; make the embedding with sparse=False")
        pairs = zip(gradients, bucket.views, strict=True)
        torch._foreach_copy_(bucket.views, [torch.zeros_like(view) if g is None else g for g, view in pairs])
        self._member.start(ALL_REDUCE, bucket.flat, OPS["avg"])

    def _share_the_rest(self) -> None:
        self._flags[:] = bytes([*(parameter.grad is not None for parameter in self._parameters), self._late])
        self._member.start(ALL_REDUCE, self._flag_tensor, OPS["max"])
        buffers = self._buffers()
        for bucket in self._buffer_buckets:
            torch._foreach_copy_(bucket.views, [buffers[number] for number in bucket.numbers])
            self._member.start(BROADCAST, bucket.flat)

    def _end_of_pass(self) -> None:
        # A reentrant checkpoint runs a pass of its own inside a node. The outer pass goes on at that node's inputs.
        inside = torch._C._current_autograd_node()
        following = next((node for node, _ in inside.next_functions if node), None) if inside else None
        if following is None:
            self._finish()
            return

        def defer(_: object) -> None:
            hook.remove()
            _at_end_of_pass(self._end_of_pass)

        hook = following.register_prehook(defer)

    @torch.no_grad()
    def _finish(self) -> None:
        member = self._member
        while True:
            while self._started < len(self._buckets):
                self._start_next()
            member.add(self._share_the_rest)
            member.commit()
            # A hook's own all-reduce has committed some buckets early, perhaps with a rank that is lost since.
            uneven = member.commits > self._commits + 1 and member.ids != self._ids
            if not uneven and not self._flags[-1]:
                break
            self._begin()

        targets, sources = [], []
        for bucket in self._buckets:
            for number, view in zip(bucket.numbers, bucket.views, strict=True):
                if self._flags[number]:
                    parameter = self._parameters[number]
                    if parameter.grad is None:
                        parameter.grad = torch.empty_like(parameter)
                    targets.append(parameter.grad)
                    sources.append(view)
        if targets:
            torch._foreach_copy_(targets, sources)
        buffers = self._buffers()
        for bucket in self._buffer_buckets:
            torch._foreach_copy_([buffers[number] for number in bucket.numbers], bucket.views)
        self.in_pass, self._reduced_at = False, self._version()
        self._on_commit()
