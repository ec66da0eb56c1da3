"""A file, a gzip file or standard input, read once and a piece at a time."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from cktune.errors import InputError
from cktune.files import encoding_of

STANDARD_INPUT = "-"
LONGEST_LINE = 1_000_000
LONGEST_DOCUMENT = 200_000_000
_PIECE = 1 << 16
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SPREADSHEET_ERROR = re.compile(r"\s*#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")
_YAML_ITEM = re.compile(r"""(\s*)-(\s*$|\s+([{&]|["']?(\w+|<<)["']?\s*:))""")
_YAML_MORE = re.compile(r"""(\s+)([{}#]|-\s|["']?(\w+|<<)["']?\s*:)""")


class Source:
    def __init__(self, name: str, stream: TextIO, is_seekable: bool = False) -> None:
        self.name, self._stream, self._is_seekable = name, stream, is_seekable
        self.head = stream.read(_PIECE)
        """Enough to tell what kind of file this is."""

    def text(self) -> str:
        if len(text := self.head + self._stream.read(LONGEST_DOCUMENT)) > LONGEST_DOCUMENT:
            raise InputError(f"a JSON workload can have {LONGEST_DOCUMENT:,} characters at most.")
        return text

    def pieces(self, length: int, limit: int, noun: str) -> Iterator[str]:
        """The text, `length` characters at a time. Only a pipe is read to find it too large."""
        too_large = InputError(
            f"{noun} can have {limit:,} bytes at most, after decompressing. Record fewer steps."
        )
        if self._is_seekable and self._has_more_than(limit):
            raise too_large
        for start in range(0, len(self.head), length):
            yield self.head[start : start + length]
        total = len(self.head)
        while piece := self._stream.read(length):
            if (total := total + len(piece)) > limit:
                raise too_large
            yield piece

    def _has_more_than(self, size: int) -> bool:
        data = self._stream.buffer
        position = data.tell()
        data.seek(size)
        has_more = bool(data.read(1))
        data.seek(position)
        return has_more

    def lines(self) -> Iterator[str]:
        piece, unfinished, number = self.head, "", 1
        while piece:
            lines = (unfinished + piece).split("\n")
            _check_length(number, len(lines[0]))
            unfinished = lines.pop()
            yield from map(_plain, lines)
            piece, number = self._stream.read(_PIECE), number + len(lines)
        if unfinished:
            yield _plain(unfinished)


def file_of(argument: str) -> str:
    """A model's folder stands for the config.json in it."""
    is_folder = argument != STANDARD_INPUT and os.path.isdir(argument)  # noqa: PTH112 (Path raises on an overlong name)
    return str(Path(argument, "config.json")) if is_folder else argument


@contextmanager
def opened(argument: str | Path) -> Iterator[Source]:
    """Whatever goes wrong inside becomes one error that names the file.

    Bytes that are not text are replaced, since a program may print anything between its calls.
    """
    name = "standard input" if argument == STANDARD_INPUT else str(argument)
    try:
        with ExitStack() as cleanup:
            file: Any = 0 if argument == STANDARD_INPUT else argument
            data: Any = cleanup.enter_context(open(file, "rb", closefd=file is argument))
            is_seekable = data.seekable()
            if data.peek(2).startswith(b"\x1f\x8b"):
                data = gzip.GzipFile(fileobj=data)
            text = io.TextIOWrapper(data, encoding_of(data.peek(2)), errors="replace")
            yield Source(name, cleanup.enter_context(text), is_seekable)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', 0) or error}.") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply to be a workload.") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def statements(lines: Iterable[str]) -> Iterator[tuple[range, str]]:
    """Each line with its number. One that a backslash or YAML continues has several numbers."""
    held: list[str] = []
    length, indent, number = 0, None, 0
    for number, line in enumerate(lines, start=1):
        if indent is not None and not _continues_item(line, indent):
            yield range(number - len(held), number), "\n".join(held)
            held, length, indent = [], 0, None
        if not held and line[-1:] != "}" and (item := _YAML_ITEM.match(line)):
            indent = len(item[1])
        if indent is not None or (line[-1:] == "\\" and not is_comment(line)):
            held.append(line if indent is not None else line[:-1])
            _check_length(number, length := length + len(line) + 1)
        elif held:
            yield range(number - len(held), number + 1), " ".join([*held, line])
            held, length = [], 0
        else:
            yield range(number, number + 1), line
    if held:
        yield (
            range(number + 1 - len(held), number + 1),
            (" " if indent is None else "\n").join(held),
        )


def is_comment(line: str) -> bool:
    """A row whose first cell is a spreadsheet's error, such as #N/A, is a row."""
    return line.lstrip()[:1] == "#" and not _SPREADSHEET_ERROR.match(line)


def _continues_item(line: str, indent: int) -> bool:
    more = _YAML_MORE.match(line)
    return len(more[1]) > indent if more else line.strip() in ("", "}") or is_comment(line)


def _plain(line: str) -> str:
    """Files that were joined have byte-order marks inside, a terminal's log has colours, and a
    line copied from a web page has no-break spaces."""
    line = line.replace("\xa0", " ")
    return (_COLOUR.sub("", line) if "\x1b" in line else line).rstrip().lstrip("\ufeff")


def _check_length(number: int, length: int) -> None:
    if length > LONGEST_LINE:
        raise InputError(f"line {number} has over {LONGEST_LINE:,} characters, which is the limit.")
