"""MIOpenDriver commands, alone or as MIOpen logs them."""

import re

from cktune.errors import InputError
from cktune.model.cells import Fields, UnsupportedError
from cktune.model.types import DIRECTIONS
from cktune.ops.conv.problem import layout_name
from cktune.ops.conv.reading import Convolution
from cktune.workloads.formats.commands import arguments, flags
from cktune.workloads.formats.unread import unread_work
from cktune.workloads.readings import WorkloadCall

_PROGRAM = re.compile(r"MIOpenDriver(\.exe)?[\"']?\s", re.IGNORECASE)
_TYPES = {
    "conv": "fp32",
    "convfp16": "fp16",
    "convbfp16": "bf16",
    "convint8": "int8",
    "convfp8": "fp8",
    "convbfp8": "bf8",
}
# The stem of the long flags, the short ones for depth, height and width, and the default.
_SPATIAL = {
    "input": ("in", "!HW", 32),
    "filter": ("fil", "@yx", 3),
    "stride": ("conv_stride", "#uv", 1),
    "dilation": ("dilation", "^lj", 1),
    "pad": ("pad", "$pq", 0),
}
_SHORT = {
    "n": "batchsize",
    "c": "in_channels",
    "k": "out_channels",
    "g": "group_count",
    "_": "spatial_dim",
    "F": "forw",
    "m": "mode",
    "z": "pad_mode",
    "b": "bias",
    "I": "in_layout",
    "f": "fil_layout",
    "O": "out_layout",
    "Z": "tensor_vect",
    "L": "vector_length",
    "r": "pad_val",
    "U": "in_cast_type",
    "R": "wei_cast_type",
    "T": "out_cast_type",
    **{
        letter: f"{stem}_{axis}"
        for stem, letters, _ in _SPATIAL.values()
        for letter, axis in zip(letters, "dhw", strict=True)
    },
}
# Flags for work that a reading has no field for, and the value at which each does nothing.
_EXTRA_WORK = {
    "tensor_vect": "0",
    "vector_length": "1",
    "pad_val": "0",
    **dict.fromkeys(("in_cast_type", "wei_cast_type", "out_cast_type"), "-1"),
}
_KNOWN = {*_SHORT.values(), "in_bias"}  # That names a file with the bias's values.


def read(line: str) -> list[WorkloadCall]:
    program = _PROGRAM.search(line)
    if not program or not (words := arguments(line[program.start() :])):
        raise InputError("the line is cut short: it has no command.")
    origin, operation = line[: program.start()].lower(), words[0].lower()
    if "logcmdfusion" in origin:
        raise UnsupportedError("MIOpen's fusion plans are not supported.")
    if operation not in _TYPES:
        raise UnsupportedError(f"{words[0]!r} is not a convolution of a known type.")
    fields = Fields(flags(words[1:], _SHORT))
    if origin and "forw" not in fields:  # MIOpen always logs it, and its absence means all three.
        raise InputError("the line is cut short: it has no -F.")
    if fields.word("mode", "conv") != "conv":
        raise UnsupportedError("transposed convolutions are not supported.")
    if not 0 <= (mask := fields.whole("forw", 0)) <= 7:
        raise InputError(f"-F is {mask}, and must be from 0 to 7.")
    convolution = _convolution(fields, _TYPES[operation])
    return [
        WorkloadCall(
            convolution._replace(direction=direction), times=int("logcmdfind" not in origin)
        )
        for bit, direction in enumerate(DIRECTIONS)
        if (mask or 7) >> bit & 1
    ]


def _convolution(fields: Fields, dtype: str) -> Convolution:
    if (axes := fields.whole("spatial_dim", 2)) not in (2, 3):
        raise InputError(f"spatial_dim is {axes}, and must be 2 or 3.")
    groups = fields.count("group_count")
    channels = fields.whole("in_channels", 3), fields.whole("out_channels", 32)
    for total in channels:
        if total % groups:
            raise InputError(f"{total} channels do not divide into {groups} groups.")
    sizes = {
        name: tuple(fields.whole(f"{stem}_{axis}", default) for axis in "dhw"[-axes:])
        for name, (stem, _, default) in _SPATIAL.items()
    }
    layouts = [
        fields.get(f"{tensor}_layout", layout_name(axes, channels_last=False)).upper()
        for tensor in ("in", "fil", "out")
    ]
    sizes["pad"] = _pad(fields.word("pad_mode", "default"), sizes)
    other_work = [name for name, off in _EXTRA_WORK.items() if fields.get(name, off) != off]
    return Convolution(
        direction="fwd",
        n=fields.whole("batchsize", 100),
        g=groups,
        c=channels[0] // groups,
        k=channels[1] // groups,
        input=sizes["input"],
        filter=sizes["filter"],
        stride=sizes["stride"],
        dilation=sizes["dilation"],
        pad=sizes["pad"],
        dtype=dtype,
        layout=layouts[0],
        filter_layout=layouts[1],
        out_layout=layouts[2],
        bias=fields.switch("bias"),
        ignored=" ".join(other_work + unread_work(fields, _KNOWN)) or None,
    ).checked()


def _pad(mode: str, sizes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """MIOpenDriver applies `pad_mode` only where dilation has no effect."""
    if mode not in ("default", "same", "valid"):
        raise InputError(f"pad_mode is {mode!r}, and must be default, same or valid.")
    if mode == "default" or 1 not in (max(sizes["dilation"]), max(sizes["filter"])):
        return sizes["pad"]
    axes = zip(sizes["input"], sizes["filter"], sizes["stride"], strict=True)
    return tuple(
        max(0, taps - (size % stride or stride)) // 2 if mode == "same" and stride > 0 else 0
        for size, taps, stride in axes
    )
