"""The CK headers and the clang that `.ci/install-ck` fetches for the tests."""

from cktune.providers.ck.instance import why_not_installed
from cktune.providers.ck.toolchain import find_toolchain
from tests.amd import CK, unavailable


def link_installation(folder):
    """Makes the folder a ROCm installation that has CK Tile and a compiler."""
    if not (CK / "complete").exists():
        unavailable("needs CK Tile's headers and a clang: run .ci/install-ck $ROCM_PATH")
    for part in ("amdgcn", "bin", "include", "llvm"):
        (folder / part).symlink_to(CK / part)
    return folder


def forget_installation():
    """A process looks for CK only once."""
    find_toolchain.cache_clear()
    why_not_installed.cache_clear()
