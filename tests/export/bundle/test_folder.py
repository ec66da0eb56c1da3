"""An export into a folder that holds something already."""

import json

import pytest

from cktune import InputError
from cktune.export.bundle.folder import Folder
from tests.support import RELEASED, cli


def snapshot(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}


def test_a_second_export_replaces_and_removes_only_its_own_files(tmp_path):
    Folder(tmp_path).write({"a.txt": b"1", "k/old.so": b"2", "k/edited.so": b"3"}, {})
    (tmp_path / "k/edited.so").write_bytes(b"edited")
    (tmp_path / "k/mine.so").write_bytes(b"mine")
    Folder(tmp_path).write({"a.txt": b"4", "k/new.so": b"5"}, {})
    found = snapshot(tmp_path)
    assert list(json.loads(found.pop("bundle.json"))["files"]) == ["a.txt", "k/new.so"]
    assert found == {
        "a.txt": b"4",
        "k/new.so": b"5",
        "k/edited.so": b"edited",
        "k/mine.so": b"mine",
    }


def test_an_edited_file_stops_the_export_before_it_writes(tmp_path):
    Folder(tmp_path).write({"a.txt": b"1", "b.txt": b"2"}, {})
    (tmp_path / "b.txt").write_bytes(b"edited")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"b\.txt was not written by an export"):
        Folder(tmp_path).write({"a.txt": b"3", "b.txt": b"4"}, {})
    assert snapshot(tmp_path) == before


def test_a_manifest_cannot_remove_a_file_outside_its_folder(tmp_path):
    (tmp_path / "bundle").mkdir()
    Folder(tmp_path / "bundle").write({"../outside.txt": b"1"}, {})
    Folder(tmp_path / "bundle").write({"a.txt": b"2"}, {})
    assert (tmp_path / "outside.txt").read_bytes() == b"1"


@pytest.mark.parametrize(
    ("name", "text", "output", "message"),
    [
        ("CMakeLists.txt", "project(mine)", ".", "would be written over"),
        ("bundle.json", "{}", ".", "not a cktune-bundle document"),
        ("bundle.json", '{"format": "cktune-bundle", "version": 2}', ".", "Upgrade cktune"),
        ("bundle.json", '{"format": "cktune-bundle", "version": 1}', ".", "it lacks 'files'"),
        ("notes.txt", "mine", "notes.txt", "a bundle is a folder"),
        ("notes.txt", "mine", "notes.txt/bundle", "Cannot write"),
    ],
)
def test_the_command_loses_nothing(tmp_path, capsys, name, text, output, message):
    (tmp_path / name).write_text(text)
    ranking = RELEASED / "cpu.json"
    done = cli(capsys, "export", ranking, "--format=bundle", "-o", tmp_path / output)
    assert (done.code, message in done.err) == (2, True), done.err
    assert snapshot(tmp_path) == {name: text.encode()}


def test_a_bundles_options_are_refused_for_other_formats(tmp_path, capsys):
    ranking = RELEASED / "cpu.json"
    done = cli(capsys, "export", ranking, "--every-m=8", "-o", tmp_path / "times.csv")
    assert (done.code, "only to --format bundle" in done.err) == (2, True)
