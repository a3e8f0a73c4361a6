import os
import stat

import pytest

from relaycore.files import replace_file, replacing


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_file_and_its_folders_are_private(tmp_path):
    replace_file(path := tmp_path / "a/b/file", "é")
    assert [mode_of(one) for one in (path, path.parent, tmp_path / "a")] == [0o600, 0o700, 0o700]
    assert path.read_bytes() == "é".encode()


def test_a_failure_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write(b"new")
        raise OSError("full")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
@pytest.mark.parametrize("text", ["new", "longer than before"])
def test_links_and_the_mode_stay(tmp_path, link, text):
    (path := tmp_path / "file").write_text("the old")
    path.chmod(0o640)
    getattr(other := tmp_path / "other", link)(path)
    replace_file(other, text)
    assert path.read_text() == text
    assert other.samefile(path) is True
    assert mode_of(path) == 0o640
    assert set(tmp_path.iterdir()) == {path, other}


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="only root can make a file of another owner")
@pytest.mark.parametrize("may_give_away", [True, False])
def test_the_owner_stays(tmp_path, monkeypatch, may_give_away):
    def refuse(*arguments):
        raise PermissionError

    (path := tmp_path / "file").write_text("old")
    os.chown(path, 1234, 4321)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", refuse)
    replace_file(path, "new")
    assert path.read_text() == "new"
    assert path.stat().st_uid == 1234
    assert path.stat().st_gid == 4321
