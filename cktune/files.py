"""Finding the shipped files, and reading and writing users' files without losing any."""

import codecs
import errno
import fcntl
import gzip
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cktune.errors import InputError, NewerFormatError

# A wheel carries native/, profiles/ and the shipped rankings inside the package, and a checkout
# has them beside it.
_PACKAGE = Path(__file__).resolve().parent
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent
NATIVE = _DATA / "native"
PROFILES = _DATA / "profiles"
RESULTS = _DATA / "results"


def shipped(folder: str) -> dict[str, Path]:
    """The files of one folder of profiles/, by name."""
    return {path.stem: path for path in sorted((PROFILES / folder).glob("[!._]*.*"))}


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, or of a UTF-16 one with a byte-order mark."""
    try:
        data = path.read_bytes()
        return data.decode(encoding_of(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """A file whose name ends in .gz is decompressed."""
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        yield file


@contextmanager
def parsing(origin: object, kind: str) -> Iterator[None]:
    """Turns any exception from parsing a damaged document into one error that names it."""
    try:
        yield
    except NewerFormatError as error:
        raise NewerFormatError(f"{origin}: {error}") from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    except KeyError as error:
        raise InputError(f"{origin} is not a valid {kind}: it lacks {error}.") from None
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{origin} is not a valid {kind}: {error}.") from None


def check_format(document: Any, name: str, version: int) -> None:
    """Refuses a document of another kind, or one written by a later release."""
    if not isinstance(document, dict) or document.get("format") != name:
        raise InputError(f'this is not a {name} document (it lacks "format": "{name}").')
    if type(document["version"]) is not int:
        raise InputError(f"its version is {document['version']!r}, which is not a whole number.")
    if document["version"] > version:
        raise NewerFormatError(
            f"this is version {document['version']} of the {name} format, and this cktune reads "
            f"up to version {version}. Upgrade cktune."
        )


def to_json(document: object, indent: int | None = 2) -> str:
    """Strict JSON: NaN and Infinity are errors."""
    separators = None if indent else (",", ":")
    return json.dumps(document, indent=indent, separators=separators, allow_nan=False)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into an error that names the path and the fix."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Name a path in a folder you can write to."
        ) from None


def _temporary_in(folder: Path) -> Path:
    return folder / f".cktune-{secrets.token_hex(4)}.tmp"


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, it raises for a loop of links and for a file used as a folder."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True


def _probe_folder(path: Path) -> None:
    """Raises OSError unless a file can be made in the folder, or its nearest existing parent."""
    existing = Path(os.path.realpath(path))
    while not _exists(existing):
        existing = existing.parent
    probe = _temporary_in(existing)
    probe.touch()
    probe.unlink()


def _check_reachable(path: Path) -> None:
    """`missing/../x` reads as absent, yet a write to it would replace `x`."""
    for prefix in (path, *path.parents):
        if prefix.name == ".." and not _exists(prefix):
            raise FileNotFoundError(errno.ENOENT, f"{prefix.parent} does not exist")


def check_writable(path: Path) -> None:
    """Fails now, rather than after the measuring, if `replace_file` could not write the path."""
    with writing(path):
        _check_reachable(path)
        if _exists(path):
            if path.is_char_device():
                return
            if not (path.is_file() or path.is_dir()):
                raise OSError(errno.EINVAL, "it is not a regular file")
            path.open("r+b").close()
        _probe_folder(Path(os.path.realpath(path)).parent)


def check_writable_folder(path: Path) -> None:
    """Fails now if files could not be written in the folder, which need not exist yet."""
    with writing(path):
        _check_reachable(path)
        _probe_folder(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Excludes other writers of the path, by a lock on a file that exists only while it is needed.

    A holder removes that file before it lets go. So a waiter may get the lock of a file that has
    lost its name, which excludes nobody, and it must then start again.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = target.with_name(f".{target.name}.lock")
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            if _lock_if_still_named(descriptor):
                try:
                    yield
                finally:
                    with suppress(OSError):  # One that stays behind does no harm.
                        lock.unlink()
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may hold it open.
                return
        finally:
            os.close(descriptor)


def _lock_if_still_named(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return os.fstat(descriptor).st_nlink > 0
    except OSError as error:
        if error.errno == errno.ESTALE:  # How NFS says that another machine has removed it.
            return False
        raise


def replace_file(path: Path, data: bytes) -> None:
    """Writes atomically, so that a reader sees the old file or the new one, never a part.

    Missing parent folders are made.
    """
    check_writable(path)
    with writing(path):
        if path.is_char_device():
            path.write_bytes(data)  # A rename would replace a device such as /dev/null.
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = _temporary_in(target.parent)
        try:
            with temporary.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
