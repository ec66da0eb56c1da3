"""An expert layer's gate as C++, for the epilogue of its first product."""

from functools import cache

from cktune.model.formula import Formula
from cktune.ops.moe.problem import Gate

_FORMULAS = {
    Gate.SWIGLU: "silu(g) * u",
    Gate.GEGLU: "gelu(g) * u",
    Gate.GEGLU_TANH: "fast_gelu(g) * u",
    Gate.CLAMPED: "min(g, 7) * sigmoid(1.702 * min(g, 7)) * (clamp(u, -7, 7) + 1)",
}


@cache
def gate_function(gate: Gate) -> str:
    """Defines `float gated(float g, float u)`, for the `generated` text of any target's source.

    `g` and `u` are the gate and up projections, with their biases.
    """
    from cktune.writer.languages import scalar_function

    return scalar_function(Formula.parse(_FORMULAS[gate]), "gated")
