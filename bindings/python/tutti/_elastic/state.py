"""Sends an object that holds tensors: a pickle of the rest, and then each tensor straight from its memory."""

import ctypes
import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn

from .member import Copy


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: dict[int, Tensor] = {}

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) not in (Tensor, nn.Parameter) or obj.layout != torch.strided or obj.is_quantized:
            return None
        self.tensors[id(obj)] = obj
        return id(obj), obj.shape, obj.dtype, obj.is_cpu


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, read: Copy, device: torch.device) -> None:
        super().__init__(file)
        self._read, self._device = read, device
        self._tensors: dict[int, Tensor] = {}

    def persistent_load(self, pid: Any) -> Tensor:
        key, shape, dtype, on_cpu = pid
        if key not in self._tensors:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            self._read(tensor.data_ptr(), tensor.nbytes)
            self._tensors[key] = tensor if on_cpu else tensor.to(self._device)
        return self._tensors[key]


def send(state: object, write: Copy) -> None:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(state)
    length = ctypes.c_uint64(file.tell())
    for part in length, (ctypes.c_char * length.value).from_buffer(file.getbuffer()):
        write(ctypes.addressof(part), ctypes.sizeof(part))
    for tensor in pickler.tensors.values():
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
        write(dense.data_ptr(), dense.nbytes)


def receive(read: Copy, device: torch.device) -> Any:
    """Tensors that the sender had on its GPU go to device."""
    length = ctypes.c_uint64()
    read(ctypes.addressof(length), ctypes.sizeof(length))
    pickled = ctypes.create_string_buffer(length.value)
    read(ctypes.addressof(pickled), length.value)
    return _Unpickler(io.BytesIO(pickled.raw), read, device).load()
