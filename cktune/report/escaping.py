"""Keeping users' names and compilers' messages as text, in each kind of output."""

import re


def printable(text: str) -> str:
    """One line, with nothing that a terminal would obey or XML would refuse."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def markdown(text: str) -> str:
    """As plain words. Safe in a table's cell."""
    return re.sub(r"[^\w ,.:()%'-]|_|[.:](?=[^\s\d])", lambda c: f"&#{ord(c[0])};", printable(text))


def markdown_code(text: str) -> str:
    """As code, in which not even an address or an @name becomes a link. Safe in a table's cell."""
    line = printable(text)
    plain = line.strip() and not re.search(r"[`|\\<]", line)
    return f"`{line}`" if plain else f"<code>{markdown(line)}</code>"
