"""The rule for every file that cktune writes at a user's request.

No output replaces an input of the command, or one of cktune's stored files of another kind. Links
are followed, and a stored file is recognised by its content, whatever it is called.
"""

import io
import os
import re
import zlib
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

from cktune import files
from cktune.errors import InputError

Input = str | Path | int | None
"""A path or a file descriptor. Anything that names no file is ignored."""


class FileKind(StrEnum):
    RANKING = "ranking"
    RECORDS = "file of records"
    BASELINE = "baseline"
    REGISTRY = "registry export"
    BUNDLE = "file of a bundle"
    KERNEL_SET = "kernel set"
    WORKLOAD = "workload"
    REPORT = "report"
    EXPORT = "table or header"


_FOLDER_KINDS = FileKind.RECORDS, FileKind.BUNDLE
_FORMATS = {
    "ranking": FileKind.RANKING,
    "record": FileKind.RECORDS,
    "baseline": FileKind.BASELINE,
    "registry": FileKind.REGISTRY,
    "bundle": FileKind.BUNDLE,
}
_FORMAT_KEY = re.compile(rf'"format"\s*:\s*"cktune-({"|".join(_FORMATS)})"')
_KERNEL_SET_MARKERS = {
    ".toml": r"(?mi)^\s*(\[\[\s*kernels\s*\]\]|kernels\s*=)",
    ".json": r'(?i)"tile_config"\s*:',
    ".py": r"\bKernelSet\b",
}
_REPORT_ENDINGS = "", ".md", ".markdown", ".txt", ".xml", ".html", ".htm"
_BUNDLE_MANIFEST = "bundle.json"
_CHARACTERS_SEARCHED = 64 << 20  # A registry export names its format at its end.


def check_outputs(
    outputs: Iterable[tuple[Path | None, FileKind]], inputs: Iterable[Input] = ()
) -> None:
    """Raises if an output breaks the rule or cannot be written. It changes nothing on disk.

    Records and bundles go into folders. An output of None was not asked for.
    """
    inputs = list(inputs)
    earlier: list[Path] = []
    for path, kind in outputs:
        if path is None:
            continue
        if kind in _FOLDER_KINDS:
            _check_folder(path, kind)
        else:
            files.check_writable(path)
            if path.is_file():
                _check_replaceable(path, kind, inputs)
        target = Path(os.path.realpath(path))
        if not target.is_char_device() and any(map(target.is_relative_to, earlier)):
            raise InputError(f"Two outputs would be written to {path}. Give each its own path.")
        earlier.append(target)


def _check_folder(path: Path, kind: FileKind) -> None:
    """Neither kind replaces other files: records get new names, and a bundle has a manifest."""
    with files.writing(path):
        if path.is_file():
            needed = "a bundle is a folder" if kind is FileKind.BUNDLE else "records need a folder"
            raise InputError(f"Cannot write {path}: it is a file, and {needed}. Name another.")
    files.check_writable_folder(path)


def _check_replaceable(path: Path, kind: FileKind, inputs: list[Input]) -> None:
    stored = _stored_kind(Path(os.path.realpath(path)))
    if stored is FileKind.RANKING and kind is FileKind.RANKING:
        return  # Results are merged into a ranking, so it may be an input too.
    if any(_is_same_file(path, source) for source in inputs):
        objection = "is an input of this command"
    elif stored not in (None, kind):
        objection = f"is a {stored}, not a {kind}"
    elif _has_foreign_ending(path, kind):
        objection = f"is not a {kind}"
    else:
        return
    raise InputError(
        f"{path} {objection}, and would be written over. It is left as it is: name another file."
    )


def _is_same_file(path: Path, source: Input) -> bool:
    try:
        return source is not None and os.path.samefile(path, source)  # noqa: PTH121 (descriptors)
    except (OSError, ValueError):
        return False


def _has_foreign_ending(path: Path, kind: FileKind) -> bool:
    """Reports and exports have no format marker, so only a file's extension can identify it."""
    ending = path.suffix.lower()
    if kind is FileKind.REPORT:
        return ending not in _REPORT_ENDINGS
    return kind is FileKind.EXPORT and ending == ".json"


def _stored_kind(target: Path) -> FileKind | None:
    """It searches the text instead of parsing it, so that a damaged file is protected too."""
    text = _text_of(target)
    is_json = re.match(r"\s*\{", text) or ".jsonl" in target.name.lower()
    if is_json and (key := _FORMAT_KEY.search(text)):
        return _FORMATS[key[1]]
    marker = _KERNEL_SET_MARKERS.get(target.suffix.lower())
    if marker and re.search(marker, text):
        return FileKind.KERNEL_SET
    for folder in target.parents:
        manifest = folder / _BUNDLE_MANIFEST
        entry = f'"{target.relative_to(folder).as_posix()}":'
        if manifest.is_file() and "cktune-bundle" in (listing := _text_of(manifest)):
            return FileKind.BUNDLE if entry in listing else None
    return None


def _text_of(path: Path) -> str:
    """As much of a plain or gzipped file as can be read."""
    pieces: list[str] = []
    try:
        with files.open_bytes(path) as data:
            text = io.TextIOWrapper(data, files.encoding_of(data.peek(2)), errors="replace")
            for _ in range(_CHARACTERS_SEARCHED // io.DEFAULT_BUFFER_SIZE):
                if not (piece := text.read(io.DEFAULT_BUFFER_SIZE)):
                    break
                pieces.append(piece)
    except (OSError, EOFError, zlib.error):
        pass
    return "".join(pieces)
