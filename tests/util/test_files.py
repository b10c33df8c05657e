import pytest

from fewshot_gp._util.files import atomic


def test_a_failed_write_keeps_the_old_file_and_leaves_no_scratch(tmp_path):
    target = tmp_path / "file"
    target.write_text("old")

    def write():
        with atomic(target) as scratch:
            scratch.write_text("new")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
