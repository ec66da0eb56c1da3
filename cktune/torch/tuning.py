"""`tune`: from a model to a patch that has been shown to pay, in one call."""

import math
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from cktune.dispatch.ranking import Ranking
from cktune.errors import CktuneError, DeviceError, InputError, NotComparableError
from cktune.model.problems import AnyProblem
from cktune.model.types import DataType
from cktune.torch.comparing import (
    LEAST_ROUNDS,
    Comparison,
    Run,
    Side,
    as_graph,
    interleaved_times,
    relative_error,
    tensors_in,
)
from cktune.torch.layers import Layer, layers_of
from cktune.torch.loading import Choices
from cktune.torch.patching import adapters_for, attach, can_use, load_for, policy_for
from cktune.torch.router import Calls, router_by_number
from cktune.workloads.capture import Capture, capture

_SAMPLE_SECONDS = 0.02
_MOST_RACING_RUNS = 20  # A problem that `run` calls once has finished its race by then.
_EPSILONS = {DataType.BF16: 2**-7, DataType.FP16: 2**-10, DataType.TF32: 2**-10}
_FP32_EPSILON = 2**-23
_ERRORS = {error.exit_code: error for error in (InputError, DeviceError, NotComparableError)}


@dataclass(frozen=True)
class Tuned:
    """What `tune` measured, and what it did with the model."""

    patched: bool
    always: bool
    """With `patched`: what to pass to `patch`, to get the same model in another process."""
    reason: str
    comparisons: dict[str, Comparison]
    """For "default" and "always", the two ways of patching, where they took any kernel."""
    problems: dict[AnyProblem, int]
    """The problems that were tuned, and how often a run calls each."""
    calls: list[Calls]
    """Where the calls went while the patch that was kept, or else the default one, was tried."""

    @property
    def speedup(self) -> float:
        """Of the model as `tune` left it."""
        if not self.patched:
            return 1.0
        return self.comparisons["always" if self.always else "default"].speedup

    def __str__(self) -> str:
        verdict = f"Patched, with always={self.always}" if self.patched else "Not patched"
        lines = [f"  {name}: {comparison}" for name, comparison in self.comparisons.items()]
        return "\n".join([f"{verdict}: {self.reason}.", *lines])


@dataclass(frozen=True)
class _Candidate:
    side: Side
    router: int
    error: float


def tune(
    model: nn.Module,
    run: Run,
    *,
    ranking: str | os.PathLike[str] = "ranking.json",
    budget: str | float = "1m",
    graph: bool = False,
    rounds: int = 15,
    tolerance: float | None = None,
) -> Tuned:
    """Tunes the problems of `run()`, and leaves the model patched only if that makes it faster.

    `run` calls the model and returns its outputs. It is called many times, and must do the same
    work each time. The winners are merged into the file `ranking`. `budget` limits the search, in
    seconds or as for `cktune tune`. With `graph`, both sides are timed as CUDA or HIP graphs.
    `tolerance` is the largest relative RMS difference that an output may show.
    """
    layers = [layer for layer in layers_of(model) if not layer.why_not_patchable()]
    devices = list(dict.fromkeys(layer.weight.device for layer in layers))
    _check_arguments(run, ranking, devices, graph, rounds, tolerance)
    before = [layer.adapter for layer in layers]
    unpatched = Side(run, partial(attach, layers, [None] * len(layers)))
    try:
        unpatched.select()
        workload = capture_usable(layers, run)
        if not (problems := workload.problems):
            raise InputError(
                "run() called no layer of the model on a problem that cktune can tune."
            )
        tolerance = _default_tolerance(problems) if tolerance is None else tolerance
        expected = _repeatable_outputs(run, devices, tolerance)
        search(workload, Path(ranking), budget, devices[0])
        choices = load_for(model, layers, Ranking.load(ranking))
        if graph:
            unpatched = Side(as_graph(run), unpatched.select)
        candidates = {
            name: _candidate(layers, choices, name == "always", run, graph, devices, expected)
            for name in ("default", "always")
        }
        comparisons = _compare(unpatched, candidates, devices, rounds)
    except BaseException:
        attach(layers, before)
        raise
    kept, reason = choose(comparisons, tolerance)
    (candidates[kept].side if kept else unpatched).select()
    calls = router_by_number(candidates[kept or "default"].router).calls()
    calls.sort(key=lambda row: -row.count)
    return Tuned(kept is not None, kept == "always", reason, comparisons, problems, calls)


def _check_arguments(
    run: Run,
    ranking: object,
    devices: Sequence[torch.device],
    graph: bool,
    rounds: int,
    tolerance: float | None,
) -> None:
    if not callable(run):
        raise InputError(f"run is a function that calls the model, not a {type(run).__name__}.")
    if not isinstance(ranking, str | os.PathLike):
        raise InputError(f"ranking is the path of a file to write, not a {type(ranking).__name__}.")
    if not isinstance(rounds, int) or rounds < LEAST_ROUNDS:
        raise InputError(
            f"rounds is {rounds!r}, but must be a whole number from {LEAST_ROUNDS} up."
        )
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"tolerance is {tolerance!r}, but must be a number from 0 up.")
    if not devices:
        raise InputError(
            "The model has no nn.Linear, Conv1D, convolution or expert layer to patch."
        )
    kinds = sorted({device.type for device in devices})
    if kinds not in (["cpu"], ["cuda"]):
        raise InputError(
            f"The model's layers are on {' and '.join(kinds)}. They must be on the CPU or on GPUs."
        )
    if graph and kinds == ["cpu"]:
        raise InputError("graph=True needs a model on a GPU.")


