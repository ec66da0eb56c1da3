import abc
import copy
import io
import pickle

import pytest

import cktune
from cktune import InputError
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
nn = torch.nn

PROBLEM = layer_problem(8)
RANKING = ranking_of({PROBLEM: PLAIN})


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_patch_changes_only_the_kernel_and_can_be_undone(tmp_path):
    (path := tmp_path / "ranking.json").write_text(RANKING.text())
    model, x, hooked = nn.Sequential(whole_layer(), nn.ReLU(inplace=True)), whole(8, K), []
    model[0].register_forward_hook(lambda *_: hooked.append(1))

    def looks():
        state = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
        return repr(model), state, model(x).tolist()

    before, attributes = looks(), set(vars(model[0]))
    assert patch_always(model, path) is model
    assert looks() == before
    assert taken(model) == {(PROBLEM, PLAIN): 1}
    assert ck.unpatch(ck.unpatch(model)) is model
    assert looks() == before
    assert (type(model[0]), set(vars(model[0])), len(hooked)) == (nn.Linear, attributes, 3)
    assert taken() == {(PROBLEM, PLAIN): 1}
    with pytest.raises(InputError, match="no patched layer"):
        ck.calls(model)


def test_each_model_keeps_its_own_ranking_and_the_functions_take_the_latest():
    first, second, x = whole_layer(), whole_layer(), whole(8, K)
    patch_always(first, RANKING)
    patch_always(second, ranking_of({PROBLEM: SPLIT}))
    first(x), second(x), ck.matmul(x, first.weight.T)
    assert (taken(first), taken(second)) == ({(PROBLEM, PLAIN): 1}, {(PROBLEM, SPLIT): 1})
    assert taken() == {(PROBLEM, PLAIN): 1, (PROBLEM, SPLIT): 2}
    patch_always(second, RANKING)(x)
    assert taken(second) == {(PROBLEM, PLAIN): 1}
    assert type(ck.unpatch(second)) is nn.Linear


def test_a_subclass_keeps_its_forward():
    layer, x = whole_layer(Doubled), whole(8, K)
    expected = layer(x)
    assert torch.equal(patch_always(layer, RANKING)(x), expected)
    assert taken(layer) == {(PROBLEM, PLAIN): 1}
    assert isinstance(layer, Doubled)
    assert type(ck.unpatch(layer)) is Doubled


def test_tied_and_replaced_weights_are_followed():
    model = nn.Sequential(nn.Embedding(N, K), whole_layer(bias=False))
    model[0].weight = model[1].weight
    plain, tokens = copy.deepcopy(model), torch.arange(8)
    patch_always(model, RANKING)
    for each in (plain, model):
        each(tokens).sum().backward()
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    model.load_state_dict(
        {"0.weight": (a := whole(N, K)), "1.weight": (b := whole(N, K))}, assign=True
    )
    assert torch.equal(model(tokens), a[:8] @ b.T)
    assert taken(model)[PROBLEM, PLAIN] == 2


def test_a_copy_stays_patched_and_a_pickle_does_not_need_cktune():
    model, x = nn.Sequential(whole_layer(Doubled)), whole(8, K)
    twin, expected = (
        copy.deepcopy(patch_always(model, RANKING)),
        2 * (x @ model[0].weight.T + model[0].bias),
    )
    assert b"cktune" not in pickle.dumps(model)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    ck.unpatch(model)[0].weight.detach().zero_()
    assert torch.equal(twin(x), expected)
    assert torch.equal(loaded(x), expected)
    assert type(loaded[0]) is Doubled
    assert taken() == {(PROBLEM, PLAIN): 1}


