import random

import numpy as np
import pytest

from cktune import InputError
from cktune.model.formula import Formula
from tests.formula_reference import evaluate
from tests.writer.samples import random_expression


@pytest.mark.parametrize(
    ("canonical", "others"),
    [
        ("gelu(acc + bias) * d0", ["d0*gelu( (bias+acc) )", "Multiply(Gelu(Add(acc, bias)), d0)"]),
        ("acc + d0 + d1", ["MultiDAdd", "d1 + (d0 + acc)", "MultiDAdd(acc, d0, d1)"]),
        ("a - (b - c)", ["(a)-((b)-(c))"]),
        ("a * 0.1", ["1e-1 * a", "0.100000001 * +a", "Scale(a, .1)"]),
        ("a * -2", ["-2.0*a", "a * -(0x2)"]),
        ("a * 0", ["a * -0.0"]),
        ("a > 0", ["0 < a"]),
        ("(a < b) == (c < d)", ["(d > c) == (b > a)"]),
        ("-(-a)", ["--a"]),
        ("max(a, 1)", ["max(1, a)"]),
        ("acc", ["PassThrough"]),
        ("acc + d0", ["Add"]),
        ("acc * d0 * d1", ["MultiDMultiply"]),
        ("relu(acc)", [" Relu "]),
        ("silu(acc)", ["Swish", "Silu"]),
        ("leaky_relu(acc, 0.01)", ["LeakyRelu"]),
        ("elu(acc, 1)", ["Elu"]),
        ("clamp(acc, 0, 1)", ["ClippedRelu", "Clamp(acc, 0, 1)"]),
        ("clamp(acc, -3.4028235e+38, 3.4028235e+38)", ["Clamp"]),
        ("hard_swish(fast_gelu(tanh(a)))", ["HardSwish(FastGelu(Tanh(a)))"]),
        ("sigmoid(log(exp(a)))", ["Sigmoid(Log(Exp(a)))"]),
    ],
)
def test_one_spelling(canonical, others):
    for text in (canonical, *others):
        assert str(Formula.parse(text)) == canonical
        assert Formula.parse(text) == Formula.parse(canonical)


def test_what_rounds_differently_stays_different():
    assert Formula.parse("a + b + c") != Formula.parse("a + (b + c)")
    assert Formula.parse("a / b") != Formula.parse("b / a")


def test_names_are_sorted_and_may_be_limited():
    assert Formula.parse("d0 * gelu(bias + acc) + d0").names == ("acc", "bias", "d0")
    assert Formula.parse("MultiDAdd", d_tensors=3).names == ("acc", "d0", "d1", "d2")
    with pytest.raises(InputError, match=r"Unknown name 'bais'\. Did you mean bias"):
        Formula.parse("acc + bais", known=["acc", "bias"])


def test_the_canonical_spelling_parses_back_and_means_what_python_reads():
    """Python's own parser and PyTorch's functions are the independent reading."""
    torch = pytest.importorskip("torch", reason="PyTorch is the second opinion")
    functional, values = torch.nn.functional, np.random.default_rng(0).uniform(-2, 2, (3, 50))
    functions = {
        **{n: getattr(torch, n) for n in ("abs", "floor", "round", "sqrt", "exp", "log", "erf")},
        **{n: getattr(functional, n) for n in ("tanh", "sigmoid", "relu", "gelu", "silu", "elu")},
        "min": torch.minimum,
        "max": torch.maximum,
        "hard_swish": functional.hardswish,
        "fast_gelu": lambda x: functional.gelu(x, approximate="tanh"),
        "clamp": lambda x, low, high: x.maximum(low).minimum(high),
        "leaky_relu": lambda x, slope: x.relu() - (-x).relu() * slope,
        "select": lambda condition, a, b: torch.where(condition != 0, a, b),
    }

    def on_arrays(function):
        return lambda *xs: function(*(torch.tensor(x, dtype=torch.float64) for x in xs)).numpy()

    arrays = dict(zip("abc", values, strict=True))
    scope = {name: on_arrays(function) for name, function in functions.items()} | arrays
    for seed in range(150):
        text = random_expression(random.Random(seed), 3)
        formula = Formula.parse(text)
        assert Formula.parse(str(formula)) == formula
        expected = eval(text.replace("(c != a)", "1.0 * (c != a)"), scope)
        np.testing.assert_allclose(evaluate(formula, arrays), expected, 1e-12, 1e-12, err_msg=text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an expression"),
        ("a +", "not an expression"),
        ("a; b", "not an expression"),
        ("a\0", "not an expression"),
        ("expp(a)", "Unknown function 'expp'. Did you mean exp"),
        ("__import__('os')", "Unknown function"),
        ("negate(a)", "Unknown function"),
        ("a.real", "cannot hold"),
        ("a[0]", "cannot hold"),
        ("a + 'b'", "cannot hold"),
        ("a + True", "cannot hold"),
        ("a + 1j", "cannot hold"),
        ("0 < a < 1", "cannot hold"),
        ("exp(x=a)", "cannot hold"),
        ("exp(*a)", "cannot hold"),
        ("a ** 2", "no powers"),
        ("exp + 1", "exp is a function"),
        ("exp(a, b)", "exp takes 1 operand, not 2"),
        ("MultiDAdd()", "takes 2 operands, not 0"),
        ("Clamp(a, 1)", "takes 3 operands, not 2"),
        ("größe", "not a name"),
        ("_a", "not a name"),
        ("a * 1e39", "range of fp32"),
        pytest.param("a * " + "9" * 400, "range of fp32", id="digits"),
        pytest.param("exp(" * 33 + "a" + ")" * 33, "too deep", id="calls"),
        pytest.param("(" * 1000 + "a" + ")" * 1000, "too deep", id="brackets"),
        pytest.param("-" * 9000 + "a", "too deep", id="signs"),
        pytest.param("+".join("a" * 4000), "too deep", id="sum"),
        pytest.param(f"MultiDAdd({','.join('a' * 4000)})", "too deep", id="operands"),
        pytest.param("+".join(["(a*a*a*a*a*a*a*a)"] * 20), "128 terms", id="terms"),
        pytest.param("a" + " " * 20000 + "+b", "10,000 characters", id="length"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        Formula.parse(text)


def test_the_deepest_formula_parses_back():
    formula = Formula.parse("exp(" * 31 + "a * -1" + ")" * 31)
    assert Formula.parse(str(formula)) == formula


def test_the_reference_names_a_missing_value():
    with pytest.raises(InputError, match="needs a value for b"):
        evaluate(Formula.parse("a + b"), {"a": 1})
