"""The settings in a config.json, each checked as it is taken."""

from collections.abc import Mapping
from typing import Any

from cktune.errors import InputError
from cktune.model.cells import whole


class Config:
    def __init__(self, settings: Any, name: str = "the configuration") -> None:
        if not isinstance(settings, dict):
            raise InputError(f"{name} must be a JSON object.")
        self._settings: dict[str, Any] = settings
        self._name = name

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self._settings}, self._name)

    def get(self, name: str) -> Any:
        return self._settings.get(name)

    def names(self) -> list[str]:
        return list(self._settings)

    def section(self, name: str) -> "Config | None":
        return None if self.get(name) is None else Config(self.get(name), name)

    def integer(self, name: str, default: int | None = None) -> int:
        """`default` serves where the setting is absent or null."""
        if self.get(name) is not None:
            return _integer(name, self.get(name))
        if default is None:
            raise InputError(f"{self._name} has no {name}.")
        return default

    def size(self, name: str, default: int | None = None) -> int:
        if (size := self.integer(name, default)) < 1:
            raise InputError(f"{name} is {size}, but must be at least 1.")
        return size

    def size_or_null(self, name: str) -> int | None:
        """For a setting that must be stated, since its absence does not mean what null does."""
        return None if name in self._settings and self.get(name) is None else self.size(name)

    def switch(self, name: str, default: bool = False) -> bool:
        if (state := self.get(name)) not in (None, True, False):
            raise InputError(f"{name} must be true or false.")
        return default if state is None else bool(state)

    def word(self, name: str, default: str = "") -> str:
        if not isinstance(word := self.get(name) or default, str):
            raise InputError(f"{name} must be a string.")
        return word[:100].strip().lower()

    def strings(self, name: str) -> list[str]:
        if not all(isinstance(item, str) for item in self._list(name)):
            raise InputError(f"{name} must be a list of strings.")
        return self._list(name)

    def string_lists(self, name: str) -> list[list[str]]:
        return [Config({name: group}).strings(name) for group in self._list(name)]

    def integers(self, name: str) -> list[int]:
        return [_integer(f"an item of {name}", item) for item in self._list(name)]

    def _list(self, name: str) -> list[Any]:
        if not isinstance(items := self.get(name) or [], list):
            raise InputError(f"{name} must be a list.")
        return items


def _integer(name: str, value: Any) -> int:
    return whole(name, str(value)[:40].strip())
