import pytest

from bids_app.core.files import write_text, writing


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    path = write_text(tmp_path / "table.tsv", "old")
    with pytest.raises(OSError, match="No space"), writing(path) as partial:
        partial.write_text("half")
        raise OSError("No space left on device")
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == ["old"]


def test_a_failed_write_does_not_undo_another_that_has_just_begun(tmp_path):
    path = write_text(tmp_path / "table.tsv", "old")
    with writing(path) as partial:
        with pytest.raises(KeyboardInterrupt), writing(path):
            raise KeyboardInterrupt
        partial.write_text("new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("table.tsv", "new")]


def test_two_writers_of_one_file_both_succeed_and_sweep_up_after_a_kill(tmp_path):
    killed = writing(tmp_path / "table.tsv")
    killed.__enter__().write_text("half")
    with writing(tmp_path / "table.tsv") as slow:
        slow.write_text("same")
        write_text(tmp_path / "table.tsv", "same")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("table.tsv", "same")]
