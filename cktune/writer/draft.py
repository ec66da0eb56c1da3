"""The kernel in progress, which all of its scoped writers share: names, open blocks, arguments."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cktune.errors import InputError
from cktune.writer.arguments import ComponentArgument
from cktune.writer.ir import Node, Statement, Storage, Variable, variables

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


@dataclass(eq=False)
class Block:
    is_loop: bool = False
    statements: list[Statement] = field(default_factory=list)
    declared: set[Variable] = field(default_factory=set)
    open_if: Statement | None = None
    """The last `if` that may still get an `else`."""


class Draft:
    def __init__(self, name: str, threads: int) -> None:
        self.name, self.threads = name, threads
        self.open_blocks = [Block()]
        self.storages: list[Storage] = []
        self.components: dict[Variable, ComponentArgument] = {}
        self.named_sizes: dict[str, Node] = {}
        self.grid: tuple[Node, ...] = ()
        self.ids: tuple[Node, ...] = ()
        self._uses: Counter[str] = Counter()

    def variable_name(self, wish: str) -> str:
        """Names end in _ and a number, so they cannot collide with any keyword or helper."""
        name = wish.lower()
        self._uses[name] += 1
        return f"{name}_{self._uses[name] - 1}"

    def tensor_name(self, wish: str) -> str:
        name = wish
        while any(storage.name == name for storage in self.storages):
            name = self.variable_name(wish)
        return name

    def add_component(self, variable: Variable, argument: ComponentArgument) -> None:
        self.components[variable] = argument
        self.open_blocks[0].declared.add(variable)

    def declare(self, variable: Variable) -> None:
        self.open_blocks[-1].declared.add(variable)

    def emit(self, *statements: Statement) -> None:
        self.open_blocks[-1].statements.extend(statements)

    def check_visible(self, *nodes: Node) -> None:
        for variable in variables(nodes):
            if not any(variable in block.declared for block in self.open_blocks):
                raise InputError(
                    f"{variable.name} belongs to a block that has ended, or to another kernel. "
                    "To carry a value out of a block, assign it to a writer.variable."
                )

    @contextmanager
    def block(self, is_loop: bool = False) -> Iterator[Block]:
        self.open_blocks.append(Block(is_loop))
        try:
            yield self.open_blocks[-1]
        finally:
            self.open_blocks.pop()


def checked_name(name: str) -> str:
    """Names are the only user-supplied text in the generated code."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InputError(f"{name!r} is not a name: a letter, then letters, digits or _.")
    return name
