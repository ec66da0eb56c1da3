"""No extra may make pip replace an installed PyTorch, or a package that it pins."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

_CUDA_12 = {
    "cuda-bindings": "12.9.4",
    "cuda-toolkit": "12.6.3",
    "nvidia-cuda-nvrtc-cu12": "12.6.85",
}
_CUDA_13 = {"cuda-bindings": "13.0.3", "cuda-toolkit": "13.0.2", "nvidia-cuda-nvrtc": "13.0.88"}
_INSTALLED = {"2.11.0+cu126": _CUDA_12, "2.11.0+cu130": _CUDA_13, "2.9.1+rocm6.4": {}}


@pytest.mark.parametrize("build", _INSTALLED)
def test_each_extra_admits_what_pytorch_has_installed(build):
    installed = {"torch": build, **_INSTALLED[build]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    if build.endswith("cu130"):
        del extras["nvidia-cu12"]  # Its purpose is to choose CUDA 12.
    for lines in (project["dependencies"], *extras.values()):
        for wanted in map(Requirement, lines):
            if wanted.name in installed:
                assert installed[wanted.name] in wanted.specifier, wanted
