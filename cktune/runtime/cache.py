"""The on-disk cache of compiled code."""

import dataclasses
import hashlib
import json
import os
import warnings
from pathlib import Path

from cktune.errors import InputError
from cktune.files import replace_file, writing
from cktune.model.source import CodeObject, Resources, Source
from cktune.runtime.compilers import compiler_for


def cache_folder() -> Path:
    if named := os.environ.get("CKTUNE_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cktune")


def lookup(source: Source) -> CodeObject | None:
    """An entry is a line of JSON and then the code. A damaged one counts as absent."""
    path = _entry(source)
    try:
        header, binary = path.read_bytes().split(b"\n", 1)
        facts = json.loads(header)
        code = CodeObject(binary, facts["resources"] and Resources(**facts["resources"]))
        return code if code.digest == facts["sha256"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def compiled(source: Source) -> CodeObject:
    """The source's code, from the cache or else compiled in this process."""
    if code := lookup(source):
        return code
    code = compiler_for(source.arch).compile(source.text)
    resources = code.resources and dataclasses.asdict(code.resources)
    header = json.dumps({"sha256": code.digest, "resources": resources}).encode()
    path = _entry(source)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, header + b"\n" + code.binary)
    except InputError:
        warnings.warn(
            f"Cannot write to {path.parent}, so kernels are compiled anew each time. "
            "Set CKTUNE_CACHE_DIR to a folder you can write to.",
            stacklevel=1,
        )
    return code


def _entry(source: Source) -> Path:
    compiler = compiler_for(source.arch)
    key = json.dumps([compiler.version, compiler.flags, source.arch, source.text])
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.code"
