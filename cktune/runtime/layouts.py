"""Whether an array's shape and strides are those that a problem expects of an operand.

An operand may come in its logical form, which has the axes of the mathematics, or in its storage
form, which has the same axes in memory's order: `w` for `w.T`, or NHWC for NCHW. The shape alone
says which form an array is in, and a shape that fits both is the logical one. The strides must
then be that form's, so no array is read against its own strides.
"""

from cktune.errors import InputError
from cktune.model.matrix import Form, Matrix, Tensor

ArrayShape = tuple[int, ...]


def check_matrix(matrix: Matrix, given: Form, declared_transposed: bool) -> None:
    """`declared_transposed` says that the caller means to pass the transpose of the matrix."""
    batch, rows, columns = matrix.shape
    batch_stride, row_stride, column_stride = matrix.strides
    transposed = (batch, columns, rows), (batch_stride, column_stride, row_stride)
    axes = _long_axes(given)
    if axes == _long_axes((matrix.shape, matrix.strides)):
        return
    if axes == _long_axes(transposed):
        if declared_transposed or (not matrix.row_major and rows != columns):
            return
        if not matrix.row_major:
            name = matrix.name
            raise InputError(
                f"{name} is square and row-major, but the layout says column-major. To multiply "
                f"by {name} as it is, use Problem.from_ab(a, b). To multiply by its transpose, "
                f"pass its .T (.mT for a batch), or give from_ab transpose_{name.lower()}=True."
            )
    first = 1 if batch == 1 else 0
    message = _mismatch(matrix.name, given, (matrix.shape[first:], matrix.strides[first:]))
    if matrix.name in ("A", "B", "C"):
        message += " Problem.from_ab(a, b) makes the problem that fits."
    raise InputError(message)


def check_tensor(tensor: Tensor, given: Form) -> None:
    """For the operands of a convolution or an elementwise problem."""
    shape, axes = given[0], _long_axes(given)
    fitting = [form for form in tensor.forms if _shape_fits(shape, form[0])]
    if fitting and axes == _long_axes(fitting[0]):
        return
    logical, storage = tensor.forms[0], tensor.forms[-1]
    if len(fitting) > 1 and axes == _long_axes(storage):
        raise InputError(
            f"{tensor.name} is contiguous, but the layout says channels last, and its shape "
            f"{shape} does not show which axis holds the channels. If the second does, as in "
            "PyTorch, copy it to channels last: .movedim(1, -1).contiguous().movedim(-1, 1). "
            "If the last does, pass its .movedim(-1, 1), or np.moveaxis(array, -1, 1)."
        )
    raise InputError(_mismatch(tensor.name, given, fitting[0] if fitting else logical))


def check_broadcast(name: str, given: ArrayShape, wanted: ArrayShape, output: ArrayShape) -> None:
    """Refuses a row that is shaped as a column of the output, and the reverse.

    NumPy would broadcast it along another axis than the kernel does. A shape with no axis of
    length 1, such as (n,), is a plain list of values, which the operand's name places.
    """
    if 1 not in given or len(given) > len(output):
        return
    found, expected = _with_rank(given, len(output)), _with_rank(wanted, len(output))
    broadcasts = all(size in (1, full) for size, full in zip(found, output, strict=True))
    if broadcasts and found != expected:
        raise InputError(
            f"{name} has shape {given}, which broadcasts along another axis of C than its name "
            f"says. Reshape it to {expected}."
        )


def _shape_fits(shape: ArrayShape, wanted: ArrayShape) -> bool:
    """Axes of length 1 may be left out or added. With the full rank, each must be in its place."""
    if len(shape) == len(wanted):
        return shape == wanted
    return [size for size in shape if size != 1] == [size for size in wanted if size != 1]


def _long_axes(form: Form) -> list[tuple[int, int]]:
    """Each axis's size and stride, without those of length 1, whose stride is arbitrary."""
    return [(size, stride) for size, stride in zip(*form, strict=True) if size != 1]


def _with_rank(shape: ArrayShape, rank: int) -> ArrayShape:
    return (1,) * (rank - len(shape)) + shape


def _mismatch(name: str, given: Form, wanted: Form) -> str:
    return (
        f"{name} has shape {given[0]} and strides {given[1]}, "
        f"not shape {wanted[0]} and strides {wanted[1]}."
    )
