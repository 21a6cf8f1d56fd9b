import pytest

from profiler_daemon.files import read_bounded


@pytest.mark.parametrize(("size", "expected"), [(0, b""), (4, b"xxxx"), (5, None)])
def test_a_file_is_read_whole_or_not_at_all(tmp_path, size, expected):
    (tmp_path / "file").write_bytes(b"x" * size)
    assert read_bounded(tmp_path / "file", 4) == expected


def test_an_endless_file_is_too_large():
    assert read_bounded("/dev/zero", 1 << 20) is None
