"""The kernel for a formula over whole tensors, which broadcast as NumPy's do."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, zip_longest

from cktune.errors import InputError, unknown_name
from cktune.model.formula import Formula
from cktune.writer.access import VECTOR_BYTES
from cktune.writer.kernel import WrittenKernel
from cktune.writer.tensors import RealTensor, Sampler, positive, tile_shape
from cktune.writer.tiles import as_tile, compute
from cktune.writer.writer import Writer

OUTPUT = "out"


def elementwise(
    expression: str,
    shape: Sequence[int] | None = None,
    dtype: object = "fp32",
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dtypes: Mapping[str, object] | None = None,
    tile: int = 1,
    vector: int | None = None,
    threads: int = 256,
) -> WrittenKernel:
    """`out = expression`, computed in fp32. The arguments are the names, sorted, and then `out`.

    `shapes` and `dtypes` are for tensors that differ from the rest. With no shape, every tensor is
    a vector of a length given at launch. A work item takes `tile` vectors of `vector` elements,
    which by default is 16 bytes of the narrowest type.
    """
    formula, shapes, dtypes = Formula.parse(expression), shapes or {}, dtypes or {}
    if OUTPUT in formula.names:
        raise InputError(f"{OUTPUT} is the result's name. Give the operand another.")
    names = [*formula.names, OUTPUT]
    for given, known in ((shapes, formula.names), (dtypes, names)):
        if unknown := [name for name in given if name not in known]:
            raise unknown_name("operand", unknown[0], known)
    if shapes and shape is None:
        raise InputError("An operand may have a shape of its own only when the result has one.")
    writer = Writer("elementwise", threads)
    common = ("length",) if shape is None else shape
    tensors = [
        writer.real(writer.tensor(name, dtypes.get(name, dtype), shapes.get(name, common)))
        for name in names
    ]
    if vector is None:
        vector = VECTOR_BYTES // min(tensor.storage.dtype.size for tensor in tensors)
    height, width = tile_shape(tile, vector)
    sizes, present = _merged_axes(tensors) if shape is not None else ([], [])
    if len(sizes) > 1:
        samplers = _broadcasting(writer, tensors, sizes, present, height, width)
    else:
        if shape is not None:
            for tensor in tensors:
                tensor.view_as([math.prod(_fixed_shape(tensor))])
        samplers = _flat(writer, tensors, height, width, threads)
    operands = zip(formula.names, tensors, samplers, strict=False)
    result = compute(formula, {name: writer.load(t, sampler) for name, t, sampler in operands})
    writer.store(tensors[-1], result.cast(tensors[-1].storage.dtype), samplers[-1])
    return writer.kernel()


def _fixed_shape(tensor: RealTensor) -> tuple[int, ...]:
    return tuple(positive(size, f"A size of {tensor.name}") for size in tensor.storage.shape)


def _merged_axes(tensors: Sequence[RealTensor]) -> tuple[list[int], list[tuple[bool, ...]]]:
    """The result's axes, innermost first, and which tensors have each.

    Adjacent axes are merged where the same tensors have both.
    """
    shapes = [_fixed_shape(tensor) for tensor in tensors]
    axes = list(zip_longest(*map(reversed, shapes), fillvalue=1))
    for index, tensor in enumerate(tensors):
        if any(axis[index] not in (1, axis[-1]) for axis in axes):
            raise InputError(
                f"{tensor.name}'s shape {shapes[index]} does not broadcast to {shapes[-1]}."
            )
    runs = groupby((a for a in axes if a[-1] != 1), lambda axis: tuple(size != 1 for size in axis))
    merged = [(math.prod(axis[-1] for axis in run), present) for present, run in runs]
    return [size for size, _ in merged], [present for _, present in merged]


def _flat(
    writer: Writer, tensors: Sequence[RealTensor], height: int, width: int, threads: int
) -> list[Sampler]:
    """A tile's rows are a block's width apart, so that a wave's loads are coalesced."""
    index, row = tensors[-1].index_type, threads * width
    length = tensors[-1].size(0).cast(index)
    if height == 1:
        writer.grid((length + (width - 1)) // width)
        x = writer.global_id(0).cast(index) * width
    else:
        writer.grid(threads, (length + (height * row - 1)) // (height * row))
        x = (
            writer.global_id(1).cast(index) * (height * row)
            + writer.global_id(0).cast(index) * width
        )
    sampler = Sampler(writer.tile("x", x), width=width, height=height, row_step=(row, 0))
    return [Sampler() if tensor.size(0).node == as_tile(1).node else sampler for tensor in tensors]


def _broadcasting(
    writer: Writer,
    tensors: Sequence[RealTensor],
    sizes: Sequence[int],
    present: Sequence[tuple[bool, ...]],
    height: int,
    width: int,
) -> list[Sampler]:
    """Tiles span the two innermost axes. An operand's other axes are folded into its z."""
    tensors[-1].view_as([math.prod(sizes[2:]), sizes[1], sizes[0]])
    whole = writer.cover(tensors[-1], min(height, sizes[1]), min(width, sizes[0]), "c_w_h")
    x, y = writer.tile("x", whole.x), writer.tile("y", whole.y)
    samplers = []
    for tensor, has in zip(tensors, zip(*present, strict=True), strict=True):
        z, planes = as_tile(0), 1
        for axis in range(2, len(sizes)):
            if has[axis]:
                z += writer.global_id(2) // math.prod(sizes[2:axis]) % sizes[axis] * planes
                planes *= sizes[axis]
        tensor.view_as([planes, sizes[1] if has[1] else 1, sizes[0] if has[0] else 1])
        samplers.append(
            Sampler(
                x if has[0] else 0,
                y if has[1] else 0,
                writer.global_id(2) if all(has[2:]) else z,
                width=whole.width if has[0] else 1,
                height=whole.height if has[1] else 1,
            )
        )
    return samplers
