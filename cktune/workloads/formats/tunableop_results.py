"""The times in TunableOp's results, with the validators that say which builds they hold for."""

import re
from collections.abc import Iterable, Mapping

from cktune.errors import InputError
from cktune.model.records import IMPORTED, VENDOR
from cktune.providers.cublaslt.algorithm import Algorithm
from cktune.providers.hipblaslt import ids
from cktune.workloads.formats import tunableop
from cktune.workloads.problems import named_problem
from cktune.workloads.readings import NoiseError
from cktune.workloads.source import is_comment
from cktune.workloads.timings import Reading, Timing, positive_time

DEFAULT = "Default"
CUBLASLT_SOLUTION = (
    "Gemm_Cublaslt_id_{algo}_tile_{tile}_stages_{stages}_splitk_{splitk}_red_{reduction}"
    "_swizzle_{swizzle}_custom_{custom}_inner_{inner}_cluster_{cluster}"
)
_PROVIDER = "torch"
_CUBLASLT = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>-?[0-9]{1,9})", CUBLASLT_SOLUTION))
_LIBRARY_INDEX = re.compile(r"gemm_(hipblaslt|rocblas)_(?:[nt]{2}_)?(-?[0-9]{1,10})")
_ROW = re.compile(r'"?\b[a-z]*Gemm[a-z]{0,20}TunableOp_', re.IGNORECASE)
_VALIDATOR = re.compile(r'"?\bValidator"?\s*[,;|\t]', re.IGNORECASE)
_CUDA_DEVICE = re.compile(r"(\d+)\.(\d):")


def is_results(head: str) -> bool:
    return bool(_ROW.search(head))


def validators_in(versions: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Those of a record's version lines that TunableOp checks a file against, if it has them."""
    lines = versions.get(_PROVIDER, {})
    validators = {name: value for name, value in lines.items() if name.isupper()}
    return validators if "PT_VERSION" in validators else {}


def hipblaslt_build(validators: Mapping[str, str]) -> ids.Build | None:
    version, _, revision = validators.get("HIPBLASLT_VERSION", "").partition("-")
    return ids.Build(version, revision) if version else None


def read(lines: Iterable[str]) -> Reading:
    """Files may have been joined, so validators that follow a row start another set."""
    reading, follows_row = Reading(), False
    validators: dict[str, str] = {}
    for number, line in enumerate(lines, start=1):
        try:
            if is_comment(line):
                continue
            if found := _VALIDATOR.search(line):
                name, value = _validator(line[found.start() :])
                validators = ({} if follows_row else validators) | {name: value}
                follows_row = False
            elif found := _ROW.search(line):
                follows_row = True
                reading.timings.append(_timing(number, line[found.start() :], validators))
            elif any(map(str.isalnum, line)):
                raise NoiseError("it is neither a validator nor the row of a GEMM.")
        except InputError as error:
            reading.skip(number, error)
    return reading


def _validator(text: str) -> tuple[str, str]:
    _, name, value, *_ = *tunableop.cells_of(text), "", ""
    if not (name and value):
        raise InputError("a validator needs a name and a value.")
    return name.upper(), value


def _timing(number: int, text: str, validators: Mapping[str, str]) -> Timing:
    (call,) = tunableop.read(text)
    item = named_problem(call)
    operation, signature, solution, time, *rest = *tunableop.cells_of(text), "", "", ""
    if not solution:
        raise InputError("it names no solution. To import it as a workload, name a .csv with -o.")
    if not re.fullmatch(r"[\w-]+", solution):
        raise InputError(f"{solution!r} is not the name of a solution.")
    if any(rest):
        raise InputError("it has more than four cells. Write the time with a decimal point.")
    milliseconds = positive_time(time)
    versions = {_PROVIDER: validators} if validators else {}
    if build := hipblaslt_build(validators):
        versions[ids.PROVIDER] = build.versions
    return Timing(
        line=number,
        item=item,
        kernel=_kernel_id(solution),
        time_us=round(milliseconds * 1000, 6),
        method=IMPORTED,
        device=_device(validators),
        versions=versions,
        row=f"{operation},{signature},{solution},{time.replace(',', '.')}",
    )


def _kernel_id(solution: str) -> str:
    if solution.lower() == DEFAULT.lower():
        return VENDOR
    if indexed := _LIBRARY_INDEX.fullmatch(solution.lower()):
        return f"{indexed[1]}:{int(indexed[2])}"
    if found := _CUBLASLT.fullmatch(solution):
        return Algorithm(**{name: int(value) for name, value in found.groupdict().items()}).id
    return solution


def _device(validators: Mapping[str, str]) -> str | None:
    if capability := _CUDA_DEVICE.match(validators.get("CUDA_DEVICE", "")):
        return f"sm{capability[1]}{capability[2]}"
    return validators.get("GCN_ARCH_NAME")
