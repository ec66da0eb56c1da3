"""A cuBLASLt algorithm's configuration, which is all that its id holds."""

import re
from typing import NamedTuple, Self

PROVIDER = "cublaslt"

# cublasLtReductionScheme_t. The other schemes keep partial sums in C's type.
REDUCE_NONE, REDUCE_IN_COMPUTE_TYPE = 0, 2


class Algorithm(NamedTuple):
    """The fields are in the order of cublasLtMatmulAlgoConfigAttributes_t."""

    algo: int
    tile: int
    splitk: int
    reduction: int
    swizzle: int
    custom: int
    stages: int
    inner: int
    cluster: int

    @property
    def id(self) -> str:
        return f"{PROVIDER}:" + "_".join(f"{name}{value}" for name, value in self._asdict().items())

    @classmethod
    def parse(cls, kernel_id: str) -> Self | None:
        match = _ID.fullmatch(kernel_id)
        if match is None:
            return None
        algorithm = cls(*map(int, match.groups()))
        fits = max(algorithm.inner, algorithm.cluster) < 2**16
        return algorithm if fits and algorithm.id == kernel_id else None

    @property
    def rounds_partial_sums(self) -> bool:
        return self.reduction not in (REDUCE_NONE, REDUCE_IN_COMPUTE_TYPE)

    def with_split(self, parts: int) -> Self:
        """Partial sums stay in the compute type, so it is as accurate as an unsplit kernel."""
        reduction = REDUCE_IN_COMPUTE_TYPE if parts > 1 else REDUCE_NONE
        return self._replace(splitk=parts, reduction=reduction)


_ID = re.compile(f"{PROVIDER}:" + "_".join(f"{name}(-?[0-9]{{1,9}})" for name in Algorithm._fields))
