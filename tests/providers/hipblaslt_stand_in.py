"""Building the stand-in for hipBLASLt from the declarations that hip-python ships."""

import re
import subprocess
from pathlib import Path

from tests.amd import unavailable

FIRST_CHOICE, SPLIT, WRONG, FASTEST = (f"hipblaslt:{i}" for i in (70011, 300662, 417, 56537))
VERSIONS = {"version": "100201", "revision": "5b515cf1bc"}


def build(folder, on_hip_runtime=False):
    """Into `folder`/lib. Without the stand-in HIP runtime, which must be there, it runs at once."""
    (folder / "lib").mkdir(exist_ok=True)
    (folder / "hipblaslt_declarations.h").write_text(_header())
    source = Path(__file__).with_name("stand_in_hipblaslt.cpp")
    command = ["c++", "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{folder}", source]
    if on_hip_runtime:
        command += ["-DON_HIP_RUNTIME", folder / "lib/libamdhip64.so"]
    subprocess.run([*command, "-o", folder / "lib/libhipblaslt.so"], check=True)


def _header():
    """Structs and prototypes come from cyhipblaslt.pxd, and enums from the compiled bindings."""
    try:
        from hip import hip, hipblas, hipblaslt
    except ImportError:
        unavailable("needs hip-python's bindings of hipBLASLt: pip install '.[amd]'")
    text = Path(hipblaslt.__file__).with_name("cyhipblaslt.pxd").read_text()
    text = re.sub(r"\s*#.*", "", text)
    enums = [getattr(hipblaslt, name) for name in re.findall(r"ctypedef enum (\w+):", text)]
    enums += [hip.hipDataType, hipblas.hipblasStatus_t, hipblas.hipblasOperation_t]
    enums += [hipblas.hipblasComputeType_t]
    lines = ["#include <cstddef>", "#include <cstdint>", "typedef struct Stream* hipStream_t;"]
    for enum in enums:
        members = ", ".join(f"{name} = {int(value)}" for name, value in enum.__members__.items())
        lines.append(f"enum {enum.__name__} {{ {members} }};")
    for name, body in re.findall(r"def struct (\w+):((?:\s*\n {8}.+)+)", text):
        fields = " ".join(f"{field.strip()};" for field in body.splitlines() if field.strip())
        lines.append(f"struct {name} {{ {fields} }};")
    lines += [f"typedef {alias};" for alias in re.findall(r"(?m)ctypedef (?!bint)([^:\n]+)$", text)]
    prototypes = re.findall(r"(?m)^cdef (hipblasStatus_t \w+\(.*\)) except", text)
    return "\n".join([*lines, *(f'extern "C" {prototype};' for prototype in prototypes), ""])
