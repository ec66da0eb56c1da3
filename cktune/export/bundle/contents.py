"""A bundle's `contents.txt`, in the order in which native/export/bundle/src/contents.h reads it.

It holds only integers and length-prefixed strings, so its reader needs no parser, and users' text
needs no escaping.
"""

import dataclasses
import struct
import zlib
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from cktune.dispatch.heuristic import LARGEST_CORRECTION, Correction
from cktune.dispatch.preference import ListedTier, Tier
from cktune.dispatch.terms import Sizes
from cktune.errors import InputError
from cktune.export.bundle.choices import Build, Choices
from cktune.export.bundle.layers import RepackedCopies, field_texts, slots_of, symbolic_operands
from cktune.export.bundle.shapes import ServedShape, has_named_operands, scalars_of
from cktune.export.bundle.symbols import Formula, Formulas, Operator, Symbol
from cktune.export.bundle.tracing import Case
from cktune.model.arch import Architecture, Backend
from cktune.model.operands import Role
from cktune.model.plan import (
    FULL_ALIGNMENT,
    Argument,
    Group,
    Launch,
    LaunchPlan,
    Pointer,
    Scalar,
    TensorMap,
)
from cktune.model.source import CodeObject
from cktune.ops.gemm.problem import Problem

FORMAT, VERSION = "cktune-bundle", 1
_PLAIN_VERSION, _LAYERS_VERSION = 2, 3
"""Version 1 has only the terms "waves-1", and its tiers have no tuned sizes. Version 3 adds
operands that go by name and pointers with offsets, and is written only where there are some."""

_NOT_BUNDLED = -1

_ENDINGS = {Backend.CUDA: "cubin", Backend.HIP: "hsaco", Backend.CPU: "so"}
_KNOWN_FIELDS: Mapping[type, str] = {
    LaunchPlan: "launches workspace_bytes alignment",
    Launch: "entry blocks threads arguments shared_bytes cluster blocks_per_unit dependent "
    "blocks_yz threads_yz",
    Group: "members",
    Scalar: "format value",
    Pointer: "slot size offset",
    TensorMap: "slot element_bytes sizes stride_bytes box swizzle_bytes offset tf32",
}


class _Kind(IntEnum):
    SIGNED = 0
    UNSIGNED = 1
    REAL = 2
    POINTER = 3
    TENSOR_MAP = 4
    PLACE = 5


def file_of(code: CodeObject, arch: Architecture) -> str:
    """Named by its content, since dlopen treats two libraries with one name as the same."""
    return f"kernels/{code.digest[:16]}.{_ENDINGS[arch.backend]}"


def as_contents(
    arch: Architecture,
    formulas: Formulas,
    shapes: Sequence[Choices],
    codes: Mapping[Build, CodeObject],
    pool: CodeObject | None,
) -> bytes:
    writer = _Writer(formulas, codes)
    written = [writer.shape(each) for each in shapes if not has_named_operands(each.shape)]
    layers = [writer.layer(each) for each in shapes if has_named_operands(each.shape)]
    additions = (writer.places.rows(), layers) if layers or writer.places.rows() else ()
    files = [
        (build.kernel.id, file_of(code, arch), zlib.crc32(code.binary))
        for build, code in codes.items()
    ]
    pools = [("the thread pool", file_of(pool, arch), zlib.crc32(pool.binary))] if pool else []
    sections = (
        (arch.name, arch.backend.value, list(arch.cpu_features)),
        files,
        pools,
        list(map(_formula, formulas.all)),
        list(map(_correction, writer.corrections)),
        *(table.rows() for table in writer.tables),
        written,
        *additions,
    )
    body = b"\n".join(map(_encoded, sections)) + b"\n"
    version = _LAYERS_VERSION if additions else _PLAIN_VERSION
    return f"{FORMAT} {version} {zlib.crc32(body)}\n".encode() + body


class _Table:
    """Cases share most of their parts, so each is stored once and named by its index."""

    def __init__(self) -> None:
        self._indices: dict[bytes, int] = {}

    def add(self, row: Any) -> int:
        return self._indices.setdefault(_encoded(row), len(self._indices))

    def rows(self) -> list[bytes]:
        return list(self._indices)


