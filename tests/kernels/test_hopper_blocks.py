"""The Hopper building blocks serve a kernel other than the GEMM."""

from functools import partial
from pathlib import Path

from cktune import Kernel, KernelKeyBuilder, Problem
from cktune.kernels.hopper.config import choices_struct
from cktune.kernels.hopper.geometry import Geometry
from cktune.model.source import Source
from tests.tensors import assert_right

PATH = Path(__file__).with_name("second_hopper_kernel.hip")


def test_a_kernel_with_its_own_schedule_is_right_on_the_emulator(monkeypatch):
    builder = KernelKeyBuilder().tile(64, 64, 64).epilogue("default").persistent(False).stages(2)
    kernel = Kernel(builder.dependent_launch("off").build("sm90"))
    source = Source.assemble(str(PATH), "sm90", generated=choices_struct(Geometry(kernel.key)))
    asked = []

    def second_source(*arguments):
        asked.append(arguments)
        return source

    monkeypatch.setattr(kernel, "source", second_source)
    assert_right(partial(kernel.run, device="emu:sm90"), Problem(150, 136, 200), arch="sm90")
    assert asked
