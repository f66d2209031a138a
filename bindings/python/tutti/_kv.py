"""tutti_kv.h, and the way from arrays and tensors to its arguments."""

import functools
import struct
from collections.abc import Iterable
from ctypes import Structure, addressof, c_char, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p, cast
from typing import Any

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


pack_op = struct.Struct("PPNPPNiii0PiiP").pack


class LostSteps(Structure):
    _fields_ = (*_fields(c_uint64, "first last"), ("server", c_int), ("key", c_char * 1025))


make_optimizer = function("kv_make_optimizer", c_char_p, c_double, c_void_p)
open_store = function("kv_open", c_uint64, c_void_p, c_void_p)
close = function("kv_close", c_uint64)
init = function("kv_init", c_uint64, c_char_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p)
init_table = function("kv_init_table", c_uint64, c_char_p, c_void_p)
init_many = function("kv_init_many", c_uint64, c_char_p, c_size_t)
start = function("kv_start", c_uint64, c_char_p, c_size_t, c_void_p)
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


@functools.lru_cache(4096)
def locate(key: str) -> tuple[bytes, int]:
    """Returns a key's text, and the address of that."""
    own = text(key)
    return own, cast(c_char_p(own), c_void_p).value or 0


# The elements of an array or a tensor, in C order: an owner that keeps them alive, address, number, type and place.
Memory = tuple[Any, int, int, int, Place]
NOTHING: Memory = (None, 0, 0, 0, HOST)

# The types of the dtypes that have been seen, and need no conversion.
_plain: dict[object, int] = {}


def memory(key: str, value: Any, written: bool = False) -> Memory:
    """Copies what is read, if it must, and refuses what is written unless it is contiguous."""
    if kind := _plain.get(getattr(value, "dtype", None)):
        if not hasattr(value, "data_ptr"):
            if hasattr(type(value), "ctypes") and value.flags.carray and value.size:
                return value, addressof(c_char.from_buffer(value)), value.size, kind, HOST
        elif value.is_cpu and not value.is_sparse and value.is_contiguous() and not value.is_neg():
            return value, value.data_ptr(), value.numel(), kind, HOST
    return _convert(key, value, written)


def _convert(key: str, value: Any, written: bool) -> Memory:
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
    if same and getattr(value.dtype, "isbuiltin", 1) == 1:  # the others of NumPy offer no buffer
        _plain[value.dtype] = TYPES[name]
    return own, address, elements, TYPES[name], place


def id_memory(key: str, ids: Any) -> Memory:
    """Returns integers as 64 bits on the host. A negative id stands for the same bits without a sign."""
    if hasattr(ids, "data_ptr"):
        if _plain.get(ids.dtype) == TYPES["int64"] and ids.is_cpu:
            return memory(key, ids)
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
