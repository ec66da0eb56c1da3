"""Choices for problems near tuned ones, and the bounds on what a dispatcher remembers."""

import gc
import sys
import warnings
from types import SimpleNamespace

import pytest

from cktune import Dispatcher, KernelKeyBuilder, Problem, Ranking
from cktune.compile import cache
from cktune.dispatch import dispatcher as dispatcher_module
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.dispatch.selection import Selector
from cktune.model.arch import Backend, DeviceModel
from cktune.model.records import IMPORTED, METHOD, VENDOR
from cktune.runtime.discovery import open_device
from cktune.runtime.executable import Executable
from tests.support import assert_computes, cpu_kernel

KERNEL = cpu_kernel().id
H100 = DeviceModel("H100", "sm90", 132)


def layer(m, n=64, **fields):
    return Problem(m, n, 64, "fp32", **fields)


def ranking_of(times_by_m, method=METHOD):
    entries = [RankingEntry("layer", layer(m), method, times) for m, times in times_by_m.items()]
    return Ranking(open_device("cpu").model, entries)


def test_the_librarys_time_is_interpolated_between_the_nearest_entries():
    times = {16: {KERNEL: 1.0, VENDOR: 1.6}, 64: {VENDOR: 4.0, KERNEL: 10.0}}
    ratio = ranking_of(times).nearby.library_ratio
    assert ratio(layer(32)) == pytest.approx((1.6 * 0.4) ** 0.5)
    assert ratio(layer(17)) == pytest.approx(1.6, rel=0.01)
    assert ratio(layer(64, n=68)) == pytest.approx(0.4, rel=0.02)
    for unlike in (layer(4096), layer(32, n=4096), layer(32, lda=65), layer(32, layout="rrr")):
        assert ratio(unlike) is None


@pytest.mark.parametrize(
    ("times", "method", "takes_library"),
    [
        ({VENDOR: 1.0, KERNEL: 1.2}, METHOD, True),
        ({VENDOR: 1.01, KERNEL: 1.0}, METHOD, True),  # A tie.
        ({KERNEL: 1.0, VENDOR: 1.2}, METHOD, False),
        ({KERNEL: 1.0}, METHOD, False),
        ({VENDOR: 1.0, KERNEL: 1.2}, IMPORTED, False),
    ],
)
def test_between_tuned_sizes_the_library_runs_where_it_won_nearby(times, method, takes_library):
    dispatcher = Dispatcher(device="cpu")
    with warnings.catch_warnings(action="ignore"):
        dispatcher.set_heuristic(ranking_of({32: times, 48: times}, method))
        selection = dispatcher.explain(layer(40))
        assert_computes(dispatcher.run, layer(40))
    assert (selection.kernel.id == VENDOR) == takes_library


def test_an_untimed_library_stays_behind_the_winner_only_just_below_its_size():
    poor = KernelKeyBuilder().tile(128, 128, 64).persistent(True).stream_k(True).build("sm90").id
    entry = RankingEntry("layer", Problem(16, 512, 2048), METHOD, {poor: 1.0})
    ranking, preference = Ranking(H100, [entry]), Selector(None, "sm90").preference
    for m, expected in ((8, poor), (7, VENDOR)):
        names = (offer.name for offer in preference.offers(Problem(m, 512, 2048), ranking))
        assert next(name for name in names if name in (poor, VENDOR)) == expected


@pytest.mark.gpu("sm90")
def test_an_untuned_dispatcher_runs_the_predicted_library_in_a_graph():
    torch = pytest.importorskip("torch", reason="the library is called through PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without GPU support")
    x, w = (torch.randn(rows, 14336, dtype=torch.half, device="cuda") for rows in (3000, 4096))
    y, problem, dispatcher = x.new_zeros(3000, 4096), Problem.from_ab(x, w.T), Dispatcher()
    assert dispatcher.select_kernel(problem).id == VENDOR
    dispatcher.prepare(problem, stream := torch.cuda.Stream())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        dispatcher.launch(x, w.T, y, problem)
    graph.replay()
    assert dispatcher.validate(x, w.T, y, problem)


@pytest.mark.gpu("any")
def test_a_graph_replays_after_its_problem_was_forgotten(monkeypatch):
    torch = pytest.importorskip("torch", reason="captures with PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without GPU support")
    monkeypatch.setattr(dispatcher_module, "_MOST_PROBLEMS", 2)
    key = KernelKeyBuilder().tile(128, 128, 64).split_k(16).build(open_device().model.arch)
    dispatcher, problem = Dispatcher(), Problem(64, 128, 2048)
    dispatcher.set_heuristic(lambda problem: [key.id])
    x, w = (torch.randn(rows, 2048, dtype=torch.half, device="cuda") for rows in (64, 128))
    y = x.new_zeros(64, 128)
    dispatcher.prepare(problem, stream := torch.cuda.Stream())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        dispatcher.launch(x, w.T, y, problem)
    for m in range(1, 6):
        dispatcher.prepare(other := Problem(m, 128, 2048))
        dispatcher.launch(x[:m], w.T, y[:m], other)
    gc.collect()
    y.zero_()
    graph.replay()
    assert dispatcher.validate(x, w.T, y, problem)


def test_with_no_ranking_the_shipped_one_predicts_where_the_library_wins():
    selector = Selector(None, "sm90")
    large = selector.select(Problem(3000, 4096, 14336, "fp16"), None)
    assert (large.kernel.id, large.source, large.shipped) == (VENDOR, "nearby", True)
    for problem in (Problem(8, 4096, 4096, "bf16"), Problem(3001, 4097, 4093, "fp16")):
        assert selector.select(problem, None).kernel.id != VENDOR


def test_a_prediction_does_not_import_pytorch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    gpu = SimpleNamespace(model=H100, backend=Backend.CUDA)
    selection = Selector(None, "sm90", gpu).select(Problem(3000, 4096, 14336, "fp16"), None)
    assert (selection.source, "torch" in sys.modules) == ("model", False)


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setattr(dispatcher_module, "_MOST_PROBLEMS", 4)
    dispatcher = Dispatcher(device="cpu")
    dispatcher.set_heuristic(lambda problem: [KERNEL])
    return dispatcher


def live(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


def test_endless_new_sizes_take_bounded_memory_and_compile_nothing_again(forgetful, monkeypatch):
    def meet(sizes):
        for m in sizes:
            assert forgetful.select_kernel(layer(m)).id == KERNEL
            assert_computes(forgetful.run, layer(m))
        return live(Executable), live(Problem)

    before = meet(range(1, 9))
    monkeypatch.setattr(cache, "compiled", lambda *_: pytest.fail("it compiled"))
    after = meet([*range(9, 30), 1])
    assert after[0] <= before[0]
    assert after[1] <= before[1]


def test_other_sizes_do_not_evict_a_prepared_problem(forgetful, monkeypatch):
    forgetful.prepare(layer(100))
    for m in range(1, 9):
        assert_computes(forgetful.run, layer(m))
    monkeypatch.setattr(Selector, "select", lambda *_, **__: pytest.fail("it chose again"))
    assert_computes(forgetful.run, layer(100))


def test_unranked_problems_are_warned_of_only_so_often():
    dispatcher = Dispatcher(device="cpu")
    dispatcher.set_heuristic(ranking_of({}))
    with pytest.warns(UserWarning, match="Nothing is ranked") as warned:
        list(map(dispatcher.select_kernel, map(layer, range(1, 150))))
    assert len(warned) == 100
