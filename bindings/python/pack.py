"""Packs the Python package, and the command and libraries that make has built, into a wheel.

It is also the build backend that pip runs, for a clone or a git URL.
"""

import argparse
import base64
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
THIS_MACHINE = f"linux_{platform.machine()}"

METADATA = """\
Metadata-Version: 2.1
Name: tutti
Version: {version}
Summary: The communication layer for distributed training, for PyTorch and NumPy
License: Apache-2.0
Requires-Python: >=3.10
Provides-Extra: numpy
Requires-Dist: numpy; extra == "numpy"
Provides-Extra: torch
Requires-Dist: torch>=2.11; extra == "torch"
"""

WHEEL = """\
Wheel-Version: 1.0
Generator: pack.py
Root-Is-Purelib: false
Tag: {tag}
"""

ENTRY_POINTS = """\
[console_scripts]
tutti = tutti.__main__:main

[torch.backends]
tutti = tutti._register:register
"""


def for_linker(path: Path) -> bool:
    """A wheel has no links, and one like libnccl.so is not worth a copy."""
    return path.is_symlink() and path.suffix == ".so"


def contents(build: Path, torch: Sequence[str], info: str, version: str, tag: str) -> dict[str, bytes]:
    sources = [*(HERE / "tutti").rglob("*.py"), HERE / "tutti/py.typed"]
    files = {str(path.relative_to(HERE)): path for path in sources}
    for pattern in ("lib/**/lib*.so*", "lib/pkgconfig/*", "include/*"):
        files |= {f"tutti/{path.relative_to(build)}": path for path in build.glob(pattern) if not for_linker(path)}
    files |= {f"{info}/{path.name}": path for path in (ROOT / "LICENSE", *build.glob("THIRD-PARTY-LICENSES"))}
    backend = [*(ROOT / "bindings/torch").glob("*pp"), ROOT / "bindings/c/backend.h"]
    files |= {f"tutti/src/{path.name}": path for path in backend}
    files |= {f"tutti/lib/torch/backend-{minor}.so": build / f"torch/backend-{minor}.so" for minor in torch}
    files["tutti/bin/tutti"] = build / "tutti"
    return {name: files[name].read_bytes() for name in sorted(files)} | {
        f"{info}/METADATA": METADATA.format(version=version).encode(),
        f"{info}/WHEEL": WHEEL.format(tag=tag).encode(),
        f"{info}/entry_points.txt": ENTRY_POINTS.encode(),
    }


def record(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(data)}\n"


def pack(build: Path, target: str = THIS_MACHINE, torch: Sequence[str] = ()) -> Path:
    version = re.findall(r"^Version: (.*)", (ROOT / "bindings/c/tutti.pc").read_text(), re.MULTILINE)[0]
    info, tag = f"tutti-{version}.dist-info", f"py3-none-{target}"
    files = contents(build, torch, info, version, tag)
    files[f"{info}/RECORD"] = ("".join(map(record, files, files.values())) + f"{info}/RECORD,,\n").encode()
    path = build / f"tutti-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if data.startswith(b"\x7fELF") else 0o100644) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=4)
    return path


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    with tempfile.TemporaryDirectory() as build:
        if missing := [
            name for name in ("go", "make", os.environ.get("CC", "cc").split()[0]) if not shutil.which(name)
        ]:
            sys.exit(f"tutti: to be built from its source, the package needs {' and '.join(missing)}")
        subprocess.run(["make", "-C", ROOT, f"BUILD={build}", "all", "lib"], check=True)
        return Path(shutil.move(pack(Path(build)), wheel_directory)).name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that make has filled")
    parser.add_argument("--platform", default=THIS_MACHINE, help="the wheel's tag, such as manylinux_2_28_x86_64")
    parser.add_argument("--torch", nargs="*", default=[], help="the versions of PyTorch whose backends make has built")
    arguments = parser.parse_args()
    print(pack(arguments.build, arguments.platform, arguments.torch))
