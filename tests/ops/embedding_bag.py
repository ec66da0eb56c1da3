"""A whole operation and its kernel family in one file. Importing it registers both.

Each bag is the sum of some rows of a table. It has no A, B or C: its operands are a constant that
the kernel repacks, indices, offsets and an output.
"""

from dataclasses import dataclass, replace

from cktune.kernels.common import layout_knobs, spell_instance
from cktune.kernels.families import register_family
from cktune.kernels.family import Family
from cktune.kernels.key import KernelAlgorithm, Shape
from cktune.model.arch import Backend, architecture
from cktune.model.matrix import Tensor
from cktune.model.operands import Indices, Offsets, OperandSpec, Role
from cktune.model.operation import Operation
from cktune.model.operation_registry import register_operation
from cktune.model.plan import Launch, LaunchPlan, Pointer, Repack, Slot, ceil_div, int64
from cktune.model.problem_base import Product, Variant
from cktune.model.problems import AnyProblem
from cktune.model.reference import EXPECTED, ReferencePlan, ReferenceStep
from cktune.model.source import Source
from cktune.model.types import DataType, Layout


@dataclass(frozen=True)
class BagProblem(AnyProblem):
    op = "bag"

    bags: int
    lookups: int
    rows: int
    width: int = 16
    dtype: DataType = DataType.FP32

    @property
    def variant(self):
        return Variant(self.dtype, self.dtype, self.dtype, Layout.DENSE, self.op)

    @property
    def operands(self):
        table = Tensor.of("table", self.dtype, (self.rows, self.width))
        ids = Tensor.of("ids", DataType.INT32, (self.lookups,))
        ends = Tensor.of("ends", DataType.INT32, (self.bags,))
        sums = Tensor.of("sums", self.dtype, (self.bags, self.width))
        looked_up = min(self.lookups, self.rows) * self.width
        return (
            OperandSpec("table", 0, table, Role.CONSTANT, touched_elements=looked_up),
            OperandSpec("ids", 1, ids, fill=Indices(self.rows)),
            OperandSpec("ends", 2, ends, fill=Offsets(self.lookups)),
            OperandSpec("sums", 4, sums, Role.OUTPUT),
        )

    @property
    def product(self):
        return Product(self.bags, self.width, self.lookups, 1)

    @property
    def flops(self):
        return self.lookups * self.width

    @property
    def title(self):
        return f"{self.lookups} of {self.rows}x{self.width} in {self.bags} bags"

    def why_invalid(self):
        smallest = min(self.bags, self.lookups, self.rows, self.width)
        return "its sizes must be at least 1" if smallest < 1 else None


class BagReference(ReferencePlan):
    code = """
namespace verify {
CKTUNE_KERNEL bag_reference(const C* table, const int* ids, const int* ends, Expected* expected,
                            i64 bags, i64 width, Bound bound) {
  for_each_element(bags, width, [&](i64 index, i64 bag, i64 column) {
    double sum = 0, size = 0;
    for (int lookup = bag ? ends[bag - 1] : 0; lookup < ends[bag]; ++lookup) {
      const float term = decode(table[ids[lookup] * width + column]);
      sum += term;
      size += magnitude(term);
    }
    expected[index] = bound.around(sum, size);
  });
}
CKTUNE_EXPORT(bag_reference)
}"""

    def steps(self, slab, bound):
        problem = self.problem
        inputs = [problem.operand(name).pointer for name in ("table", "ids", "ends")]
        arguments = *inputs, EXPECTED, problem.bags, problem.width, bound
        return [ReferenceStep("bag_reference", problem.bags * problem.width, arguments)]


class BagOperation(Operation):
    problem_type = BagProblem
    noun = "an embedding bag"
    dtypes = (DataType.FP32,)
    required_columns = "bags", "lookups", "rows"

    def reference(self, problem):
        return BagReference(problem)

    def example(self, variant):
        return BagProblem(8, 40, 100)

    def edge_cases(self, problem):
        yield "mostly empty bags", replace(problem, lookups=1)
        yield "one row", replace(problem, rows=1)


_KERNELS = """
CKTUNE_KERNEL transpose(const float* table, float* columns, i64 rows, i64 width) {
  for (i64 i = 0; i < rows * width; ++i) columns[i % width * rows + i / width] = table[i];
}
CKTUNE_EXPORT(transpose)

CKTUNE_KERNEL add_rows(const float* columns, const int* ids, const int* ends, float* sums,
                       i64 bags, i64 rows, i64 width) {
  const i64 first = host::this_block.index * kBags;
  for (i64 bag = first; bag < first + kBags && bag < bags; ++bag) {
    for (i64 column = 0; column < width; ++column) {
      float sum = 0;
      for (int lookup = (bag ? ends[bag - 1] : 0) + kSkipped; lookup < ends[bag]; ++lookup) {
        sum += columns[column * rows + ids[lookup]];
      }
      sums[bag * width + column] = sum;
    }
  }
}
CKTUNE_EXPORT(add_rows)
"""


@dataclass(frozen=True, kw_only=True)
class BagAlgorithm(KernelAlgorithm):
    skipped: int = 0
    """Lookups left out of each bag. Any makes a wrong kernel, for the verifier to catch."""


class BagFamily(Family):
    name = "bag"
    operations = ("bag",)
    algorithm = BagAlgorithm
    pipelines = ("columns",)

    def runs_on(self, arch):
        return arch.backend is Backend.CPU

    def knobs(self, arch, op):
        return {
            "dtype": (DataType.FP32,),
            **layout_knobs(op),
            "pipeline": self.pipelines,
            "tile": (Shape(4, 1, 1), Shape(64, 1, 1)),
            "skipped": (0, 1),
        }

    def source(self, key, problem):
        constants = {"kBags": key.algorithm.tile.m, "kSkipped": key.algorithm.skipped}
        instance = spell_instance(self.name, key, self.knobs(architecture(key.arch), "bag"))
        code = f'{_KERNELS}CKTUNE_DATA char cktune_instance[] = "{instance}";'
        return Source.assemble("common/platform.h", key.arch, constants, appended=code)

    def plan(self, key, problem, alignments):
        table, sizes = problem.operand("table").pointer, (int64(problem.rows), int64(problem.width))
        transpose = Launch("transpose", 1, 1, (table, Pointer(Slot.WORKSPACE, table.size), *sizes))
        arguments = *(operand.pointer for operand in problem.operands), int64(problem.bags), *sizes
        add = Launch("add_rows", ceil_div(problem.bags, key.algorithm.tile.m), 1, arguments)
        return LaunchPlan(
            (add,), repacks=(Repack(table.slot, "columns", table.size, (transpose,)),)
        )


register_operation(BagOperation())
register_family(BagFamily())
