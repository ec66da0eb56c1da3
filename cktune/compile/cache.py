"""The on-disk cache of compiled code."""

import base64
import ctypes
import dataclasses
import hashlib
import json
import os
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path

from cktune.compile.compilers import compiler_for
from cktune.compile.libraries import library_digests
from cktune.errors import DeviceError, InputError
from cktune.files import replace_file
from cktune.model.source import CodeObject, Compiler, Resources, Source

_LAYOUT = 2
"""Increase it when an entry's header gains a field that every entry needs."""


def cache_folder() -> Path:
    if named := os.environ.get("CKTUNE_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cktune")


def compiler_of(source: Source) -> Compiler:
    if source.compiler:
        return source.compiler
    if source.is_python:
        from cktune.compile.python_files import SyntaxCheck

        return SyntaxCheck()
    if source.user_flags is None:
        return compiler_for(source.arch)
    from cktune.compile.toolchains import toolchain_for

    return toolchain_for(source.arch, source.user_flags)


def lookup(source: Source) -> CodeObject | None:
    """An entry is a line of JSON and then the code.

    A damaged one counts as absent, and so does one whose included files have changed.
    """
    path = _entry(source)
    try:
        header, binary = path.read_bytes().split(b"\n", 1)
        facts = json.loads(header)
        resources = facts["resources"] and Resources(**facts["resources"])
        planner = zlib.decompress(base64.b64decode(facts["planner"])) if "planner" in facts else b""
        code = CodeObject(binary, resources, facts["symbol"], tuple(facts["inputs"]), planner)
        current = code.digest == facts["sha256"] and facts["inputs"] == _digests(code.inputs)
        return code if current else None
    except (OSError, ValueError, KeyError, TypeError, zlib.error):
        return None


def compiled(source: Source) -> CodeObject:
    """The source's code, from the cache or else compiled in this process."""
    if code := lookup(source):
        return code
    path, began = _entry(source), time.time_ns()
    code = compiler_of(source).compile(source.text)
    inputs = _digests(code.inputs)
    if any(Path(name).stat().st_ctime_ns > began for name in inputs):
        return code  # Saved during the compilation, so it may not be what was compiled.
    resources = code.resources and dataclasses.asdict(code.resources)
    facts = {"sha256": code.digest, "resources": resources, "symbol": code.symbol, "inputs": inputs}
    if code.planner:  # zlib's checksum reveals any damage to it.
        facts["planner"] = base64.b64encode(zlib.compress(code.planner)).decode()
    header = json.dumps(facts).encode()
    try:
        replace_file(path, header + b"\n" + code.binary)
    except InputError:
        warnings.warn(
            f"Cannot write to {path.parent}, so kernels are compiled again each time. "
            "Set CKTUNE_CACHE_DIR to a folder you can write to.",
            stacklevel=1,
        )
    return code


def load_library(code: CodeObject) -> ctypes.CDLL:
    """The loader needs a file, and some systems forbid running code from the temporary folder."""
    for folder in (None, cache_folder()):
        try:
            with tempfile.NamedTemporaryFile(
                prefix=code.digest[:16], suffix=".so", dir=folder
            ) as file:
                file.write(code.binary)
                file.flush()
                return ctypes.CDLL(file.name)
        except OSError as error:
            failure = error
    raise DeviceError(f"Cannot load compiled code: {failure}.")


def _digests(names: Iterable[str]) -> dict[str, str]:
    return {name: hashlib.sha256(Path(name).read_bytes()).hexdigest() for name in names}


def _entry(source: Source) -> Path:
    compiler = compiler_of(source)
    libraries = library_digests(source.user_flags).items() if source.user_flags else ()
    key = json.dumps(
        [_LAYOUT, compiler.version, compiler.flags, source.arch, source.text, *libraries]
    )
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.code"
