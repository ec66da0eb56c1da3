"""`write`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from cktune.cli import options
from cktune.cli.console import show_json
from cktune.errors import InputError


def write(
    expression: Annotated[
        str, Argument(metavar="EXPRESSION", help="What to compute. Each name in it is a tensor.")
    ],
    language: Annotated[
        str, Option("--language", metavar="LANGUAGE", help="hip, cuda, opencl or cpp.")
    ] = "hip",
    shape: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]SIZES",
            help="Such as 20x10x3, innermost last; with a name, for one operand that broadcasts. "
            "By default, one length that is given at launch.",
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]TYPE", help="fp32 by default. The result's name is out."),
    ] = None,
    tile: Annotated[int, Option(metavar="N", help="The vectors that a work item takes.")] = 1,
    vector: Annotated[
        int | None, Option(metavar="N", help="A vector's elements; by default 16 bytes of them.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print the source of a kernel that computes an expression."""
    from cktune.model.formula import Formula
    from cktune.writer import elementwise
    from cktune.writer.languages import Language

    chosen, formula = Language.of(language), Formula.parse(expression)
    shapes = {name: _sizes(text) for name, text in _by_name("--shape", shape or ()).items()}
    dtypes = _by_name("--dtype", dtype or ())
    common = shapes.pop("", None), dtypes.pop("", "fp32")
    kernel = elementwise(
        expression, *common, shapes=shapes, dtypes=dtypes, tile=tile, vector=vector
    )
    code = f"// out = {formula}\n{kernel.code(chosen)}"
    if not as_json:
        return print(code, end="")
    return show_json(
        {
            "expression": str(formula),
            "language": chosen,
            "name": kernel.name,
            "arguments": [dataclasses.asdict(argument) for argument in kernel.arguments()],
            "geometry": None if kernel.is_dynamic else kernel.geometry(chosen)._asdict(),
            "code": code,
        }
    )


def _by_name(flag: str, values: Sequence[str]) -> dict[str, str]:
    """A value that names no tensor comes under the empty name."""
    found: dict[str, str] = {}
    for name, _, value in (value.rpartition("=") for value in values):
        if name.strip() in found:
            raise InputError(f"{flag} is given twice for {name or 'all tensors'}.")
        found[name.strip()] = value.strip()
    return found


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", text.lower()):
        raise InputError(f"{text!r} is not a shape. Write sizes with x between, as in 20x10x3.")
    return tuple(map(int, text.lower().split("x")))
