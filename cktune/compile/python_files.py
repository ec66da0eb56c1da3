"""What can be learnt of a user's Python file without running it."""

import ast
import hashlib
import importlib.metadata
import platform
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

from cktune.errors import CompileError
from cktune.model.source import CodeObject


class SyntaxCheck:
    """The compiler of a Python kernel's file. Its code object is the text itself."""

    version = f"Python {platform.python_version()}"
    flags: tuple[str, ...] = ()

    def compile(self, text: str) -> CodeObject:
        try:
            ast.parse(text)
        except SyntaxError as error:
            raise CompileError(f"line {error.lineno}: {error.msg}") from None
        return CodeObject(text.encode())


def dependencies_of(text: str, folder: Path) -> dict[str, str]:
    """For PyTorch and each module that the text imports, a string that changes when it does.

    That is an installed package's version, or else the SHA-256 of the module's files, whose own
    imports then count too. Modules that are not found, and the standard library, are left out.
    """
    found: dict[str, str] = {}
    pending = _imported_names(text) | {"torch"}
    while pending:
        name = pending.pop()
        if distributions := _distributions().get(name):
            found[name] = " ".join(sorted(set(map(importlib.metadata.version, distributions))))
        elif contents := [path.read_bytes() for path in _files_of(name, folder)]:
            found[name] = hashlib.sha256(b"\0".join(contents)).hexdigest()
            pending.update(*map(_imported_names, contents))
        pending -= found.keys()
    return dict(sorted(found.items()))


@cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def _files_of(module: str, folder: Path) -> list[Path]:
    spec = PathFinder.find_spec(module, [*sys.path, str(folder)])
    if spec is None:
        return []
    if packages := spec.submodule_search_locations:
        return sorted(path for package in packages for path in Path(package).rglob("*.py"))
    return [Path(str(spec.origin))]


def _imported_names(text: str | bytes) -> set[str]:
    """The top-level modules. A file that does not parse reports that when it is run."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return set()
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
