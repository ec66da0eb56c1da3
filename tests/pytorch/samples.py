"""Operands whose products are exact, and rankings that need no tuning and few kernels."""

from collections import Counter

import pytest

from cktune import Problem, Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.runtime.discovery import open_device
from tests.support import cpu_kernel

torch = pytest.importorskip("torch", reason="tests cktune.torch")

N, K = 24, 40
PLAIN, SPLIT = cpu_kernel().id, cpu_kernel(split_k=2).id


def layer_problem(m, dtype="fp32", **fields):
    return Problem(m, N, K, dtype, **fields)


def ranking_of(winners, device="cpu"):
    """From each problem's id, or its ids in order."""
    listed = {each: [ids] if isinstance(ids, str) else ids for each, ids in winners.items()}
    entries = [
        RankingEntry(str(p), p, "test", dict.fromkeys(ids, 1.0)) for p, ids in listed.items()
    ]
    return Ranking(open_device(device).model, entries)


def whole(*shape, dtype=torch.float32, **options):
    """Small whole numbers, which sum to the same in any order."""
    return torch.randint(-3, 4, shape, dtype=dtype, **options)


def whole_layer(kind=torch.nn.Linear, n=N, k=K, **options):
    layer = kind(k, n, **options)
    for parameter in layer.parameters():
        parameter.detach().random_(-3, 4)
    return layer


def patch_always(model, ranking):
    """These problems are too small for a kernel to pay."""
    from cktune.torch import patch

    return patch(model, ranking, always=True)


def taken(model=None):
    """The count of calls, by problem and kernel."""
    from cktune.torch import calls

    counts = Counter()
    for row in calls(model):
        counts[row.problem, row.kernel] += row.count
    return dict(counts)
