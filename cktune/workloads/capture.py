"""Recording a PyTorch program's GEMMs and convolutions as a workload."""

import os
import threading
import warnings
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cktune.errors import DeviceError, InputError
from cktune.files import replace_file
from cktune.model.problems import AnyProblem
from cktune.model.reading import Reading
from cktune.outputs import FileKind, check_outputs
from cktune.wording import counted
from cktune.workloads.formats import pytorch
from cktune.workloads.formats.aten import HIDDEN_PRODUCT
from cktune.workloads.problems import problem_of, workload_of
from cktune.workloads.readings import WorkloadCall
from cktune.workloads.saving import as_csv


class Capture:
    """What `capture` has seen so far."""

    def __init__(self) -> None:
        self._seen: Counter[Reading] = Counter()
        self._skipped: Counter[str] = Counter()
        self._lock = threading.Lock()  # Autograd has a thread for each GPU.

    @property
    def problems(self) -> dict[AnyProblem, int]:
        """The problems that cktune can run, and how often each was called."""
        skipped: Counter[str] = Counter()
        for reading, count in self._seen.items():
            if reason := reading.why_not_runnable():
                skipped[reason] += count
        for reason, count in skipped.items():
            warnings.warn(f"Skipping {counted(count, 'call')}: {reason}", stacklevel=2)
        return {item.problem: item.count for item in workload_of(self._calls())}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as cktune's CSV."""
        if not self._seen:
            raise InputError("No GEMM or convolution was captured, so there is nothing to save.")
        check_outputs([(Path(path), FileKind.WORKLOAD)])
        replace_file(Path(path), as_csv(self._calls()).encode())

    def restricted_to(self, problems: Container[AnyProblem]) -> "Capture":
        """A copy with only the calls of these problems."""
        restricted = Capture()
        for reading, count in self._seen.items():
            if not reading.why_not_runnable() and problem_of(reading) in problems:
                restricted._seen[reading] = count
        return restricted

    def _calls(self) -> list[WorkloadCall]:
        return [WorkloadCall(reading, count) for reading, count in self._seen.items()]

    def _record(self, operator: Any, arguments: Any, options: Any, result: Any) -> None:
        try:
            readings = pytorch.read(operator, arguments, options, result)
        except InputError as error:
            self._skip(operator, str(error))
        else:
            with self._lock:
                self._seen.update(readings)

    def _skip(self, operator: Any, reason: str) -> None:
        with self._lock:
            self._skipped[f"{operator.overloadpacket}: {reason}"] += 1


@contextmanager
def capture() -> Iterator[Capture]:
    """Records the GEMMs and convolutions that PyTorch runs inside, on any device, `meta` too."""
    try:
        import torch
    except ModuleNotFoundError:
        raise DeviceError("capture() needs PyTorch. Install it with pip install torch.") from None
    from cktune.workloads.meta_device import fused_operators_kept_whole

    captured, was_fused = Capture(), torch.backends.mha.get_fastpath_enabled()
    # The fast path runs a whole transformer layer as one operator, which hides its GEMMs.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with fused_operators_kept_whole(), _observer(captured):
            yield captured
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    for reason, count in captured._skipped.items():
        warnings.warn(f"Skipped {counted(count, 'call')} of {reason}", stacklevel=3)


def _observer(captured: Capture) -> Any:
    """It sits below autograd and autocast, so it sees backward passes and the types that run."""
    from torch import DispatchKey
    from torch.overrides import enable_reentrant_dispatch
    from torch.utils._python_dispatch import TorchDispatchMode

    from cktune.workloads.meta_device import is_fused_on_a_gpu

    class Observer(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(
            self, operator: Any, types: Any, arguments: Any = (), options: Any = None
        ) -> Any:
            options = options or {}
            if is_fused_on_a_gpu(operator, arguments):
                captured._skip(operator, HIDDEN_PRODUCT)
                return operator(*arguments, **options)
            # In inference mode `linear`, `matmul` and `conv2d` arrive whole. Their C++ must run
            # in the caller's state, since it chooses between mm and bmm by `requires_grad`.
            if pytorch.is_composite(operator):
                with self, enable_reentrant_dispatch():
                    key = DispatchKey.CompositeImplicitAutograd
                    return operator._op_dk(key, *arguments, **options)
            result = operator(*arguments, **options)
            captured._record(operator, arguments, options, result)
            return result

    return Observer()
