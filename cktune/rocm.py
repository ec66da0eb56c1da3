"""Choosing one installation of ROCm for the process, and making hip-python load from it.

Two copies of the HIP runtime share neither streams nor graphs. PyTorch always loads its own, even
if it is imported after cktune, so cktune takes whichever PyTorch would.
"""

import ctypes
import ctypes.util
import importlib
import importlib.util
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from cktune.errors import DeviceError

SYSTEM_ROCM = Path("/opt/rocm")

RUNTIME = "amdhip64"
_LIBRARIES = RUNTIME, "hiprtc", "hipblaslt"


def library_path(name: str) -> Path | None:
    """The file of a library such as `hiprtc`. None if the chosen installation lacks it."""
    if folder := _packaged_folder():
        return _file_in(folder, name) or _in_pip_packages(folder, name)
    folders = [*(Path(path).parent for path in sorted(loaded_runtimes())), system_folder() / "lib"]
    return next(filter(None, (_file_in(folder, name) for folder in folders)), None)


def system_folder() -> Path:
    """Where a ROCm that is not part of a Python package would be."""
    return named_folder() or SYSTEM_ROCM


def named_folder() -> Path | None:
    named = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME")
    return Path(named) if named else None


def is_packaged() -> bool:
    """Whether the chosen installation is PyTorch's wheel or AMD's pip packages."""
    return _packaged_folder() is not None


def loaded_runtimes() -> set[str]:
    """The paths of the HIP runtime libraries that this process has loaded."""
    try:
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return set()
    return set(re.findall(r"/.*/libamdhip64\.so\S*", mappings))


def check_one_runtime() -> None:
    if len(copies := loaded_runtimes()) > 1:
        raise DeviceError(
            f"Two HIP runtimes are loaded ({' and '.join(sorted(copies))}), so cktune cannot order "
            "its work with PyTorch's. Import torch before any other library that uses HIP, and "
            "install hip-python 10 or later."
        )


@cache
def redirect_bindings() -> None:
    """Call it before hip-python's first call, which is when it loads a library.

    Version 10 knows nothing of PyTorch's wheels, and has no setting that outranks AMD's pip
    packages. So the function that it asks for a library's path is replaced.
    """
    if not _has_bindings_10():
        return
    paths: Any = importlib.import_module("rocm.bindings.util.paths")
    usual_path = paths.get_library_path

    def get_library_path(name: str, *arguments: Any, **options: Any) -> bytes:
        if name in _LIBRARIES:
            return os.fsencode(_path_to_load(name))
        return bytes(usual_path(name, *arguments, **options))

    paths.get_library_path = get_library_path


def _has_bindings_10() -> bool:
    """Version 7 gives a bare name to the dynamic loader, and cannot be redirected."""
    try:
        return importlib.util.find_spec("rocm.bindings.util.paths") is not None
    except ImportError:
        return False


def _path_to_load(name: str) -> Path | str:
    path, folder = library_path(name), _packaged_folder()
    if folder is None:
        return path or _name_for_loader(name)
    if path is None:  # Another installation's copy might bring its own runtime with it.
        raise OSError(f"lib{name}.so is not among the ROCm libraries of {folder.parent}")
    # hiprtc opens the compiler by a versioned name, which PyTorch's wheel has no file for. The
    # dynamic loader also matches that name with a library that is already loaded.
    if name == "hiprtc" and (compiler := _file_in(folder, "amd_comgr")):
        ctypes.CDLL(str(compiler))
    return path


def _name_for_loader(name: str) -> str:
    """A distribution's package has only the versioned name, unless its -dev package is there."""
    unversioned = f"lib{name}.so"
    with suppress(OSError):
        ctypes.CDLL(unversioned)
        return unversioned
    return ctypes.util.find_library(name) or unversioned


def _packaged_folder() -> Path | None:
    """The folder of a Python package's runtime, unless only some other runtime is loaded."""
    loaded = loaded_runtimes()
    for package in ("torch", "_rocm_sdk_core"):
        for folder in _library_folders(package):
            runtime = _file_in(folder, RUNTIME)
            if runtime and (not loaded or str(runtime.resolve()) in loaded):
                return folder
    return None


def _library_folders(package: str) -> list[Path]:
    """This does not import the package."""
    spec = importlib.util.find_spec(package)
    return [Path(place, "lib") for place in (spec and spec.submodule_search_locations) or ()]


def _file_in(folder: Path, name: str) -> Path | None:
    """The unversioned name sorts first. AMD's pip packages have only versioned ones."""
    return min(folder.glob(f"lib{name}.so*"), default=None)


def _in_pip_packages(runtime_folder: Path, name: str) -> Path | None:
    """AMD's math libraries are in a package for each family of GPUs, which `rocm_sdk` chooses."""
    if runtime_folder.parent.name != "_rocm_sdk_core":
        return None
    # Some releases raise UnboundLocalError for a package that is not installed.
    with suppress(ImportError, OSError, UnboundLocalError):
        return Path(importlib.import_module("rocm_sdk").find_libraries(name)[0])
    return None
