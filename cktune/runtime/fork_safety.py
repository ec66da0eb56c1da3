"""Locks that are safe across `os.fork`.

A child process has only the thread that forked. An ordinary lock that another thread held at that
moment stays held in the child, which waits for it for ever.
"""

import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

Lock = TypeVar("Lock")

_freed_in_child: "weakref.WeakSet[Any]" = weakref.WeakSet()


def freed_in_child(lock: Lock) -> Lock:
    """Returns the `Lock` or `RLock`, which a child will find free unless its own thread holds it.

    What the lock guards must be usable wherever the thread that held it was cut off.
    """
    _freed_in_child.add(lock)
    return lock


def lock_delaying_fork() -> AbstractContextManager[bool]:
    """A lock for native code that must not be cut off: a fork waits until it is free.

    It lasts as long as the process. Take no other lock while holding it.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def _free_locks() -> None:
    for lock in [*_freed_in_child, *_cached_property_locks()]:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # As the standard library does for its own locks.


def _cached_property_locks() -> list[Any]:
    """In Python 3.11 a cached property holds a lock while it computes, which may be to compile."""
    if sys.version_info >= (3, 12):
        return []
    modules = [module for name, module in sys.modules.items() if name.startswith("cktune.")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    members = [member for each in classes for member in vars(each).values()]
    return [vars(member)["lock"] for member in members if isinstance(member, cached_property)]


os.register_at_fork(after_in_child=_free_locks)
