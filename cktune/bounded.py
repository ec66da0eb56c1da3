"""A dictionary with a size limit, for caches that a long-running server would grow for ever."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(OrderedDict[Key, Value]):
    """When it is full, storing a new key drops the key that was stored longest ago.

    Reading does not reorder it. So unlike in an LRU cache, a read on a launch's path needs no lock
    and runs no Python code. Dropping a value only removes this reference to it.
    """

    def __init__(self, limit: int = 256) -> None:
        super().__init__()
        self._limit = limit

    def __setitem__(self, key: Key, value: Value) -> None:
        self.pop(key, None)
        super().__setitem__(key, value)
        while len(self) > self._limit:
            self.popitem(last=False)
