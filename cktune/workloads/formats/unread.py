"""Flags, keys and columns that no reader takes, and that may change the work.

Other tools gain settings with each release, and people add columns of their own. Most are about
timing or are labels. One whose name speaks of the arithmetic or of the storage must not be passed
over, or the line would be tuned as another problem.
"""

import re
from collections.abc import Collection
from functools import lru_cache

from cktune.errors import InputError
from cktune.model.cells import Fields, data_type

_WORK = re.compile(
    r"""
    scale|scaling|quant(?!i[tl])|^q_|zero_?point|amax|spars|bits$|block_?(size|shape)$
    |dtype|precision|accum|rounding|cast_?type|^compute$|(^|_)(fp|int)[468]$
    |^([a-e]|in|input|out|output|w|weight|acc|compute|element)_?type
    |bias|activation|^act(_fn|_type)?$|epilogue|relu|gelu|aux|residual|alpha|beta|expression
    |^g$|groups$|grouped|group_?(size|count)$|expert|batch|broadcast
    |layout|transpose|^trans_?[a-e]$|swizzle|shuffle|stride|^ld[a-e]$|offset
    |^pad|dilation|^filter|^ignored$
    """,
    re.VERBOSE,
)
_RESULT = re.compile(r"(^|[_(\[])(us|ms|time|[tg]flops|speedup|ratio|err|error)($|[_)\]])")
_OFF = re.compile(r"0+([.,]0*)?(x0+)*|-1?|false|no|off|none|null|nan|n/a|default|invalid")
_ONE = re.compile(r"1([.,]0*)?(x1)*")
_OFF_AT_ONE = re.compile(r"g|(num_?)?groups|group_count|strides?|dilations?|batch(es)?|alpha")


def unread_work(fields: Fields, known: Collection[str]) -> list[str]:
    """The names, other than the `known` ones, that are set and may change the work."""
    suspects = (name for name in fields if name not in known and names_work(name))
    return [name for name in suspects if not _is_neutral(name, fields)]


@lru_cache(1024)
def names_work(name: str) -> bool:
    """A result such as `bias_time_us` does not."""
    return bool(_WORK.search(name)) and not _RESULT.search(name)


def _is_neutral(name: str, fields: Fields) -> bool:
    """Whether it is switched off, or only repeats the row's type."""
    value = fields[name].lower()
    if _OFF.fullmatch(value) or (_OFF_AT_ONE.fullmatch(name) and _ONE.fullmatch(value)):
        return True
    try:
        return data_type(value) == fields.type("dtype", "q_dtype_w")
    except InputError:
        return False
