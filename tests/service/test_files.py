import errno
import os

import pytest

from loomtune.compiler.errors import RefusalError
from loomtune.service.errors import ServiceError
from loomtune.service.files import decoded, is_file_name, write_text, writing


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out").write_text("earlier")
    with pytest.raises(ServiceError, match=r"cannot write .*out: No space"), writing(path) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"out": "earlier"}


def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path):
    (path := tmp_path / "out").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    write_text(link, "new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "new", 0o600)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_is_not_replaced(tmp_path):
    (path := tmp_path / "out").touch(0o400)
    with pytest.raises(ServiceError, match="Permission denied"):
        write_text(path, "new")


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(pipe, "text")
        assert (reader.read(), pipe.is_fifo()) == ("text", True)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"PK\0\0\x80", "is binary"), ("x".encode("utf-16"), "save it as UTF-8"), (b"\n# \xe9", "line 2: .*UTF-8")],
)
def test_only_text_is_told_to_change_its_encoding(data, message):
    with pytest.raises(RefusalError, match=message):
        decoded(data, "model")


def test_a_comment_that_names_a_file_is_text():
    assert is_file_name("my modules/sum.py\n")
    assert not is_file_name("sch.get_block('B')  # as in sum.py")
