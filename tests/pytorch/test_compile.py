import copy

import pytest

from tests.pytorch.samples import (
    PLAIN,
    SPLIT,
    K,
    N,
    layer_problem,
    patch_always,
    ranking_of,
    taken,
    torch,
    whole,
    whole_layer,
)
from tests.support import cpu_kernel

ck = pytest.importorskip("cktune.torch")

RANKING = ranking_of({layer_problem(8): PLAIN, layer_problem(12): SPLIT})


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("linear", lambda: (whole(2, 4, K), whole(N, K), whole(N))),
        ("linear", lambda: (whole(K, 50).T, whole(N, K))),
        ("matmul", lambda: (whole(12, K), whole(N, K).T)),
        ("matmul", lambda: (whole(3, 4), whole(2, 4, 5))),
    ],
)
def test_the_operators_pass_pytorchs_checks(name, make):
    ck.prepare(RANKING)
    leaves = tuple(tensor.requires_grad_() for tensor in make())
    assert set(torch.library.opcheck(getattr(torch.ops.cktune, name), leaves).values()) == {
        "SUCCESS"
    }


def test_one_dynamic_graph_serves_every_size_and_follows_patching():
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    model = torch.nn.Sequential(whole_layer())
    plain, compiled = (
        copy.deepcopy(model),
        torch.compile(model, backend=backend, dynamic=True, fullgraph=True),
    )
    for change in (
        lambda: None,
        lambda: patch_always(compiled, RANKING),
        lambda: ck.unpatch(compiled),
    ):
        change()
        for m in (8, 11, 50):
            x = whole(m, K)
            assert torch.equal(compiled(x), plain(x))
    assert ["cktune.linear" in code for code in graphs] == [False, True]
    winners = {8: PLAIN, 11: SPLIT, 50: None}
    assert taken() == {(layer_problem(m), kernel): 1 for m, kernel in winners.items()}


@pytest.mark.filterwarnings("ignore:The ranking's problems of these layers")
def test_compiled_training_under_autocast():
    problem, kernel = layer_problem(8, "bf16"), cpu_kernel("bf16").id
    plain, x = whole_layer(bias=False), whole(2, 4, K)
    layer = patch_always(copy.deepcopy(plain), ranking_of({problem: kernel}))
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = torch.compile(layer, backend="aot_eager", fullgraph=True)(x), plain(x)
    (y.sum() + expected.sum()).backward()
    torch.testing.assert_close(
        (y, layer.weight.grad), (expected, plain.weight.grad), rtol=0, atol=0
    )
    assert taken(layer)[problem, kernel] == 1


def test_a_compiled_transform_takes_pytorchs_operator():
    x, weight = whole(8, K), whole(N, K)
    slope = torch.func.grad(lambda w: ck.linear(x, w).sum())
    found = torch.compile(slope, backend="aot_eager", fullgraph=True)(weight)
    assert torch.equal(found, x.sum(0).expand(N, K))


def test_an_exported_program_holds_only_pytorchs_operators():
    layer, x = patch_always(whole_layer(), RANKING), whole(8, K)
    program = torch.export.export(layer, (x,))
    assert "cktune" not in program.graph_module.code
    assert torch.equal(program.module()(x), layer(x))