class _Writer:
    def __init__(self, formulas: Formulas, codes: Mapping[Build, CodeObject]) -> None:
        self._formulas, self._index = formulas, formulas.index_of
        self._builds = {build: index for index, build in enumerate(codes)}
        self._codes = list(codes.values())
        self.corrections: dict[Correction | None, int] = {}
        self.tables = _Table(), _Table(), _Table(), _Table(), _Table()
        self._maps, self._arguments, self._launches, self._guards, self._cases = self.tables
        self.places = _Table()

    def _cases_of(self, choices: Choices) -> dict[Build, list[list[Case]]]:
        """For each build and each alignment. A kernel's other sources are other candidates."""
        found = {}
        for build in filter(self._builds.__contains__, choices.builds):
            plans = choices.plans[build.kernel]
            found[build] = [
                [x for x in cases if plans.sources.get(x.guards, build.source) == build.source]
                for cases in plans.cases.values()
            ]
        return found

    def _candidates(self, cases: Mapping[Build, list[list[Case]]]) -> list[tuple[Any, ...]]:
        candidates = []
        for build, by_alignment in cases.items():
            code = self._builds[build]
            rows = ([self._case(case, code) for case in each] for each in by_alignment)
            candidates.append((code, *rows))
        return candidates

    def layer(self, choices: Choices) -> tuple[Any, ...]:
        shape, cases, copies = choices.shape, self._cases_of(choices), RepackedCopies(choices.shape)
        # A kernel that is there only for misaligned operands must not oblige every caller to keep
        # the original of a repacked weight.
        orders = *choices.measured.values(), *(names for _, names in choices.ranges)
        usual = {names[0] for names in orders if names}
        read_slots: set[int] = set()
        for build, by_alignment in cases.items():
            for each in by_alignment:
                for place, (guards, outcome) in enumerate(each):
                    if isinstance(outcome, LaunchPlan):
                        plan = copies.applied_to(outcome, self._builds[build])
                        each[place] = Case(guards, plan)
                        if build.kernel.id in usual:
                            read_slots.update(*map(slots_of, plan.launches))

        operands: list[tuple[Any, ...]] = []
        for spec in symbolic_operands(shape, self._formulas):
            matrix, is_needed = (
                spec.tensor,
                spec.role is not Role.CONSTANT or spec.slot in read_slots,
            )
            extent = matrix.bytes_of(matrix.inner), matrix.bytes_of(matrix.ld), matrix.span_bytes
            described = spec.name, spec.slot, spec.vectorised, is_needed, matrix.bytes_of(1)
            operands.append((*described, *map(self._index, extent), [], 0, 1))
        for name, slot, repack, alignment, code in copies.all.values():
            launches = [self._launch(launch, self._codes[code]) for launch in repack.launches]
            extent = (self._index(repack.size),) * 3
            operands.append(
                (
                    name,
                    slot,
                    False,
                    slot in read_slots,
                    FULL_ALIGNMENT,
                    *extent,
                    launches,
                    code,
                    alignment,
                )
            )
        problem = shape.smallest
        return (
            problem.op,
            field_texts(shape),
            operands,
            problem.operands.index(problem.result),
            self._candidates(cases),
            _measured(choices, list(cases)),
            [(last, _places(names, list(cases))) for last, names in choices.ranges],
        )

    def shape(self, choices: Choices) -> tuple[Any, ...]:
        assert isinstance(choices.shape, ServedShape)
        problem, cases = choices.shape.smallest, self._cases_of(choices)
        places = {build.kernel.id: place for place, build in enumerate(cases)}
        usual = Problem(1, 1, 1, problem.dtype)
        return (
            problem.n,
            problem.k,
            problem.batch,
            0 if choices.shape.lda_is_m else problem.lda,
            problem.ldb,
            problem.ldc,
            problem.dtype,
            problem.b_dtype,
            problem.out_dtype,
            problem.layout,
            problem.scale,
            problem.broadcast,
            usual.out_dtype,
            [matrix.dtype.size for matrix in problem.matrices],
            list(Sizes.of(problem)),
            self._candidates(cases),
            _measured(choices, list(cases)),
            [self._tier(tier, places) for tier in choices.tiers],
        )

    def _tier(self, tier: Tier, places: Mapping[str, int]) -> tuple[Any, ...]:
        """Its machine, correction, kernels, tuned sizes and head start."""
        if isinstance(tier, ListedTier):
            listed: list[Any] = [(places[name], [], []) for name in tier.times_us if name in places]
            return [], self._correction_index(None), listed, [], 0
        correction = tier.model.correction
        traits = tier.model.stored_traits(tier.library)
        words = tier.library.words(correction.vocabulary if correction else ())
        members = [
            (places[name], traits[:, row].tolist(), np.flatnonzero(words[row]).tolist())
            for row, name in enumerate(tier.ids)
            if name in places
        ]
        machine = list(map(float, tier.library.machine))
        sizes = [(size.m, places.get(size.winner, _NOT_BUNDLED)) for size in tier.tuned_sizes]
        return machine, self._correction_index(correction), members, sizes, tier.head_start

    def _correction_index(self, correction: Correction | None) -> int:
        return self.corrections.setdefault(correction, len(self.corrections))

    def _case(self, case: Case, code: int) -> int:
        guards = self._guards.add(list(case.guards))
        if isinstance(plan := case.outcome, str):
            return self._cases.add((guards, plan, [], self._index(0), self._index(1)))
        _check_known(plan)
        launches = [self._launch(launch, self._codes[code]) for launch in plan.launches]
        numbers = map(self._index, (plan.workspace_bytes, plan.alignment))
        return self._cases.add((guards, "", launches, *numbers))

    def _launch(self, launch: Launch, code: CodeObject) -> int:
        _check_known(launch)
        numbers = (
            launch.blocks,
            *launch.blocks_yz,
            launch.threads,
            *launch.threads_yz,
            launch.shared_bytes,
            launch.cluster,
            launch.blocks_per_unit,
            launch.dependent,
        )
        arguments = list(map(self._argument, launch.arguments))
        return self._launches.add(
            (code.symbol or launch.entry, *map(self._index, numbers), arguments)
        )

    def _argument(self, argument: Argument) -> int:
        _check_known(argument)
        members = argument.members if isinstance(argument, Group) else (argument,)
        return self._arguments.add(list(map(self._member, members)))

    def _member(self, member: Scalar | Pointer | TensorMap) -> tuple[_Kind, int, int]:
        """Its kind and its bytes, and then a formula, a slot, a place or a tensor map."""
        _check_known(member)
        if isinstance(member, Pointer):
            if isinstance(member.offset, Symbol) or member.offset:
                return _Kind.PLACE, 8, self.places.add((member.slot, self._index(member.offset)))
            return _Kind.POINTER, 8, member.slot
        if isinstance(member, TensorMap):
            lists = member.sizes, member.stride_bytes, member.box
            numbers = member.element_bytes, member.swizzle_bytes, member.offset, member.tf32
            recipe = (
                member.slot,
                *map(self._index, numbers),
                *(list(map(self._index, each)) for each in lists),
            )
            return _Kind.TENSOR_MAP, 128, self._maps.add(recipe)
        code, value, size = member.format, member.value, struct.calcsize(member.format)
        if not isinstance(value, Symbol):  # Its bits, so that C++ need not know every format.
            bits = int.from_bytes(struct.pack(code, value), "little", signed=True)
            return _Kind.SIGNED, size, self._index(bits)
        if code in "e?":
            raise _unsupported(f"a varying scalar of format {code}")
        kind = _Kind.REAL if code in "fd" else _Kind.SIGNED if code.islower() else _Kind.UNSIGNED
        return kind, size, value.index


