"""Writing a bundle into a folder, which may hold an earlier bundle and files of the user's."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cktune import files
from cktune.errors import InputError
from cktune.export.bundle.contents import FORMAT, VERSION

MANIFEST = "bundle.json"


class Folder:
    """It replaces or removes only files that an earlier export wrote and nobody has edited."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._earlier: dict[str, str] = {}
        with files.writing(path):
            if os.path.lexists(path) and not path.is_dir():
                raise InputError(f"{path} is a file, and a bundle is a folder. Name another.")
            has_manifest = os.path.lexists(manifest := path / MANIFEST)
        if has_manifest:
            text = files.read_text(manifest)
            with files.parsing(manifest, "bundle manifest"):
                files.check_format(document := json.loads(text), FORMAT, VERSION)
                self._earlier = dict(document["files"].items())

    def check(self, wanted: Mapping[str, bytes]) -> None:
        """Raises if writing these files would lose a user's data, or would fail."""
        with files.writing(self._path):
            for name, data in wanted.items():
                ours = _digest(data), self._earlier.get(name)
                if (found := self._digest_of(name)) is not None and found not in ours:
                    raise InputError(
                        f"{self._path / name} was not written by an export, or has been edited. It "
                        "would be written over. Move it away, or name another folder. "
                        "Nothing was changed."
                    )
        files.check_writable_folder(self._path)

    def write(self, wanted: Mapping[str, bytes], facts: Mapping[str, Any]) -> None:
        """In the order given, so that a file can come after those that it names."""
        self.check(wanted)
        digests = {name: _digest(data) for name, data in wanted.items()}
        manifest = {"format": FORMAT, "version": VERSION, **facts, "files": digests}
        with files.writing(self._path):
            for name, data in wanted.items():
                if self._digest_of(name) != digests[name]:  # Avoids a rebuild for the user.
                    files.replace_file(self._path / name, data)
            files.replace_file(self._path / MANIFEST, f"{files.to_json(manifest)}\n".encode())
            for name in self._earlier.keys() - wanted.keys():
                inside = (self._path / name).resolve().is_relative_to(self._path.resolve())
                if inside and self._digest_of(name) == self._earlier[name]:
                    (self._path / name).unlink(missing_ok=True)

    def _digest_of(self, name: str) -> str | None:
        if not os.path.lexists(path := self._path / name):
            return None
        return _digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else ""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
