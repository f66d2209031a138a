"""tutti_kv.h, and the way from arrays and tensors to its arguments."""

from collections.abc import Iterable
from ctypes import Structure, c_char, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from ._communicator import HOST, TYPES, Place
from ._errors import RefusedError
from ._library import function

MAX_BLOB = 32768


def _fields(kind: type, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Optimizer(Structure):
    _fields_ = (("name", c_char * 16), *_fields(c_double, "rate momentum smoothing epsilon weight_decay clip"))


class Config(Structure):
    _fields_ = (
        *_fields(c_int, "mode staleness geo_steps compression"),
        ("threshold", c_double),
        ("optimizer", Optimizer),
        ("checkpoints", c_char_p),
        ("checkpoint_every", c_int),
        *_fields(c_char_p, "servers token"),
    )


class Table(Structure):
    _fields_ = (
        *_fields(c_int, "width admit evict"),
        ("seed", c_uint64),
        *_fields(c_double, "uniform normal"),
        ("limit", c_size_t),
        ("optimizer", Optimizer),
    )


class Where(Structure):
    _fields_ = (*_fields(c_int, "on_gpu device"), ("stream", c_void_p))


class Op(Structure):
    _fields_ = (
        ("key", c_char_p),
        ("ids", c_void_p),
        ("id_count", c_size_t),
        *_fields(c_void_p, "push pull"),
        ("count", c_size_t),
        *_fields(c_int, "type peek priority"),
        ("place", Where),
    )


class LostSteps(Structure):
    _fields_ = (*_fields(c_uint64, "first last"), ("server", c_int), ("key", c_char * 1025))


make_optimizer = function("kv_make_optimizer", c_char_p, c_double, c_void_p)
open_store = function("kv_open", c_uint64, c_void_p, c_void_p)
close = function("kv_close", c_uint64)
init = function("kv_init", c_uint64, c_char_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p)
init_table = function("kv_init_table", c_uint64, c_char_p, c_void_p)
start = function("kv_start", c_uint64, c_void_p, c_size_t, c_void_p)
set_rate = function("kv_set_rate", c_uint64, c_char_p, c_double)
step = function("kv_step", c_uint64, c_char_p, c_void_p)
checkpoint = function("kv_checkpoint", c_uint64)
stats = function("kv_stats", c_uint64, c_char_p, c_void_p)
lost = function("kv_lost", c_uint64, c_void_p, c_size_t, c_void_p)
publish = function("kv_publish", c_uint64, c_char_p, c_char_p, c_size_t)
wait_for = function("kv_wait_for", c_uint64, c_char_p, c_void_p, c_size_t, c_void_p, c_double)


def text(name: str) -> bytes:
    """Refuses a name that C would silently cut short."""
    if not isinstance(name, str) or "\0" in name:
        raise RefusedError(f"tutti: {name!r} is no name; a name is a str without NUL")
    return name.encode(errors="surrogatepass")


class Memory(NamedTuple):
    """The elements of an array or a tensor, in C order. The owner keeps them alive."""

    owner: Any
    address: int
    elements: int
    type: int
    place: Place


def memory(key: str, value: Any, written: bool = False) -> Memory:
    """Copies what is read, if it must, and refuses what is written unless it is contiguous."""
    if hasattr(value, "data_ptr") and not value.is_sparse and value.device.type in ("cpu", "cuda"):
        own, name, place = value.detach().resolve_neg().contiguous(), str(value.dtype).removeprefix("torch."), HOST
        if value.is_cuda:
            import torch

            place = (1, value.device.index, torch.cuda.current_stream(value.device).cuda_stream)
        address, elements, same = own.data_ptr(), own.numel(), own.data_ptr() == value.data_ptr()
    elif hasattr(value, "ctypes"):
        own, name, place = value.astype(value.dtype.newbyteorder("="), order="C", copy=False), value.dtype.name, HOST
        address, elements, same = own.ctypes.data, own.size, own is value and value.flags.writeable
    else:
        raise RefusedError(f"tutti: {key!r}: got a {type(value).__name__}, and needs a NumPy array or a dense tensor")
    if name not in TYPES:
        raise RefusedError(f"tutti: {key!r}: the store holds no {name}")
    if written and not same:
        raise RefusedError(f"tutti: {key!r}: a pull needs an array or tensor that is contiguous and writable")
    return Memory(own, address, elements, TYPES[name], place)


def id_memory(key: str, ids: Any) -> Memory:
    """Returns integers as 64 bits on the host. A negative id stands for the same bits without a sign."""
    if hasattr(ids, "data_ptr"):
        whole = not (ids.is_floating_point() or ids.is_complex() or str(ids.dtype) == "torch.bool")
        wide = ids.cpu().long() if whole or ids.numel() == 0 else None
    else:
        import numpy

        wide = None
        if isinstance(ids, numpy.ndarray):
            wide = ids.astype(numpy.uint64, copy=False) if ids.dtype.kind in "iu" or ids.size == 0 else None
        elif isinstance(ids, Iterable):
            listed = list(ids)
            if all(isinstance(i, int | numpy.integer) and -(2**63) <= int(i) < 2**64 for i in listed):
                wide = numpy.array([int(i) % 2**64 for i in listed], numpy.uint64)
    if wide is None:
        raise RefusedError(f"tutti: {key!r}: ids must be an array, tensor or flat list of integers of up to 64 bits")
    return memory(key, wide)
