"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cktune.files import shipped

CK_ARCH = "gfx942"
"""What Composable Kernel takes when it is told no architecture."""

PROBLEMS, KERNELS, DEVICE = "Problems", "Kernels", "Device"
"""Headings in `--help`. An option without a `rich_help_panel` comes first, under Options."""


def _workload_names(incomplete: str) -> list[str]:
    return [name for name in shipped("workloads") if name.startswith(incomplete)]


def _set_names(incomplete: str) -> list[str]:
    return [name for name in shipped("sets") if name.startswith(incomplete)]


_WORKLOADS = Argument(
    metavar="WORKLOAD...",
    help="MxNxK, a model's config.json or folder, a trace, log or table (- for stdin), or a name: "
    f"{', '.join(shipped('workloads'))}.",
    autocompletion=_workload_names,
    show_default=False,
)
Workloads = Annotated[list[str], _WORKLOADS]
OptionalWorkloads = Annotated[list[str] | None, _WORKLOADS]
SetNames = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="SET",
        help="A shipped kernel set, or a TOML, JSON or Python file. May be repeated.",
        rich_help_panel=KERNELS,
        autocompletion=_set_names,
    ),
]
KernelIds = Annotated[
    list[str] | None,
    Option(
        "--kernel",
        metavar="ID",
        help="One kernel, by id. May be repeated.",
        rich_help_panel=KERNELS,
    ),
]
RankingPath = Annotated[
    Path | None,
    Option(
        "--ranking",
        metavar="FILE",
        help="Take the dispatcher's pick from this ranking.",
        rich_help_panel=KERNELS,
    ),
]
DeviceName = Annotated[
    str,
    Option(
        "--device",
        metavar="DEVICE",
        help="auto, hip:N, cuda:N, cpu, cpu:ARCH or emu:ARCH.",
        rich_help_panel=DEVICE,
    ),
]
Arch = Annotated[
    str | None,
    Option(
        "--arch",
        metavar="ARCH",
        help="Such as sm90 or H100; by default the best device's.",
        rich_help_panel=DEVICE,
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        "--dtype",
        metavar="TYPE",
        help="The data type, where a workload has none. It replaces a config.json's.",
        rich_help_panel=PROBLEMS,
    ),
]
LayoutName = Annotated[
    str | None,
    Option(
        "--layout",
        metavar="ABC",
        help="rcr, rrr, crr or ccr, where a workload has none.",
        rich_help_panel=PROBLEMS,
    ),
]
Sizes = Annotated[
    str | None,
    Option(
        "--m",
        metavar="M,M..M,...",
        help="Cross each (N, K) with these M instead. A range, such as 1..8192, picks a few sizes.",
        rich_help_panel=PROBLEMS,
    ),
]
TensorParallel = Annotated[
    int | None,
    Option(
        "--tp",
        metavar="N",
        min=1,
        help="Shard a model's config.json over this many GPUs, by tensor parallelism.",
        rich_help_panel=PROBLEMS,
    ),
]
ExpertParallel = Annotated[
    int | None,
    Option(
        "--ep",
        metavar="N",
        min=1,
        help="Divide its experts into this many groups, by expert parallelism.",
        rich_help_panel=PROBLEMS,
    ),
]
Epilogue = Annotated[
    str | None,
    Option(
        "--epilogue",
        metavar="FORMULA",
        help="Such as 'gelu(acc + bias)', for GEMMs and forward convolutions that have none.",
        rich_help_panel=PROBLEMS,
    ),
]
Timeout = Annotated[
    float | None,
    Option(
        "--timeout",
        metavar="SECONDS",
        min=0.01,
        max=1e6,
        help="When a kernel counts as hung; by default 30, or more for a large problem.",
        rich_help_panel=DEVICE,
    ),
]
RecordFolder = Annotated[
    Path | None,
    Option(
        "--records", metavar="DIR", help="The folder of raw samples; by default beside the ranking."
    ),
]
Providers = Annotated[
    list[str] | None,
    Option(
        "--provider",
        metavar="NAME",
        help="Whose kernels take part: cktune, or a library that `doctor` lists. May be repeated.",
        rich_help_panel=KERNELS,
    ),
]
Vendor = Annotated[bool, Option(help="Leave the vendor libraries out.", rich_help_panel=KERNELS)]
Json = Annotated[bool, Option("--json", help="Print one JSON document instead of tables.")]
