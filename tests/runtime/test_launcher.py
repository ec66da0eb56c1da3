"""The native launcher as Python calls it, on the CPU."""

import gc
import sys
import weakref

import pytest

from cktune import DeviceError, InputError, Problem
from cktune.compile import cache
from cktune.model.plan import Launch, Pointer, int64
from cktune.runtime import operands
from cktune.runtime.discovery import open_device
from cktune.runtime.operands import OperandReader
from tests.support import cpu_kernel, python

PROBLEM = Problem(4, 6, 8, "fp32", "rrr")


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the torch extra")


def tensors(torch):
    return [torch.ones(4, 8), torch.nn.Parameter(torch.ones(8, 6)), torch.ones(4, 6)]


@pytest.fixture
def read(torch):
    """A reader that has passed these tensors, and so remembers what they are like."""
    read = OperandReader(PROBLEM, open_device("cpu")).read
    for _ in range(2):
        read(tensors(torch), 0)
    return read


def test_tensors_like_the_last_ones_are_read_without_python(torch, read, monkeypatch):
    monkeypatch.delattr(operands._OperandChecker, "inspect")
    with torch.inference_mode():
        given = tensors(torch)
    given[0] = torch.ones(5, 8)[1:]
    assert read(given, 0) == ([*(tensor.data_ptr() for tensor in given), 0], True)


@pytest.mark.gpu("any")
def test_tensors_on_a_gpu_are_read_without_python_too(torch, monkeypatch):
    read = OperandReader(PROBLEM, open_device()).read
    given = [tensor.cuda() for tensor in tensors(torch)]
    for _ in range(2):
        read(given, 0)
    with pytest.raises(InputError, match="is on cpu"):
        read(tensors(torch), 0)
    monkeypatch.delattr(operands._OperandChecker, "inspect")
    given[0] = torch.ones(5, 8, device="cuda")[1:]
    assert read(given, 0) == ([*(tensor.data_ptr() for tensor in given), 0], True)


def without_storage(torch):
    tensor = torch.ones(4, 8)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda torch: torch.ones(4, 8, dtype=torch.int32), "is int32"),
        (lambda torch: torch.ones(5, 8), "has shape"),
        (lambda torch: torch.ones(4, 9)[:, :8], "strides"),
        (lambda torch: torch.ones(4, 8, device="meta"), "is on meta"),
        (lambda torch: torch.ones(4, 8).to_sparse(), "sparse"),
        (lambda torch: torch._neg_view(torch.ones(4, 8)), "negated"),
        (without_storage, "null"),
        (lambda torch: 1 << 64, "null or misaligned"),
        (lambda torch: "text", "is a str"),
    ],
)
def test_an_unlike_operand_is_refused_after_others_have_passed(torch, read, make, message):
    _, b, c = tensors(torch)
    for _ in range(2):
        with pytest.raises(InputError, match=f"do not fit.*A.*{message}"):
            read([make(torch), b, c], 0)


def test_a_remembered_output_may_not_overlap_an_input(torch, read):
    a, b, _ = tensors(torch)
    with pytest.raises(InputError, match="C overlaps A"):
        read([a, b, a.view(-1)[8:].view(4, 6)], 0)


def test_a_reader_keeps_no_operand_and_frees_its_problem(torch):
    problem, given = Problem(4, 6, 8, "fp32", "rrr"), tensors(torch)
    reader = OperandReader(problem, open_device("cpu"))
    counts = list(map(sys.getrefcount, given))
    for _ in range(3):
        reader.read(given, 0)
    assert list(map(sys.getrefcount, given)) == counts
    (checker,) = [
        weakref.ref(each)
        for each in gc.get_objects()
        if type(each) is operands._OperandChecker and each._problem is problem and each.slot == 0
    ]
    del reader
    assert checker() is None


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (Launch("absent", 1, 1, ()), "no kernel absent"),
        (Launch("gemm", 1 << 32, 1, ()), "size of 4294967296"),
        (Launch("gemm", 1, 1, (int64(0),) * 257), "more than 256 arguments"),
        (Launch("gemm", 1, 1, (Pointer(1024),)), "too many operands"),
    ],
)
def test_a_launch_past_a_limit_is_refused(launch, message):
    with pytest.raises(DeviceError, match=message):
        open_device("cpu").bind(cache.compiled(cpu_kernel().source()), launch)


def test_python_exits_cleanly_while_a_daemon_thread_launches():
    script = """import threading
from cktune import Dispatcher, Problem
from tests.support import operands
problem, dispatcher = Problem(8, 8, 8, "fp32"), Dispatcher(device="cpu")
arrays, launched = operands(problem), threading.Event()
def repeat():
    while True:
        dispatcher.launch(*arrays, problem)
        launched.set()
threading.Thread(target=repeat, daemon=True).start()
assert launched.wait(300)"""
    done = python("-c", script)
    assert done.code == 0, done.err
