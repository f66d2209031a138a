"""Compiles the backend for one PyTorch. It needs only that PyTorch's headers, and nothing of Python's.

Usage: build.py LIBRARY TORCH_HEADERS SOURCE_FOLDER...
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

# PyTorch has loaded these by the time it loads the backend, so the backend needs their names and no path.
NEEDED = ["libtorch_cpu.so", "libc10.so", "libtutti.so"]

FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-shared", "-pthread", "-s", "-Wl,-z,nodelete"]
FLAGS += ["-fvisibility=hidden", "-fvisibility-inlines-hidden"]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def build(library: Path, headers: Sequence[Path], sources: Sequence[Path]) -> None:
    """Writes library, all at once. The first of sources has backend.cpp."""
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:

        def link(output: str, *arguments: object) -> None:
            command = [*compiler(), *FLAGS, "-o", output, *map(str, arguments)]
            subprocess.run(command, cwd=folder, check=True, stdin=subprocess.DEVNULL)

        for name in NEEDED:
            link(name, f"-Wl,-soname,{name}", "-xc++", os.devnull)
        includes = [f"-I{path.resolve()}" for path in sources]
        for path in headers:
            includes += [f"-isystem{path.resolve()}", f"-isystem{path.resolve()}/torch/csrc/api/include"]
        link(library.name, *includes, sources[0].resolve() / "backend.cpp", "-Wl,--no-as-needed", *NEEDED)
        Path(folder, library.name).replace(library)


if __name__ == "__main__":
    build(Path(sys.argv[1]), [Path(sys.argv[2])], [Path(folder) for folder in sys.argv[3:]])
