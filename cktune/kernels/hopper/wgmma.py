"""The one thing that C++ cannot spell: an asm statement with a variable count of operands."""

from typing import NamedTuple

from cktune.model.types import DataType

PTX_TYPES = {
    DataType.FP16: "f16",
    DataType.BF16: "bf16",
    DataType.FP8: "e4m3",
    DataType.BF8: "e5m2",
    DataType.INT8: "s8",
    DataType.TF32: "tf32",
}


class Wgmma(NamedTuple):
    row_type: DataType
    column_type: DataType
    columns: int
    rows_k_major: bool = True
    columns_k_major: bool = True
    rows_in_registers: bool = False

    def function(self) -> str:
        """A static member of a config struct. Those of several widths overload each other."""
        count, dtype = self.columns // 2, self.column_type
        total, kind = ("s32", "r") if dtype is DataType.INT8 else ("f32", "f")
        row_type, column_type = PTX_TYPES[self.row_type], PTX_TYPES[dtype]
        name = f"m64n{self.columns}k{32 // dtype.size}.{total}.{row_type}.{column_type}"
        sums = ", ".join(f"%{i}" for i in range(count))
        outputs = ", ".join(f'"+{kind}"(sums[{i}])' for i in range(count))

        # The operands after the sums are the columns, whether to accumulate, and the rows.
        if self.rows_in_registers:
            parameter, transposed = "const u32 (&rows)[4]", f"{not self.columns_k_major:d}"
            rows = "{" + ", ".join(f"%{count + 2 + i}" for i in range(4)) + "}"
            inputs = ", ".join(f'"r"(rows[{i}])' for i in range(4))
        else:
            parameter, rows, inputs = "u64 rows", f"%{count + 2}", '"l"(rows)'
            transposed = f"{not self.rows_k_major:d}, {not self.columns_k_major:d}"
        options = "" if dtype is DataType.INT8 else ", 1, 1"
        if dtype.size == 2:
            options += f", {transposed}"
        return f"""
CKTUNE_INLINE static void wgmma({dtype.accumulator} (&sums)[{count}], {parameter}, u64 columns,
                                bool accumulate) {{
#if defined(CKTUNE_EMULATOR)
  emulator::wgmma<emulator::ptx::{row_type}, emulator::ptx::{column_type}, {transposed}>(
      sums, rows, columns, accumulate);
#else
  asm volatile(
      "{{.reg .pred p; setp.ne.b32 p, %{count + 1}, 0;\\n"
      "wgmma.mma_async.sync.aligned.{name} {{{sums}}}, {rows}, %{count}, p{options};}}"
      : {outputs}
      : "l"(columns), "r"(int(accumulate)), {inputs});
#endif
}}"""
