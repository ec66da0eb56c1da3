from cktune.compile import cache
from cktune.model.source import Source
from tests.support import CPU, python

_LOAD = """
import ctypes, sys
from cktune import host
for path in sys.argv[1:]:
    ctypes.CDLL(path)
    host.check_one_hip_runtime()
    print("fine")
"""


def test_a_second_hip_runtime_in_the_process_is_refused_with_the_fix(tmp_path):
    libraries = [tmp_path / folder / "libamdhip64.so" for folder in ("rocm", "torch")]
    for library in libraries:
        library.parent.mkdir()
        library.write_bytes(cache.compiled(Source("int unused;", CPU)).binary)
    done = python("-c", _LOAD, *libraries)
    assert (done.out, "Set ROCM_PATH to the folder of the torch package" in done.err) == (
        "fine\n",
        True,
    )
