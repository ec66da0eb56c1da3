"""What can be learnt of a user's Python file without running it."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Mapping
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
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

    That is an installed package's version. For any other module, an editable install too, it is the
    SHA-256 of its files, whose own imports then count as well. The standard library is left out.
    """
    found: dict[str, str] = {}
    pending = _imported_names(text) | {"torch"}
    while pending:
        name = pending.pop()
        if (spec := _find(name, folder)) is None:
            continue
        # Even where PyTorch is built in place, it has too many files to read.
        distributions = _distributions().get(name)
        if distributions and (name == "torch" or _is_in_site_packages(spec)):
            found[name] = " ".join(sorted(set(map(importlib.metadata.version, distributions))))
        else:
            contents = [path.read_bytes() for path in _files_of(spec)]
            found[name] = hashlib.sha256(b"\0".join(contents)).hexdigest()
            pending.update(*map(_imported_names, contents))
        pending -= found.keys()
    return dict(sorted(found.items()))


@cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def _find(module: str, folder: Path) -> ModuleSpec | None:
    """Finding a top-level module does not import it."""
    try:
        spec = importlib.util.find_spec(module)
    except ValueError:  # It was made in memory, as `__main__` may be.
        return None
    return spec or PathFinder.find_spec(module, [str(folder)])


def _is_in_site_packages(spec: ModuleSpec) -> bool:
    places = spec.submodule_search_locations or [str(spec.origin)]
    return all({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


def _files_of(spec: ModuleSpec) -> list[Path]:
    packages = spec.submodule_search_locations
    paths = [path for package in packages or () for path in Path(package).rglob("*.py")]
    return sorted(filter(Path.is_file, paths if packages else [Path(str(spec.origin))]))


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
