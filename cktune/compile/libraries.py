"""Finds the libraries that a user's flags link. Compilers do not list those as dependencies."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_SHARED = re.compile(r"\.(so[.\d]*|dylib)$")
_LOCAL_FOLDER = "/usr/local/lib"


def library_digests(flags: Sequence[str]) -> dict[str, str]:
    """SHA-256 by file name. The system's own libraries, such as that of `-lm`, are left out."""
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in _libraries(flags)}


def is_shared(name: str) -> bool:
    return bool(_SHARED.search(name))


def _libraries(flags: Sequence[str]) -> Iterator[Path]:
    words = [word for flag in flags for word in _linker_words(flag)]
    from_environment = os.environ.get("LIBRARY_PATH", "").split(os.pathsep)
    folders = [*_values("-L", words), *filter(None, from_environment), _LOCAL_FOLDER]
    for name in _values("-l", words):
        endings = ".so", ".dylib", ".a"
        files = [name[1:]] if name.startswith(":") else [f"lib{name}{end}" for end in endings]
        for file in files:
            found = [Path(folder, file) for folder in folders if Path(folder, file).is_file()]
            yield from found[:1]
    for word in words:
        if word.startswith("/") and is_shared(word) and Path(word).is_file():
            yield Path(word)


def _linker_words(flag: str) -> list[str]:
    return flag.split(",")[1:] if flag.startswith("-Wl,") else [flag]


def _values(option: str, words: Sequence[str]) -> Iterator[str]:
    """The option's values, from both `-Lvalue` and `-L value`."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith(option):
            yield word.removeprefix(option) or following