def test_a_model_may_change_type_and_device_after_patching():
    narrow, kernel = layer_problem(8, "bf16"), cpu_kernel("bf16").id
    layer, x = whole_layer(bias=False), whole(8, K)
    with pytest.warns(UserWarning, match="are bf16, and the layers are torch.float32. Nothing is"):
        patch_always(layer, ranking_of({narrow: kernel}))
    expected = layer(x).bfloat16()
    assert torch.equal(layer.bfloat16()(x.bfloat16()), expected)
    assert layer.to("meta")(x.bfloat16().to("meta")).shape == (8, N)
    assert taken(layer) == {(PROBLEM, None): 1, (narrow, kernel): 1, (None, None): 1}


def test_layers_that_others_have_changed_are_left_with_a_warning():
    wrapped, x = whole_layer(), whole(8, K)
    wrapped.forward = lambda x: x
    normed = nn.utils.parametrizations.weight_norm(whole_layer())
    model = nn.ModuleList([wrapped, normed, nn.LazyLinear(N), whole_layer()])
    with pytest.warns(UserWarning, match="3 linear layer.* first is 0: another library"):
        patch_always(model, RANKING)
    for layer in model:
        layer(x)
    assert taken(model) == {(PROBLEM, PLAIN): 1}


def test_a_layer_that_was_parametrized_after_patching_is_unpatched_too():
    layer, x = patch_always(whole_layer(), RANKING), whole(8, K)
    expected = nn.utils.parametrizations.weight_norm(layer)(x)
    torch.testing.assert_close(ck.unpatch(layer)(x), expected)
    assert taken() == {(PROBLEM, PLAIN): 1}


def test_a_patch_that_can_do_nothing_says_so_and_a_failed_one_changes_nothing(tmp_path):
    for model, message in (
        (nn.ReLU(), "no nn.Linear"),
        (nn.Linear(3, 3), "no problem of these layers' sizes"),
        (nn.Linear(K, N, device="meta"), "on cpu and the model is on meta"),
    ):
        with pytest.warns(UserWarning, match=message):
            patch_always(model, RANKING)
    with pytest.raises(InputError, match="not a function"):
        patch_always(lambda x: x, RANKING)
    layer = whole_layer()
    with pytest.raises(InputError, match="absent"):
        patch_always(layer, tmp_path / "absent.json")
    assert type(layer) is nn.Linear


def test_the_problems_that_no_layer_can_use_are_named():
    backward = cktune.Problem(8, K, N, "fp32", "rrr"), cktune.Problem(N, K, 8, "fp32", "crr")
    unusable = layer_problem(8, batch=4), layer_problem(8, beta=1), layer_problem(8, layout="rrr")
    ranking = ranking_of({PROBLEM: PLAIN} | dict.fromkeys((*backward, *unusable), "vendor"))
    with pytest.warns(UserWarning, match="can use 3 of the ranking's 6") as caught:
        ck.patch(whole_layer(), ranking)
    assert str(caught[0].message).endswith(f": {'; '.join(map(str, unusable))}.")


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("inplace", [False, True])
def test_quantize_dynamic_finds_the_patched_layers(inplace):
    plain, x = nn.Sequential(whole_layer(), nn.ReLU()), whole(8, K)
    patched = ck.patch(copy.deepcopy(plain), RANKING)
    expected, found = (
        torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=inplace)
        for model in (plain, patched)
    )
    assert type(found[0]) is type(expected[0]) is torch.ao.nn.quantized.dynamic.Linear
    assert torch.equal(found(x), expected(x))


def test_a_subclass_with_a_metaclass_of_its_own_is_patched():
    class Abstract(nn.Linear, abc.ABC):
        pass

    layer = patch_always(whole_layer(Abstract), RANKING)
    layer(whole(8, K))
    assert taken(layer) == {(PROBLEM, PLAIN): 1}
    assert type(layer) in {Abstract}
    assert type(layer) not in {nn.Linear}


def test_capture_sees_a_patched_models_problems():
    layer = patch_always(whole_layer(bias=False), RANKING)
    with cktune.capture() as captured:
        layer(whole(8, K))
    assert captured.problems == {PROBLEM: 1}
