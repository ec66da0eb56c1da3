"""Test operands in poisoned memory, between guard bands."""

from cktune.model.matrix import Matrix
from cktune.model.plan import round_up
from cktune.runtime.buffers import GpuBuffer
from cktune.verify.checks import Checks

GUARD_BYTES = 1 << 16
COPY_ALIGNMENT = 256
_POISON = 0xFF  # All ones is a NaN in nearly every float type, so a stray read shows too.


class Guarded:
    """`size` bytes with a guard band on each side."""

    def __init__(self, checks: Checks, size: int, shift: int = 0) -> None:
        self._checks, self._size = checks, size
        padded = round_up(size + shift, COPY_ALIGNMENT) + 2 * GUARD_BYTES
        self._buffer = GpuBuffer(padded, checks.device)
        self.address = self._buffer.address + GUARD_BYTES + shift
        self.poison()

    def poison(self) -> None:
        self._checks.device.fill(
            self._buffer.address, _POISON, self._buffer.nbytes, self._checks.stream
        )

    def overrun(self) -> bool:
        bands = self.address - GUARD_BYTES, GUARD_BYTES, 2, GUARD_BYTES + self._size
        return self._checks.touched(*bands) > 0

    def checksum(self) -> int:
        return self._checks.checksum(self._buffer)


class MatrixCopies(Guarded):
    """Equal copies of one operand, one after another."""

    def __init__(self, checks: Checks, matrix: Matrix, copies: int) -> None:
        self.matrix, self._copies = matrix, copies
        self.pitch = round_up(matrix.span_bytes, COPY_ALIGNMENT)
        super().__init__(checks, self._extent(copies), checks.offset * matrix.dtype.size)

    def at(self, copy: int) -> int:
        return self.address + copy * self.pitch

    def fill(self, kind: str, seed: int, integers: bool) -> None:
        """The same seeded values every time. Padding keeps its poison."""
        matrix, checks = self.matrix, self._checks
        lines, entry = matrix.batch * matrix.outer, f"fill_{kind}"
        scalars = lines, matrix.inner, matrix.ld, seed, int(integers)
        checks.run(entry, lines * matrix.inner, [self.address], *scalars)
        done = 1
        while more := min(done, self._copies - done):
            checks.device.copy(self.at(done), self.address, self._extent(more), checks.stream)
            done += more

    def poison_copy(self, copy: int) -> None:
        self._checks.device.fill(
            self.at(copy), _POISON, self.matrix.span_bytes, self._checks.stream
        )

    def padding_touched(self, copy: int) -> bool:
        matrix, size = self.matrix, self.matrix.dtype.size
        start, length = self.at(copy) + matrix.inner * size, (matrix.ld - matrix.inner) * size
        return (
            self._checks.touched(start, length, matrix.batch * matrix.outer - 1, matrix.ld * size)
            > 0
        )

    def restore(self, original: "MatrixCopies", first: int, count: int) -> None:
        """Takes `count` copies from `first` on, wrapping round, from `original`."""
        head = min(count, self._copies - first)
        for start, run in ((first, head), (0, min(count - head, first))):
            if run:
                self._checks.device.copy(
                    self.at(start), original.at(start), self._extent(run), self._checks.stream
                )

    def _extent(self, copies: int) -> int:
        return (copies - 1) * self.pitch + self.matrix.span_bytes


class OperandCopies:
    """Sets of A, B and C for one problem, with the means to tell whether a kernel misused them."""

    def __init__(self, checks: Checks, integers: bool, copies: int = 1) -> None:
        self.copies = copies
        problem, matrices = checks.problem, checks.problem.operands
        self.a, self.b, self.c = (MatrixCopies(checks, matrix, copies) for matrix in matrices)
        self.old_c = MatrixCopies(checks, matrices[2], copies) if problem.reads_c else None
        self._extras = [MatrixCopies(checks, matrix, copies) for matrix in problem.extras]
        kinds = ["a", "b", "c"]
        kinds += ["scale" for _ in problem.scales]
        kinds += ["c" for _ in problem.d_tensors]
        inputs = self.a, self.b, self.old_c, *self._extras
        for seed, (operand, kind) in enumerate(zip(inputs, kinds, strict=True)):
            if operand:
                operand.fill(kind, seed, integers)
        if self.old_c:
            self.c.restore(self.old_c, 0, copies)
        self._checksums = {operand: operand.checksum() for operand in inputs if operand}

    def addresses(self, copy: int) -> list[int]:
        return [self.a.at(copy), self.b.at(copy), self.c.at(copy)]

    def extras(self, copy: int) -> list[int]:
        return [extra.at(copy) for extra in self._extras]

    def reset_output(self, copy: int) -> None:
        """Puts back the old C where beta needs it, and otherwise poison."""
        if self.old_c:
            self.c.restore(self.old_c, copy, 1)
        else:
            self.c.poison_copy(copy)

    def misuse(self, copy: int) -> str | None:
        if self.c.overrun():
            return "it wrote outside C"
        if self.c.padding_touched(copy):
            return "it wrote into the padding between C's rows"
        for operand, checksum in self._checksums.items():
            if operand.checksum() != checksum:
                return f"it wrote into or beside its input {operand.matrix.name}"
        return None
