"""The source for one compilation, and the code that comes of it."""

import hashlib
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Protocol, Self

from cktune.files import NATIVE
from cktune.model.types import DataType

_INCLUDE = re.compile(r'#include "(.+?)"')

MATRIX_INSTRUCTIONS = ("MFMA", "WMMA", "tcgen05.mma", "wgmma", "mma.sync")
"""Each maker's kinds, the fastest first."""


class Compiler(Protocol):
    """Source in, code object out. Its version and flags are part of the cache's key."""

    @property
    def version(self) -> str: ...

    @property
    def flags(self) -> tuple[str, ...]: ...

    def compile(self, text: str) -> "CodeObject": ...


@dataclass(frozen=True)
class Source:
    text: str
    arch: str
    """What to compile it for: an architecture, or `emu:ARCH`."""
    user_flags: tuple[str, ...] | None = None
    """Set when the text includes a user's file, which takes the vendor's offline compiler."""
    emulated_text: str | None = None
    """Set where the emulator needs other text."""
    is_python: bool = False
    """The text is a user's Python file."""
    compiler: Compiler | None = None
    """Set where a provider brings its own. It must hash and pickle."""

    def retargeted(self, target: str) -> "Source":
        emulated = self.emulated_text if target.startswith("emu:") else None
        return replace(self, text=emulated or self.text, arch=target, emulated_text=None)

    @classmethod
    def assemble(
        cls,
        path: str,
        arch: str,
        constants: Mapping[str, int | DataType] | None = None,
        generated: str = "",
        appended: str = "",
    ) -> Self:
        """A file of native/ with its includes written in, after the constants that configure it.

        `generated` text goes ahead of the file. `appended` text follows it, and may have includes.
        """
        platform, body = _expanded(path, appended)
        parts = [platform, '#line 1 "generated"']
        parts += [_declare(name, value) for name, value in (constants or {}).items()]
        return cls("\n".join([*parts, generated, body, ""]), arch)


@dataclass(frozen=True)
class Resources:
    """What a GPU compiler says that the most demanding kernel of a code object uses."""

    registers: int
    """Vector registers for each thread, accumulation registers included."""
    spills: int
    """Registers spilled to memory."""
    shared_bytes: int = 0
    """Static shared memory (LDS). A launch may add to it."""
    matrix_instruction: str | None = None
    """The fastest kind that the code holds, such as wgmma or MFMA."""


@dataclass(frozen=True)
class CodeObject:
    binary: bytes
    resources: Resources | None = None
    symbol: str | None = None
    """The mangled name of a user's GPU kernel, which stands for the plan's entry."""
    inputs: tuple[str, ...] = field(default=(), compare=False)
    """The files that the compiler read."""
    planner: bytes = field(default=b"", compare=False, repr=False)
    """A shared library for the host, where a library's own code must work out the launch plan."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.binary).hexdigest()


@cache
def prelude(path: str) -> str:
    """A file of native/ with its includes written in, to go ahead of a Source's text."""
    return _expand(path, set())


def _declare(name: str, value: int | DataType) -> str:
    if isinstance(value, DataType):
        if value.is_four_bit:  # CUDA has an int4 of its own, which is a vector.
            return f"namespace four_bit {{ struct {value}; }} using {name} = four_bit::{value};"
        return f"using {name} = {value};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


@cache
def _expanded(path: str, appended: str) -> tuple[str, str]:
    seen: set[str] = set()
    platform, body = _expand("common/platform.h", seen), _expand(path, seen)
    if appended:
        body += "\n" + _with_includes(appended, "appended", seen)
    return platform, body


def _expand(path: str, seen: set[str]) -> str:
    if path in seen:
        return ""
    seen.add(path)
    return _with_includes((NATIVE / path).read_text(encoding="utf-8"), path, seen)


def _included(name: str, including: str) -> str:
    """A bare name is beside the file that includes it. Any other starts from native/."""
    return name if "/" in name else posixpath.join(posixpath.dirname(including), name)


def _with_includes(text: str, path: str, seen: set[str]) -> str:
    """Line markers keep the compiler's messages pointing at the real files."""
    parts = [f'#line 1 "{path}"']
    for number, line in enumerate(text.splitlines(), 1):
        if include := _INCLUDE.match(line):
            parts += [_expand(_included(include[1], path), seen), f'#line {number + 1} "{path}"']
        else:
            parts.append("" if line == "#pragma once" else line)
    return "\n".join(parts)
