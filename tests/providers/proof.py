"""Running both passes of the verifier on a candidate, in this process."""

from functools import lru_cache

from cktune.model.plan import ALIGNED
from cktune.verify.checks import Checks
from cktune.verify.verifier import KernelUnderTest, Verifier


@lru_cache(1)
def verifier_of(problem, device):
    return Verifier(Checks(device, problem, device.create_stream()))


def fault_of(candidate, problem, device, accuracy=None):
    """By default it is held to the accuracy that it declares."""
    verifier, executable = (
        verifier_of(problem, device),
        candidate.executable(problem, device, ALIGNED),
    )
    accuracy = candidate.accuracy(problem) if accuracy is None else accuracy
    kernel = KernelUnderTest(verifier.checks, executable, executable.workspace_bytes, accuracy)
    return verifier.fault(kernel)
