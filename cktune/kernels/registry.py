"""The registry: the kernels that a dispatcher may choose from."""

import json
import os
import threading
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import ClassVar, Self

from cktune import files
from cktune.errors import InputError
from cktune.kernels import schema
from cktune.kernels.families import families
from cktune.kernels.kernel import Kernel
from cktune.kernels.key import KernelKey
from cktune.kernels.sets import KernelSet
from cktune.kernels.user.key import UserKey
from cktune.model.arch import architectures
from cktune.model.types import Direction
from cktune.outputs import FileKind, check_outputs
from cktune.runtime.discovery import resolve_arch
from cktune.runtime.fork_safety import freed_in_child


class Priority(IntEnum):
    LOW = 0
    NORMAL = 1
    HIGH = 2


class Registry:
    """Kernels by architecture and id. Every method is safe to call from any thread."""

    _shared: ClassVar[dict[str, "Registry"]] = {}

    def __init__(self, name: str = "unnamed") -> None:
        self.name = name
        self._entries: dict[tuple[str, str], tuple[Kernel, Priority]] = {}
        self._lock = freed_in_child(threading.Lock())
        self._revision = 0  # Tells dispatchers that their choices may be out of date.

    @classmethod
    def named(cls, name: str) -> "Registry":
        """The one registry of that name in this process, made on first use."""
        return cls._shared.setdefault(name, Registry(name))

    @classmethod
    def default(cls) -> "Registry":
        return cls.named("default")

    def register_kernel(self, kernel: Kernel, priority: Priority | None = None) -> bool:
        """False, and no change, when the id is already there at this priority or a higher one.

        The default is High for a kernel from the user's own source, and otherwise Normal.
        """
        if not isinstance(kernel, Kernel):
            raise InputError(f"register_kernel takes a Kernel, not {kernel!r}. Use Kernel(key).")
        if priority is None:
            priority = Priority.HIGH if kernel.origin.is_user_code else Priority.NORMAL
        with self._lock:
            present = self._entries.get((kernel.arch, kernel.id))
            if present and present[1] >= priority:
                return False
            self._entries[kernel.arch, kernel.id] = kernel, Priority(priority)
            self._revision += 1
            return True

    def register_set(
        self,
        kernel_set: KernelSet | str | os.PathLike[str],
        arch: str | None = None,
        priority: Priority | None = None,
    ) -> int:
        """Registers a set's kernels for one architecture, and returns how many were taken."""
        loaded = kernel_set if isinstance(kernel_set, KernelSet) else KernelSet.load(kernel_set)
        return sum(self.register_kernel(Kernel(key), priority) for key in loaded.expand(arch))

    def lookup(self, wanted: str | KernelKey, arch: str | None = None) -> Kernel | None:
        """By key or id. An id that several architectures share needs `arch`."""
        if isinstance(wanted, KernelKey):
            return self.lookup(wanted.id, wanted.arch)
        archs = architectures() if arch is None else [resolve_arch(arch)]
        with self._lock:
            found = [self._entries[a, wanted][0] for a in archs if (a, wanted) in self._entries]
        if len(found) > 1:
            raise InputError(
                f"{wanted} is registered for {', '.join(k.arch for k in found)}. Pass arch."
            )
        return found[0] if found else None

    def entries(self) -> list[tuple[Kernel, Priority]]:
        """Highest priority first, then in an order that does not depend on registration."""
        with self._lock:
            entries = list(self._entries.values())
        return sorted(entries, key=_first_fit_order)

    def filter(
        self,
        predicate: Callable[[Kernel], bool] = bool,
        *,
        arch: str | None = None,
        direction: str | None = None,
    ) -> list[Kernel]:
        """The kernels that meet all that is given. The registry keeps the others."""
        name, way = arch and resolve_arch(arch), direction and Direction.of(direction)
        return [
            kernel
            for kernel in self
            if name in (None, kernel.arch)
            and way in (None, kernel.key.signature.direction)
            and predicate(kernel)
        ]

    def filter_by_arch(self, arch: str) -> int:
        """Removes every other architecture's kernels, as CK's does, and returns how many."""
        kept = resolve_arch(arch)
        with self._lock:
            before = len(self._entries)
            self._entries = {key: entry for key, entry in self._entries.items() if key[0] == kept}
            self._revision += 1
            return before - len(self._entries)

    def clear(self) -> None:
        with self._lock:
            self._entries = {}
            self._revision += 1

    def count(self) -> int:
        return len(self._entries)

    __len__ = count

    def __iter__(self) -> Iterator[Kernel]:
        return (kernel for kernel, _ in self.entries())

    def export_json(self, statistics: bool = True) -> str:
        """CK's schema, with what that lacks under `cktune` keys."""
        entries = [(kernel, priority.name.lower()) for kernel, priority in self.entries()]
        return files.to_json(schema.write(self.name, entries, statistics)) + "\n"

    def export_json_to_file(self, path: str | os.PathLike[str], statistics: bool = True) -> None:
        """Refuses to replace a source of these kernels, or a stored file of another kind."""
        sources = [kernel.key.recipe.source for kernel in self if isinstance(kernel.key, UserKey)]
        check_outputs([(Path(path), FileKind.REGISTRY)], sources)
        files.replace_file(Path(path), self.export_json(statistics).encode())

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls._read(text, "The text")

    @classmethod
    def from_json_file(cls, path: str | os.PathLike[str]) -> Self:
        return cls._read(files.read_text(Path(path)), path)

    @classmethod
    def _read(cls, text: str, origin: object) -> Self:
        with files.parsing(origin, "registry export"):
            name, entries = schema.read(json.loads(text))
            registry = cls(name)
            for kernel, priority in entries:
                registry.register_kernel(kernel, Priority[priority.upper()])
        return registry


def _first_fit_order(entry: tuple[Kernel, Priority]) -> tuple[int, int, int, int, str, str]:
    """Within a family, plain kernels with large tiles come first: they suit the most work."""
    kernel, priority = entry
    tile = kernel.key.algorithm.tile
    family = -1 if kernel.origin.is_user_code else families().index(kernel._family)
    return -priority, family, kernel.key.signature.split_k, -tile.m * tile.n, kernel.arch, kernel.id
