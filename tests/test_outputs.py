"""An output appears whole, and costs the user neither a file nor finished work."""

import pytest

import train_elt as elt
from eltkit.outputs import staged_file, staged_folder


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("fails", [False, True])
def test_a_neighbour_named_partial_is_left_alone(tmp_path, fails):
    for name in ("file.partial", "folder.partial"):
        (tmp_path / name).write_text("mine")
    try:
        with staged_file(tmp_path / "file", force=True) as file, staged_folder(tmp_path / "folder") as folder:
            elt.write_file(file, b"new")
            elt.write_file(folder / "a", b"new")
            elt.require(not fails, "it failed")
    except elt.UserError:
        assert names_in(tmp_path) == ["file.partial", "folder.partial"]
    else:
        assert names_in(tmp_path) == ["file", "file.partial", "folder", "folder.partial"]
    assert [path.read_text() for path in tmp_path.glob("*.partial")] == ["mine", "mine"]


def test_finished_work_is_kept_if_its_name_was_taken_meanwhile(tmp_path):
    with pytest.raises(elt.UserError, match="exists already") as error, staged_file(tmp_path / "out", False) as file:
        file.write_text("hours of work")
        (tmp_path / "out").write_text("mine")
    assert str(file) in str(error.value)
    assert (file.read_text(), (tmp_path / "out").read_text()) == ("hours of work", "mine")