def _check_known(part: Any) -> None:
    """A field that plans gain later must not be dropped silently."""
    known = _KNOWN_FIELDS.get(type(part), "").split()
    if len(vars(part)) != len(known):
        for field in dataclasses.fields(part):
            if field.name not in known and getattr(part, field.name) != field.default:
                raise _unsupported(f"the {field.name} of a {type(part).__name__}")


def _places(names: Sequence[str], candidates: Sequence[Build]) -> list[int]:
    """Those of the candidates that have these ids, in the ids' order."""
    ids = [build.kernel.id for build in candidates]
    return [place for name in names for place, own in enumerate(ids) if own == name]


def _measured(choices: Choices, candidates: Sequence[Build]) -> list[tuple[Any, ...]]:
    return [
        (problem.load, *scalars_of(problem), problem in choices.tuned, _places(order, candidates))
        for problem, order in choices.measured.items()
    ]


def _unsupported(what: str) -> InputError:
    return InputError(f"A kernel's plan has {what}, which a bundle cannot hold.")


def _formula(formula: Formula) -> tuple[Any, ...]:
    if formula.operator is Operator.REAL:
        return formula.operator, True, 0, 0, float(formula.left)
    return *formula, 0


def _correction(correction: Correction | None) -> tuple[Any, ...]:
    if correction is None:
        return 0.0, [], [], []
    networks = [
        [(weights.ravel().tolist(), biases.tolist()) for weights, biases in layers]
        for layers in correction.networks
    ]
    return LARGEST_CORRECTION, correction.lowest.tolist(), correction.highest.tolist(), networks


def _encoded(value: Any) -> bytes:
    """A list starts with its length, and a tuple does not. A real number is given by its bits."""
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, tuple):
        return b" ".join(map(_encoded, value))
    if isinstance(value, list):
        return _encoded((len(value), *value))
    if isinstance(value, float):
        return _encoded(struct.unpack("q", struct.pack("d", value)))
    if isinstance(value, str):
        data = value.encode(errors="replace")
        return b"%d %s" % (len(data), data)
    assert isinstance(value, bytes)  # Encoded already.
    return value
