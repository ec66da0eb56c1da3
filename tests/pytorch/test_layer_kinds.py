"""Convolution layers, and the `Conv1D` of transformers."""

import copy

import pytest

import cktune
from cktune import Dispatcher
from tests.pytorch.samples import K, N, patch_always, ranking_of, taken, torch, whole
from tests.support import cpu_kernel

ck = pytest.importorskip("cktune.torch")
nn = torch.nn


class Conv1D(nn.Module):
    """Stands in for the class in transformers, which is no dependency."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self, nf, nx):
        super().__init__()
        self.nf = nf
        self.weight, self.bias = nn.Parameter(whole(nx, nf)), nn.Parameter(whole(nf))

    def forward(self, x):
        product = torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight)
        return product.view(*x.shape[:-1], self.nf)


def with_whole_parameters(layer):
    for parameter in layer.parameters():
        parameter.detach().random_(-3, 4)
    return layer


def output_and_gradients(layer, x):
    y = layer(x)
    gradient = torch.arange(y.numel(), dtype=y.dtype).remainder(3).view(y.shape)
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), gradient)


def ranking_for(run):
    with cktune.capture() as captured:
        run()
    dispatcher = Dispatcher(device="cpu")
    winners = {problem: dispatcher.select_kernel(problem).id for problem in captured.problems}
    return ranking_of(winners), winners


def test_conv1d_takes_the_captured_problems_in_both_passes():
    plain, x = Conv1D(N, K), whole(2, 4, K, requires_grad=True)
    with cktune.capture() as captured:
        expected = output_and_gradients(plain, x)
    winners = {each: cpu_kernel(layout=each.layout).id for each in captured.problems}
    patched = patch_always(copy.deepcopy(plain), ranking_of(winners))
    assert all(map(torch.equal, output_and_gradients(patched, x), expected))
    assert len(winners) == 3
    assert taken(patched) == dict.fromkeys(winners.items(), 1)
    other = whole(50, K)
    assert torch.equal(ck.patch(patched, ranking_of(winners))(x=other), plain(other))
    assert type(ck.unpatch(patched)) is Conv1D


def channels_last(*shape):
    return whole(*shape).movedim(-1, 1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make_layer", "make_input"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1), lambda: whole(2, 4, 9)),
        (lambda: nn.Conv1d(4, 6, 3), lambda: channels_last(2, 9, 4)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, dilation=(1, 2)), lambda: whole(2, 4, 6, 7)),
        (lambda: nn.Conv2d(4, 6, 3, padding="valid"), lambda: channels_last(2, 6, 7, 4)),
        (lambda: nn.Conv2d(4, 6, (2, 3), padding="same"), lambda: whole(2, 4, 6, 14)[..., ::2]),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), lambda: whole(1, 4, 5, 5)),
        (
            lambda: nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last),
            lambda: whole(2, 4, 6, 7),
        ),
        (lambda: nn.Conv3d(2, 4, 2, bias=False), lambda: whole(1, 2, 3, 4, 5)),
    ],
)
def test_a_convolution_takes_the_captured_problem_and_keeps_its_gradients(make_layer, make_input):
    plain, x = with_whole_parameters(make_layer()), make_input().requires_grad_()
    ranking, winners = ranking_for(lambda: plain(x))
    patched = patch_always(copy.deepcopy(plain), ranking)
    expected, found = output_and_gradients(plain, x), output_and_gradients(patched, x)
    assert all(map(torch.equal, found, expected))
    assert found[0].stride() == expected[0].stride()
    with torch.inference_mode():
        assert torch.equal(patched(x), expected[0])
    assert taken(patched) == dict.fromkeys(winners.items(), 2)


@pytest.fixture
def convolutions():
    plain, x = with_whole_parameters(nn.Conv2d(4, 6, 3, padding=1)), whole(2, 4, 5, 5)
    ranking, _ = ranking_for(lambda: plain(x))
    return plain, patch_always(copy.deepcopy(plain), ranking), x


def test_other_calls_of_a_convolution_are_pytorchs(convolutions):
    plain, patched, x = convolutions
    for other in (x[0], x[:1], x[:0]):
        assert torch.equal(patched(other), plain(other))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(patched(x), plain(x), rtol=0, atol=0)
    assert torch.equal(torch.compile(patched, backend="eager", fullgraph=True)(x), plain(x))
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        patched(x[:, :2])
    for layer in (plain, patched):
        layer.stride = 2
    assert torch.equal(patched(x), plain(x))
    assert not any(kernel for _, kernel in taken(patched))


def test_a_convolutions_output_may_be_changed_in_place_and_differentiated_twice(convolutions):
    *layers, x = convolutions
    results = []
    for layer in layers:
        y = layer(x.requires_grad_()).relu_()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), layer.weight))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all(kernel for _, kernel in taken(layers[1]))


def test_convolutions_that_no_kernel_can_serve_keep_their_class():
    class Flipped(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight.flip(-1), bias)

    model = nn.ModuleList([nn.Conv2d(4, 6, 3), Flipped(4, 6, 3), nn.Conv2d(4, 8, 1)])
    ranking, _ = ranking_for(lambda: model[0](whole(2, 4, 5, 5)))
    with pytest.warns(UserWarning, match="first is 1: it has a _conv_forward of its own"):
        ck.patch(model, ranking)
    assert type(model[0]) is not nn.Conv2d
    assert type(model[1]) is Flipped
    assert type(model[2]) is nn.Conv2d
