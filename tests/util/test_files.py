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


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open_meanwhile(tmp_path, mode):
    target = tmp_path / "file"
    target.write_text("old")
    target.chmod(mode)
    with atomic(target) as scratch:
        scratch.write_text("new")
        assert scratch.stat().st_mode & 0o077 == 0
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new", mode)
