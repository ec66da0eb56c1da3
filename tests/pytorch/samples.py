"""Operands whose products are exact, and rankings that need no tuning and few kernels."""

from collections import Counter

import pytest

from cktune import Problem, Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.dispatch.selection import Selector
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


def picked_ranking(*problems, device="cpu"):
    """With the best of cktune's own kernels, as predicted, for each."""
    opened = open_device(device)
    select = Selector(None, opened.model.arch, opened).select
    return ranking_of({p: select(p, None, libraries=False).kernel.id for p in problems}, device)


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


def served(model=None):
    """The count of calls on cktune's kernels, by problem."""
    return {problem: count for (problem, kernel), count in taken(model).items() if kernel}


def int4_weights(*shape, group_size=32):
    """As compressed-tensors stores them, and the values that they stand for."""
    from cktune.torch import QuantisedWeights

    values = torch.randint(-8, 8, shape)
    scales = 2.0 ** whole(*shape[:-1], shape[-1] // group_size, dtype=torch.bfloat16).clamp(max=0)
    packed = ((values + 8).unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
    exact = values * scales.float().repeat_interleave(group_size, -1)
    return QuantisedWeights.from_compressed_tensors(packed, scales), exact
