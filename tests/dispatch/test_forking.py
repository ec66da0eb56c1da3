"""A child that is forked while another thread launches can launch too."""

import pytest

from tests.support import python


@pytest.mark.parametrize(
    "scenario",
    ["kernel_with_workspace", "vendor_library", "emulator", "first_launch", "patched_layer"],
)
def test_a_child_forked_during_a_launch_computes_its_own_product(scenario):
    if scenario == "patched_layer":
        pytest.importorskip("torch", reason="patches a PyTorch layer")
    done = python("-m", "tests.dispatch.forking_program", scenario)
    assert done.code == 0, done.err
