"""Finds, or compiles, the backend for the PyTorch that is running, and loads it."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import torch

from .._errors import Error
from .._library import HOME, fail
from .build import build, compiler

_SOURCES = [Path(HOME, "src"), Path(HOME, "include")]

# How the backend raises and warns. See outcome.hpp.
_operators = torch.library.Library("tutti", "DEF")
_operators.define("fail(int status, str message, int rank) -> ()")
_operators.impl("fail", fail, "CompositeExplicitAutograd")
_operators.define("warn(str message) -> ()")
_operators.impl("warn", lambda text: warnings.warn(text, RuntimeWarning, stacklevel=3), "CompositeExplicitAutograd")


@functools.cache
def library() -> ctypes.CDLL:
    """A build serves the releases of one minor version, which share their classes' layouts."""
    if release := re.fullmatch(r"(\d+\.\d+)\.\d+(\+(?!git).*)?", torch.__version__):
        with contextlib.suppress(OSError):
            return _load(Path(HOME, "lib", "torch", f"backend-{release[1]}.so"))
    return _load(_compiled())


def _load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    loaded.tutti_torch_attach.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_uint64, ctypes.c_int64]
    loaded.tutti_torch_find.restype = ctypes.c_uint64
    return loaded


def _compiled() -> Path:
    """One rank compiles, while the others that share its cache wait."""
    digest = hashlib.sha256(repr((torch.version.git_version, torch.__file__, os.uname().machine)).encode())
    for source in sorted(path for folder in _SOURCES for path in folder.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tutti", "torch")
    path = cache / f"backend-{torch.__version__}-{digest.hexdigest()[:16]}.so"
    if path.exists():
        return path
    need = f"tutti: the backend has to be compiled for PyTorch {torch.__version__}"
    if not shutil.which(compiler()[0]):
        raise Error(
            f"{need}, and there is no {compiler()[0]}; install g++ 11 or later, or name a C++20 compiler in CXX"
        )
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                from torch.utils.cpp_extension import include_paths

                print(f"{need}; that is done once, into {cache}", file=sys.stderr)
                build(path, [Path(folder) for folder in include_paths()], _SOURCES)
    except subprocess.CalledProcessError:
        raise Error(f"{need}, and {compiler()[0]} has failed; it has to know C++20, and CXX names another") from None
    except OSError as error:
        raise Error(f"{need}, into a folder that can be written: {error}; XDG_CACHE_HOME names another") from None
    return path
