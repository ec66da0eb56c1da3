"""Convolutions and formulas as the calls that a PyTorch program would make."""

import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from cktune.model.formula import FormulaCall, Term
from cktune.model.fusion import ACCUMULATOR, Spread
from cktune.model.matrix import Form, Matrix, Tensor, dense
from cktune.model.operators import Operator
from cktune.model.plan import Slot
from cktune.model.problems import AnyProblem
from cktune.model.types import Direction
from cktune.ops.conv.problem import ConvProblem
from cktune.ops.gemm.problem import Problem
from cktune.runtime.torch_memory import matrix_form

_BIASED = FormulaCall(Operator.ADD, (ACCUMULATOR, "bias"))


def broadcast_form(problem: AnyProblem, matrix: Matrix) -> Form:
    """The shape and strides in which it broadcasts against C."""
    if not isinstance(matrix, Tensor):
        return matrix_form(matrix, problem.product.batch)
    shape, spread = matrix.forms[0][0], Spread.of(matrix.name)
    if isinstance(problem, ConvProblem) and spread is Spread.ROW:
        return dense((*shape, *[1] * len(problem.input)))
    if isinstance(problem, ConvProblem) and spread is Spread.COLUMN:
        return dense((shape[0], 1, *shape[1:]))
    return matrix.forms[0]


@lru_cache(64)
def _with_height(line: ConvProblem) -> ConvProblem:
    ones = {name: (1, *getattr(line, name)) for name in ("input", "filter", "stride", "dilation")}
    zeros = {name: (0, *getattr(line, name)) for name in ("pad", "pad_right")}
    fields: dict[str, Any] = vars(line) | ones | zeros | {"layout": "NHWC"}
    return ConvProblem(**fields)


def fused_activation(problem: AnyProblem) -> Operator | None:
    """One that PyTorch can have the vendor's GEMM apply."""
    if not isinstance(problem, Problem) or (problem.batch, problem.alpha, problem.beta) != (
        1,
        1,
        0,
    ):
        return None
    root = problem.fusion and problem.fusion.formula.root
    able = Operator.RELU, Operator.FAST_GELU
    return next((each for each in able if root == FormulaCall(each, (_BIASED,))), None)


