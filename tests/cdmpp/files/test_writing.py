import pytest

from cdmpp.errors import DataError
from cdmpp.files.writing import replacing, write_text


@pytest.mark.parametrize(
    ("fault", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "Full"), DataError)]
)
def test_a_write_that_stops_leaves_the_old_file_alone(tmp_path, fault, seen):
    (path := tmp_path / "a.json").write_text("old")
    with pytest.raises(seen), replacing(path) as file:
        file.write(b"half")
        raise fault
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("a.json", "old")]


def test_a_link_and_the_permissions_are_kept(tmp_path):
    (real := tmp_path / "real").touch(0o640)
    (link := tmp_path / "link").symlink_to(real)
    write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o640)
