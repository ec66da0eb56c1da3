"""Verifying a user's kernel on a problem, before a dispatcher first chooses it there.

Nothing else shows that it is right there. Its constraints may omit a limit, and its source may
have been edited since it was ranked.
"""

from cktune.errors import CompileError, InputError, KernelRaisedError
from cktune.model.accuracy import Accuracy
from cktune.model.problems import AnyProblem
from cktune.runtime.device import Device
from cktune.runtime.executable import Executable
from cktune.verify.checks import Checks
from cktune.verify.verifier import KernelUnderTest, Verifier

_streams: dict[Device, int] = {}
"""The checks keep off the caller's streams."""


def why_not_verified(
    executable: Executable, problem: AnyProblem, device: Device, accuracy: Accuracy
) -> str | None:
    """Runs both passes of `cktune verify` on test data, and waits for them."""
    if device not in _streams:
        _streams[device] = device.create_stream()
    try:
        checks = Checks(device, problem, _streams[device])
        kernel = KernelUnderTest(checks, executable, executable.workspace_bytes, accuracy)
        fault = Verifier(checks).fault(kernel)
    except InputError as error:
        return f"it cannot be verified: {str(error).removesuffix('.')}"
    except CompileError as error:
        return f"it does not compile: {error}"
    except KernelRaisedError as error:
        return f"it failed: {error}"
    return fault and f"it is wrong {fault}"
