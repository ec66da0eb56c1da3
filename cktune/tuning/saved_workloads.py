"""The problems that runs set out to measure, kept in their folder of records.

A problem that a run never reaches leaves no record. These files are how a report knows of it, even
when the run was killed.
"""

import hashlib
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from cktune import files
from cktune.errors import InputError
from cktune.model.arch import DeviceModel
from cktune.model.problems import read_problem
from cktune.model.workload import NamedProblem

_FORMAT, _VERSION = "cktune-workload", 2
_ENDING = ".workload.json"


def is_saved_workload(path: Path) -> bool:
    return path.name.endswith(_ENDING) and not path.name.startswith(".")


def save_workload(folder: Path, device: DeviceModel, workload: Sequence[NamedProblem]) -> None:
    """The file is named after its contents, so a command that is repeated adds no other."""
    problems = [
        {"name": item.name, "count": item.count, "problem": item.problem.to_json()}
        for item in workload
    ]
    version = max((item.problem.format_version for item in workload), default=1)
    header = {"format": _FORMAT, "version": version, "device": vars(device)}
    data = f"{files.to_json(header | {'problems': problems}, indent=None)}\n".encode()
    files.replace_file(folder / f"{hashlib.sha256(data).hexdigest()[:16]}{_ENDING}", data)


def read_saved_workloads(folder: Path, device: DeviceModel) -> list[NamedProblem]:
    """The problems of every run on this device. A damaged file is skipped with a warning."""
    if not folder.is_dir():
        return []
    items: list[NamedProblem] = []
    for path in filter(is_saved_workload, sorted(folder.iterdir())):
        try:
            items += _read(path, device)
        except InputError as error:
            warnings.warn(f"{error} It is skipped.", stacklevel=1)
    return items


def _read(path: Path, device: DeviceModel) -> list[NamedProblem]:
    text = files.read_text(path)
    with files.parsing(path, "saved workload"):
        document = json.loads(text)
        files.check_format(document, _FORMAT, _VERSION)
        if DeviceModel(**document["device"]) != device:
            return []
        return [
            NamedProblem(str(item["name"]), read_problem(item["problem"]), int(item["count"]))
            for item in document["problems"]
        ]