class EagerProgram:
    """Called with the operands by slot, it returns a result that PyTorch allocates."""

    def __init__(self, torch: Any, device: Any, problem: AnyProblem) -> None:
        self._torch, self._device, self._problem = torch, device, problem
        self._functions = _functions(torch)
        names = problem.fusion.tensors if problem.fusion else ()
        self._formula_slots = {name: problem.operand(name).slot for name in names}
        self._constants: dict[float, Any] = {}
        self._shapes_only: dict[tuple[int, ...], Any] = {}

    def __call__(self, tensors: Mapping[int, Any]) -> Any:
        problem, fusion = self._problem, self._problem.fusion
        a, b, c = tensors[Slot.A], tensors.get(Slot.B), tensors[Slot.C]
        inputs = {name: tensors[slot] for name, slot in self._formula_slots.items()}
        if activation := fused_activation(problem):
            tanh_gelu = activation is Operator.FAST_GELU
            return self._torch._addmm_activation(inputs["bias"].flatten(), a, b, use_gelu=tanh_gelu)
        known: dict[Term, Any] = dict(inputs.items())
        result = self._value(fusion.formula.root if fusion else ACCUMULATOR, known, a, b, c)
        return result.clone() if any(result is tensor for tensor in inputs.values()) else result

    def _value(self, term: Term, known: dict[Term, Any], a: Any, b: Any, c: Any) -> Any:
        """Not a closure, whose cycle would keep every tensor alive until a collection."""
        if isinstance(term, float) or term in known:
            return known.get(term, term)
        if isinstance(term, FormulaCall) and (term != _BIASED or self._problem.reads_result):
            operands = [self._value(operand, known, a, b, c) for operand in term.operands]
            known[term] = self._call(term.operation, operands, c.dtype)
        else:  # As in a Linear or a Conv2d, the bias goes in with the product.
            known[term] = self._product(a, b, c, known["bias"] if term == _BIASED else None)
        return known[term]

    def _call(self, operation: Operator, operands: list[Any], dtype: Any) -> Any:
        """A number stays one where PyTorch takes it, since a tensor would slow its kernel."""
        torch, (first, *others) = self._torch, operands
        numbers = [isinstance(operand, float) for operand in operands]
        if operation in (Operator.MIN, Operator.MAX) and numbers == [False, True]:
            return (first.clamp_max if operation is Operator.MIN else first.clamp_min)(*others)
        if operation in (Operator.LEAKY_RELU, Operator.ELU) and numbers == [False, True]:
            return getattr(torch.nn.functional, operation)(first, *others)
        if operation is Operator.CLAMP and numbers == [False, True, True]:
            return first.clamp(
                *(min(max(x, torch.finfo(dtype).min), torch.finfo(dtype).max) for x in others)
            )
        if all(numbers) or operation.isidentifier():
            for number in {x for x in operands if isinstance(x, float)} - self._constants.keys():
                self._constants[number] = torch.tensor(number, device=self._device)
            operands = [self._constants[x] if isinstance(x, float) else x for x in operands]
        return self._functions[operation](*operands).to(dtype)

    def _product(self, a: Any, b: Any, c: Any, bias: Any) -> Any:
        torch, problem = self._torch, self._problem
        if isinstance(problem, ConvProblem):
            if len(problem.input) > 1:
                return self._convolve(problem, a, b, c, bias)
            # PyTorch would copy a 1-D input to channels first, so it is given a height.
            a, b, c = (tensor.unsqueeze(2) for tensor in (a, b, c))
            return self._convolve(_with_height(problem), a, b, c, bias).squeeze(2)
        assert isinstance(problem, Problem)
        if bias is None and not problem.beta and problem.alpha == 1:
            return a @ b
        add = torch.addmm if problem.batch == 1 else torch.baddbmm
        start, beta = (c, problem.beta) if bias is None else (bias.flatten(), 1)
        return add(start, a, b, beta=beta, alpha=problem.alpha)

    def _convolve(self, problem: ConvProblem, a: Any, b: Any, c: Any, bias: Any) -> Any:
        """PyTorch pads both sides alike, so whatever else is wanted is added to x first."""
        torch, aten, rank = self._torch, self._torch.ops.aten, len(problem.input)
        pad = list(map(min, problem.pad, problem.pad_right))
        sides = zip(problem.pad, problem.pad_right, pad, strict=True)
        excess = [side - both for *ends, both in list(sides)[::-1] for side in ends]
        options = problem.stride, pad, problem.dilation, False, [0] * rank, problem.g

        def padded(x: Any) -> Any:
            return torch.nn.functional.pad(x, excess) if any(excess) else x

        if problem.direction is Direction.FORWARD:
            return aten.convolution(
                padded(a), b, None if bias is None else bias.flatten(), *options
            )
        if problem.direction is Direction.BACKWARD_WEIGHT:
            return aten.convolution_backward(a, padded(b), c, None, *options, [False, True, False])[
                1
            ]
        if c.shape not in self._shapes_only:
            self._shapes_only[c.shape] = torch.empty_like(padded(c))
        x = self._shapes_only[c.shape]
        dx = aten.convolution_backward(a, x, b, None, *options, [True, False, False])[0]
        for axis, (size, before) in enumerate(zip(problem.input, excess[-2::-2], strict=True), 2):
            dx = dx.narrow(axis, before, size)
        return dx


def _functions(torch: Any) -> Mapping[Operator, Callable[..., Any]]:
    functional = torch.nn.functional
    operators = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "negate": "neg"}
    operators |= {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
    same = "abs", "floor", "round", "sqrt", "exp", "log", "tanh", "erf", "sigmoid", "relu"
    return {
        **{Operator(sign): getattr(operator, name) for sign, name in operators.items()},
        **{Operator(name): getattr(torch, name) for name in same},
        Operator.SELECT: lambda condition, a, b: torch.where(condition != 0, a, b),
        Operator.MIN: torch.minimum,
        Operator.MAX: torch.maximum,
        Operator.CLAMP: lambda x, low, high: torch.minimum(torch.maximum(x, low), high),
        Operator.LEAKY_RELU: lambda x, slope: torch.where(x >= 0, x, slope * x),
        Operator.ELU: lambda x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x)),
        Operator.GELU: functional.gelu,
        Operator.FAST_GELU: partial(functional.gelu, approximate="tanh"),
        Operator.SILU: functional.silu,
        Operator.HARD_SWISH: functional.hardswish,
    }
