"""Requests for probe.cpp, and Python's own answers to them."""

import json
import sys
from pathlib import Path

from cktune import Problem
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.selection import Selector
from cktune.kernels.candidate import bind
from cktune.model.plan import slot_alignments
from cktune.model.types import GEMM_LAYOUTS, Broadcast, DataType, Scale
from cktune.runtime.discovery import open_device

WORKSPACE, STREAM = 4 << 40, 77


def request(verb, problem, offset=0, *numbers, defaults=False):
    """With `defaults`, B's and C's types and the leading dimensions are left unsaid."""
    p, types = problem, list(DataType)
    optional = types.index(p.b_dtype), types.index(p.out_dtype), p.lda, p.ldb, p.ldc
    fields = (
        p.m,
        p.n,
        p.k,
        types.index(p.dtype),
        GEMM_LAYOUTS.index(p.layout),
        p.batch,
        p.alpha,
        p.beta,
        *((-1, -1, 0, 0, 0) if defaults else optional),
        list(Scale).index(p.scale),
        list(Broadcast).index(p.broadcast),
    )
    return " ".join(map(str, [verb, *fields, offset, *numbers]))


def addresses_of(problem, offset):
    """In the order of a plan's slots."""
    operands = [((i + 1) << 40) + offset * x.dtype.size for i, x in enumerate(problem.matrices)]
    return [*operands, WORKSPACE, *((5 << 40, 6 << 40) if problem.scales else (0, 0))]


def launch_requests(problem, offset, stream=STREAM):
    a, b, c, workspace, *scales = addresses_of(problem, offset)
    run = request("run", problem, offset, a, b, c, workspace, 1 << 40, *scales, stream)
    return [run, request("workspace", problem, offset)]


def launch_from_python(path, cases):
    """Prints what the probe does for `launch_requests`, between the stand-in driver's lines."""
    ranking, device = Ranking.load(path), open_device("cuda:0")
    selector = Selector(None, device.model.arch, device)

    def pick(problem, offset):
        alignments = slot_alignments(dict(enumerate(addresses_of(problem, offset)[:3])))
        return selector.select(problem, ranking, alignments, libraries=False).kernel, alignments

    for document, offset in cases:
        problem = Problem.from_json(document)
        (kernel, alignments), (usual, _) = pick(problem, offset), pick(problem, 0)
        executable = bind(kernel, problem, device, alignments)
        executable(addresses_of(problem, offset), STREAM)
        workspace_bytes = max(executable.workspace_bytes, usual.plan(problem).workspace_bytes)
        print(kernel.id, workspace_bytes, sep="\n", flush=True)


if __name__ == "__main__":
    launch_from_python(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))
