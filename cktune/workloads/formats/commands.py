"""Command lines, as the benchmark programs of the vendors' libraries take them."""

import re
from collections.abc import Mapping

from cktune.errors import InputError

_SHELL = re.compile(r"[;|>&#](?<!-#)")
_FLAG = re.compile(r"--?[^\d.=-]")
# Word processors turn one hyphen into an en dash, and two into an em dash.
_TYPOGRAPHY = str.maketrans(
    {"\u2013": "-", "\u2212": "-", "\u2014": "--"} | dict.fromkeys("\"'`\u2018\u2019\u201c\u201d")
)


def arguments(command: str) -> list[str]:
    """The words after the program's name, up to a pipe, a redirection or a comment."""
    if end := _SHELL.search(command):
        command = command[: end.start()]
        if end[0] == ">":
            command = command.removesuffix(" 2")  # The start of `2>`, which redirects stderr.
    return command.translate(_TYPOGRAPHY).split()[1:]


def flags(words: list[str], short: Mapping[str, str]) -> list[tuple[str, str]]:
    """Each flag's long name and its value, which for a switch is `true`.

    Flags that are not known here are taken too, since every release has more.
    """
    pairs: list[tuple[str, str]] = []
    takes_value = False
    for word in words:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            name = flag[2:].lower() if flag[1] == "-" else short.get(flag[1:], flag)
            if flag[1] != "-" and len(flag) > 2:
                name, value, equals = _run_together(flag, short)
            pairs.append((name, value if equals else "true"))
            takes_value = not equals
        elif takes_value:
            pairs[-1], takes_value = (pairs[-1][0], word), False
        else:
            raise InputError(f"{word!r} belongs to no flag. Are two lines run together?")
    return pairs


def _run_together(flag: str, short: Mapping[str, str]) -> tuple[str, str, str]:
    if flag[1] not in short or not flag[2].isdigit():
        raise InputError(f"{flag!r} is not a flag. A long one starts with two hyphens.")
    return short[flag[1]], flag[2:], "="