def capture_usable(layers: Sequence[Layer], run: Run) -> Capture:
    """The calls of `run` that the layers could serve. Tuning attention's would waste the budget."""
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.filterwarnings("ignore", "Skipped .* multiplies matrices in its own way")
        with capture() as captured:
            run()
    return captured.restricted_to({each for each in captured.problems if can_use(layers, each)})


def search(workload: Capture, ranking: Path, budget: str | float, device: torch.device) -> None:
    """Runs `cktune tune`, in a process of its own."""
    maker = "hip" if torch.version.hip else "cuda"
    spec = "cpu" if device.type == "cpu" else f"{maker}:{device.index}"
    with tempfile.TemporaryDirectory() as folder:
        workload.save(shapes := Path(folder, "shapes.csv"))
        options = [f"--output={ranking}", f"--budget={budget}", f"--device={spec}", "--json"]
        command = [sys.executable, "-m", "cktune", "tune", str(shapes), *options]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    # A run that printed its results may still exit with 1: some problem then has no winner, and
    # its layers stay with PyTorch.
    if not (done.returncode in (0, 1) and done.stdout and ranking.exists()):
        error = _ERRORS.get(done.returncode, CktuneError)
        raise error(f"`cktune tune` failed:\n{done.stderr.strip()}")


def _default_tolerance(problems: Iterable[AnyProblem]) -> float:
    """Rounding errors grow from layer to layer, so half of the narrowest type's bits must agree."""
    return math.sqrt(max(_EPSILONS.get(problem.dtype, _FP32_EPSILON) for problem in problems))


def _outputs(run: Run, devices: Sequence[torch.device]) -> list[Tensor]:
    """With the same random numbers each time, as for dropout."""
    gpus = [device for device in devices if device.type == "cuda"]
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        return tensors_in(run())


def _repeatable_outputs(
    run: Run, devices: Sequence[torch.device], tolerance: float
) -> list[Tensor]:
    if not (expected := _outputs(run, devices)):
        raise InputError(
            "run() returned no tensor. It must return the model's outputs, to compare them."
        )
    if (error := relative_error(expected, _outputs(run, devices))) > tolerance:
        raise InputError(
            f"Two calls of run() on the unpatched model differ by {error:.2g}, more than the "
            f"tolerance of {tolerance:.2g}. It must compute the same each time."
        )
    return expected


def _candidate(
    layers: Sequence[Layer],
    choices: Choices,
    always: bool,
    run: Run,
    graph: bool,
    devices: Sequence[torch.device],
    expected: Sequence[Tensor],
) -> _Candidate:
    policy = policy_for(layers, choices, always)
    select = partial(attach, layers, adapters_for(layers, policy))
    select()
    for _ in range(_MOST_RACING_RUNS):
        run()
        if not policy.is_racing:
            break
    side = Side(as_graph(run) if graph else run, select)
    return _Candidate(side, policy.router, relative_error(expected, _outputs(side.run, devices)))


def _compare(
    unpatched: Side, candidates: dict[str, _Candidate], devices: Sequence[torch.device], rounds: int
) -> dict[str, Comparison]:
    """Only the candidates that use some kernel of cktune's are timed."""
    serving = {
        name: candidate
        for name, candidate in candidates.items()
        if any(row.kernel for row in router_by_number(candidate.router).calls())
    }
    if not serving:
        return {}
    sides = [unpatched, *(candidate.side for candidate in serving.values())]
    baseline, *others = interleaved_times(sides, devices, rounds, _SAMPLE_SECONDS)
    return {
        name: Comparison.of(baseline, times, candidate.error)
        for (name, candidate), times in zip(serving.items(), others, strict=True)
    }


def choose(comparisons: dict[str, Comparison], tolerance: float) -> tuple[str | None, str]:
    """The way of patching to keep, if any, and why."""
    if not comparisons:
        return None, "the ranking has no kernel that beats the vendor library on these layers"
    if (error := max(each.error for each in comparisons.values())) > tolerance:
        return None, f"the outputs differ by {error:.2g}, and the tolerance is {tolerance:.2g}"
    faster = {name: each for name, each in comparisons.items() if each.interval[0] > 1}
    if not faster:
        return None, "the patched model was not clearly faster"
    # The default also protects the calls that `run` did not make, so it wins a tie.
    if "default" in faster and "always" in faster:
        is_better = faster["always"].interval[0] > faster["default"].speedup
        name = "always" if is_better else "default"
    else:
        (name,) = faster
    return name, f"a run is {faster[name].speedup:.3f} times as fast"
