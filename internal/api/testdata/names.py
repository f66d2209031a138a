"""Prints the public names of the Python package in a folder. It reads the sources, so nothing needs to be built."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def is_public(name: str) -> bool:
    return not name.startswith("_") or name.endswith("__")


def function(name: str, node: ast.FunctionDef) -> Iterator[str]:
    """An optional parameter has a line of its own, since adding one at the end breaks nobody."""
    arguments = node.args
    ordered = [a.arg for a in arguments.posonlyargs + arguments.args if a.arg != "self"]
    if not all(map(is_public, ordered)):  # a constructor that only the package can call
        return
    needed = len(ordered) - len(arguments.defaults)
    named = list(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    required = ordered[:needed] + [f"{a.arg}=" for a, default in named if default is None]
    yield f"{name}({', '.join(required)})" + "".join(f" @{ast.unparse(d)}" for d in node.decorator_list)
    for place, default in enumerate(arguments.defaults, needed):
        yield f"{name} argument {place + 1} {ordered[place]}={ast.unparse(default)}"
    yield from (f"{name} keyword {a.arg}={ast.unparse(default)}" for a, default in named if default)
    yield from (f"{name} {stars}{a.arg}" for stars, a in (("*", arguments.vararg), ("**", arguments.kwarg)) if a)


def members(name: str, node: ast.ClassDef) -> Iterator[str]:
    yield f"{name} class({', '.join(map(ast.unparse, node.bases))})"
    fields = [ast.unparse(item.target) for item in node.body if isinstance(item, ast.AnnAssign)]
    yield from (f"{name}.{field} field {place}" for place, field in enumerate(fields, 1) if is_public(field))
    for item in node.body:
        if isinstance(item, ast.FunctionDef) and is_public(item.name):
            yield from function(f"{name}.{item.name}", item)
    for part in ast.walk(node):
        match part:
            case ast.Attribute(ast.Name("self"), attribute, ast.Store()) if is_public(attribute):
                yield f"{name}.{attribute}"


def describe(name: str, own_name: str, source: Path) -> Iterator[str]:
    """Describes what a module defines or imports as own_name."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.FunctionDef) and node.name == own_name and node.col_offset == 0:
            yield from function(name, node)
        elif isinstance(node, ast.ClassDef) and node.name == own_name:
            yield from members(name, node)
        elif isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            for alias in node.names:
                if (alias.asname or alias.name) == own_name:
                    yield from describe(name, alias.name, source.parent / f"{node.module.replace('.', '/')}.py")


def main(package: Path) -> None:
    for source in package.glob("*.py"):
        module = package.name if source.stem == "__init__" else f"{package.name}.{source.stem}"
        for node in ast.parse(source.read_bytes()).body:
            match node:
                case ast.Assign([ast.Name("__all__")], names) if is_public(source.stem):
                    public = ast.literal_eval(names)
                case ast.If(ast.Name("TYPE_CHECKING"), imports) if source.stem == "__init__":  # loaded on first use
                    public = [a.name for i in imports if isinstance(i, ast.ImportFrom) for a in i.names if a.asname]
                case _:
                    public = []
            for name in public:
                for line in sorted(set(describe(f"{module}.{name}", name, source))) or [f"{module}.{name}"]:
                    print("python", line)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
