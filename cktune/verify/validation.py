"""The outcome of comparing an output with a reference, and that comparison for host arrays."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from cktune.errors import InputError


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]
    found: float
    expected: float
    bound: float
    operand: str = "C"


@dataclass(frozen=True)
class Validation:
    """True when every element is within its bound. `str()` names the worst one otherwise."""

    checked: int
    wrong: int = 0
    worst: Mismatch | None = None

    def __bool__(self) -> bool:
        return self.wrong == 0

    def __str__(self) -> str:
        if (worst := self.worst) is None:
            return f"all {self.checked:,} elements are right"
        margin = f"within {worst.bound:.3g}" if worst.bound else "exactly"
        return (
            f"{self.wrong:,} of {self.checked:,} elements wrong; the worst is "
            f"{worst.operand}{list(worst.index)} "
            f"= {worst.found:.7g}, which should be {worst.expected:.7g} {margin}"
        )


def validate_result(
    result: npt.ArrayLike, reference: npt.ArrayLike, rtol: float = 1e-3, atol: float = 1e-3
) -> Validation:
    """Holds each element to `atol + rtol * |reference|`. NaN and infinity fail."""
    if np.iscomplexobj(result) or np.iscomplexobj(reference):
        raise InputError("An array is complex. Compare the real and the imaginary parts in turn.")
    found, expected = np.asarray(result, np.float64), np.asarray(reference, np.float64)
    if found.shape != expected.shape:
        raise InputError(f"The result has shape {found.shape}, the reference {expected.shape}.")
    with np.errstate(invalid="ignore"):
        bound = atol + rtol * np.abs(expected)
        excess = np.nan_to_num(np.abs(found - expected) - bound, nan=np.inf)
    if not (wrong := int(np.count_nonzero(excess > 0))):
        return Validation(found.size)
    at = tuple(map(int, np.unravel_index(np.argmax(excess), found.shape)))
    worst = Mismatch(at, float(found[at]), float(expected[at]), float(bound[at]))
    return Validation(found.size, wrong, worst)
