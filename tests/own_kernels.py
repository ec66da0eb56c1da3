"""Kernel sets over small source files, as a user would write them."""

import json
import textwrap

from cktune import DeviceError
from cktune.compile.toolchains import toolchain_for
from tests.amd import unavailable

_HOST = """
#include <cstdlib>
#include <unistd.h>
static int calls = 0;
void multiply(long m, int n, int k, const float* a, const float* b, float* c) {{
  ++calls;
  {before};
  for (long i = 0; i < m; ++i) {{
    for (int j = 0; j < n; ++j) {{
      volatile float sum = 0;
      for (int p = 0; p < {depth}; ++p) sum = sum + a[i * k + p] * b[j * k + p];
      c[i * n + j] = sum;
    }}
  }}
  {after};
}}
int main() {{}}
"""


def host_source(before="", depth="k", after=""):
    return _HOST.format(before=before, depth=depth, after=after)


def write_set(folder, text=None, file="mine.cpp", **fields):
    """Writes the source, and a set of it beside it. A field of None is left out."""
    (folder / file).write_text(text or host_source())
    table = {
        "source": file,
        "entry": "multiply",
        "dtype": "fp32",
        "layout": "rcr",
        "arguments": ["long(m)", "n", "k", "a", "b", "c"],
    }
    return _write_table((folder / file).with_suffix(".toml"), table | fields)


def write_python_set(folder, body="torch.mm(a, b, out=c)", top="", **fields):
    """Writes mine.py and its set. `top` runs on import, and the body starts on line 4."""
    parameters = ", ".join(["a", "b", "c", *fields.get("constants", ()), "**named"])
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    text = f"import os, time, torch\n{top}\ndef product({parameters}):\n{body}\n"
    (folder / "mine.py").write_text(text)
    table = {"python": "mine.py:product", "dtype": "fp32", "layout": "rcr"}
    return _write_table(folder / "mine.toml", table | fields)


def _write_table(path, table):
    lines = [f"{name} = {_toml(v)}" for name, v in table.items() if v is not None]
    path.write_text("\n".join(["[[kernels]]", *lines, ""]))
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name} = {_toml(v)}" for name, v in value.items()) + "}"
    return json.dumps(value)


def need_toolchain(arch):
    try:
        toolchain_for(arch)
    except DeviceError as error:
        unavailable(str(error))
