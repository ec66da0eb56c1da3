"""The value of `--m`: sizes and ranges of sizes, separated by commas."""

from cktune.errors import InputError
from cktune.model.cells import whole

_POWERS_OF_TWO = [2**exponent for exponent in range(60)]
# Up to a few tiles of rows, the best tile follows M closely. Beyond that the winners seldom change.
_TILE_EDGES = [48, 96, 192, 384]
_LADDER = sorted(_POWERS_OF_TWO + _TILE_EDGES)


def read_sizes(text: str) -> tuple[int, ...]:
    """In the order written, without repeats."""
    sizes = [size for part in text.split(",") for size in _read_part(part.strip())]
    if min(sizes) < 1:
        raise InputError(f"--m is {text}, and each M must be at least 1.")
    return tuple(dict.fromkeys(sizes))


def _read_part(part: str) -> list[int]:
    """A range stands for its two ends and the ladder's sizes between them."""
    if ".." not in part:
        return [whole("--m", part)]
    ends = [end.strip() for end in part.split("..")]
    if len(ends) != 2 or not all(ends) or "..." in part:
        raise InputError(f"--m has the range {part!r}. Write FIRST..LAST, such as 1..8192.")
    first, last = (whole("An end of a range in --m", end) for end in ends)
    if first > last:
        raise InputError(f"--m has the range {part!r}, which runs downward. Write {last}..{first}.")
    return [first, *(size for size in _LADDER if first < size < last), last]
