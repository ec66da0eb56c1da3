"""The errors cktune raises on purpose. Each carries the command line's exit code."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class CktuneError(Exception):
    """The base of every error whose message is meant for the user."""

    exit_code = 1


class InputError(CktuneError, ValueError):
    """An argument or a file is wrong."""

    exit_code = 2


class NewerFormatError(InputError):
    """A file is from a later release."""


class NoKernelError(CktuneError, LookupError):
    """No kernel serves the problem, or the one asked for does not."""


class CompileError(CktuneError, RuntimeError):
    """A kernel did not compile, or compiled to code known to be slow."""


class KernelRaisedError(CktuneError, RuntimeError):
    """A Python kernel raised an exception, which is this one's cause."""


class DeviceError(CktuneError, RuntimeError):
    """A device, driver or compiler is missing or has failed."""

    exit_code = 3


class UnsupportedGpuError(DeviceError):
    """cktune has no kernels for this GPU, though it may have for the next one."""


class NotComparableError(CktuneError):
    """Stored results come from an unlike device."""

    exit_code = 4


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the imports of an optional feature."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DeviceError(
            f"{error.name} is missing. Install the {name} extra: in a clone of cktune, run "
            f'pip install ".[{name}]".'
        ) from None


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name outside a closed list, with the likeliest intended one."""
    names = list(known)
    close = difflib.get_close_matches(str(name).lower(), names, n=1)
    guess = f" Did you mean {close[0]}?" if close else ""
    return InputError(f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(names)}.")
