"""A grouped GEMM problem."""

from collections.abc import Hashable
from dataclasses import dataclass

from cktune.model.matrix import Matrix
from cktune.model.operands import OperandSpec, Role, operand_slots
from cktune.model.plan import Slot, ceil_div
from cktune.model.problem_base import Product, whole
from cktune.model.routed_problem import RoutedProblem
from cktune.model.routing import GroupOffsets, Router
from cktune.model.types import DataType, Layout, Scale
from cktune.ops.grouped import GROUPED

GROUPED_LAYOUTS = Layout.RCR, Layout.RRR, Layout.CRR
WEIGHT_SCALE_NAMES = "scale_b", "zero_b"


@dataclass(frozen=True, init=False)
class GroupedProblem(RoutedProblem):
    """One product for each group of rows. The int32 `offsets` say where each group ends.

    | `layout` | `a` | `b` | `c` | Group g computes |
    | rcr | [M, K] | [groups, N, K] | [M, N] | `c[rows] = a[rows] @ b[g].T` |
    | rrr | [M, K] | [groups, K, N] | [M, N] | `c[rows] = a[rows] @ b[g]` |
    | crr | [K, M] | [K, N] | [groups, M, N] | `c[g] = a[rows].T @ b[rows]` |

    The last is the weight gradient. There the offsets divide K, and an empty group gives zeros.
    Rows from the last offset on are in no group, and what C then holds for them is unspecified.
    In layout rcr, `b_dtype` may make B quantised weights: see `WeightFormat`.
    """

    op = GROUPED
    size_names = "m", "n", "k", "groups"

    m: int
    n: int
    k: int
    groups: int
    dtype: DataType
    layout: Layout
    b_dtype: DataType
    group_size: int
    zero_point: bool
    scale: Scale
    skew: float
    """How uneven the groups are while it is timed: see `Router`."""

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        groups: int,
        dtype: object = "bf16",
        layout: str = "rcr",
        *,
        b_dtype: object = None,
        group_size: int | None = None,
        zero_point: bool = False,
        scale: str | None = None,
        skew: float = 0.0,
    ) -> None:
        vars(self).update(
            m=whole("m", m),
            n=whole("n", n),
            k=whole("k", k),
            groups=whole("groups", groups),
            dtype=DataType.of(dtype),
            layout=Layout.of_gemm(layout),
        )
        self._set_shared_fields(self.k, b_dtype, group_size, zero_point, scale, skew)

    @property
    def is_weight_gradient(self) -> bool:
        return self.layout is Layout.CRR

    @property
    def load_name(self) -> str:
        """The rows that the offsets divide."""
        return "k" if self.is_weight_gradient else "m"

    @property
    def router(self) -> Router:
        return Router(self.load, self.groups, skew=self.skew)

    @property
    def operands(self) -> tuple[OperandSpec, ...]:
        m, n, k = self.m, self.n, self.k

        def matrix(name: str, rows: int, columns: int, batch: int = 1) -> Matrix:
            return Matrix(name, self.dtype, batch, rows, columns, True, columns)

        if self.is_weight_gradient:
            a, c = matrix("a", k, m), matrix("c", m, n, self.groups)
            b = OperandSpec("b", Slot.B, matrix("b", k, n))
        else:
            a, c = matrix("a", m, k), matrix("c", m, n)
            b = self._weights("b", Slot.B, n, k)
        slots = operand_slots(Slot.WORKSPACE)
        offsets = Matrix("offsets", DataType.INT32, 1, 1, self.groups, True, self.groups)
        fill = GroupOffsets(self.router)
        return (
            OperandSpec("a", Slot.A, a),
            b,
            OperandSpec("c", Slot.C, c, Role.OUTPUT),
            OperandSpec("offsets", next(slots), offsets, fill=fill, vectorised=False),
            *self._weight_scales(WEIGHT_SCALE_NAMES, slots, n, k),
        )

    @property
    def product(self) -> Product:
        return Product(self.m, self.n, self.k, 1)

    @property
    def tiled_product(self) -> Product:
        if self.is_weight_gradient:
            return Product(self.m, self.n, ceil_div(self.k, self.groups), self.groups)
        return super().tiled_product

    @property
    def sizes_by_load(self) -> tuple[int, ...]:
        return self.load, *self.layer, 1

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def layer(self) -> tuple[int, ...]:
        return (self.m, self.n) if self.is_weight_gradient else (self.n, self.k)

    @property
    def without_load(self) -> str:
        sizes = f"{self.m}x{self.n}xK" if self.is_weight_gradient else f"Mx{self.n}x{self.k}"
        return str(self).replace(f"{self.m}x{self.n}x{self.k}", sizes, 1)

    @property
    def interpolation_key(self) -> Hashable:
        return self.groups, self.group_size, self.zero_point

    @property
    def title(self) -> str:
        return f"{self.m}x{self.n}x{self.k} in {self.groups} groups"

    def why_invalid(self) -> str | None:
        if self.layout not in GROUPED_LAYOUTS:
            return f"layout is {self.layout}, but must be rcr, rrr, or crr for the weight gradient"
        return self._why_invalid_sizes() or self._why_invalid_weights({"K": self.k})
