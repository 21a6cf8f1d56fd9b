"""Writing a file whole or not at all, and reading one within a bound."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from profiler_daemon.errors import ProfilerError

StrPath = str | os.PathLike[str]


class Handed(str):
    """A file that came as a descriptor and may have no path. Its text is what to call it in messages."""

    fd: int

    def __new__(cls, name: str, fd: int) -> "Handed":
        handed = super().__new__(cls, name)
        handed.fd = fd
        return handed


def scratch_beside(path: Path) -> Path:
    """An unused name in `path`'s folder, which no tool that lists the folder's traces will pick up."""
    return path.with_name(f".profiler-daemon-{os.urandom(6).hex()}.part")


def is_stream(path: StrPath) -> bool:
    """Whether `path` is a pipe or a device, which a rename would destroy."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def check_writable(path: StrPath) -> None:
    """Make `path`'s folder, and raise now what `write_whole` would raise later."""
    with _preparing(path) as (_, scratch):
        if not is_stream(path):
            scratch.touch()


@contextlib.contextmanager
def write_whole(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block ends without an error."""
    with _preparing(path) as (target, scratch):
        if is_stream(path):
            with open(path, "wb") as file:
                yield file
            return
        with open(scratch, "xb") as file:
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            yield file
        scratch.replace(target)


@contextlib.contextmanager
def write_packed(path: StrPath) -> Iterator[BinaryIO]:
    """As `write_whole`, and compressed if `path` ends in `.gz`."""
    with write_whole(path) as file:
        if os.fspath(path).endswith(".gz"):
            import gzip

            # Level 1 takes a third of the time of the default, and the job may be waiting.
            with gzip.GzipFile("", "wb", 1, file) as packed:
                yield cast(BinaryIO, packed)
        else:
            yield file


def read_bounded(path: StrPath, limit: int) -> bytes | None:
    """All of the file, or None if it has more than `limit` bytes. It may be a pipe, or endless like /dev/zero."""
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    return data if len(data) <= limit else None


def read_kernel_file(path: str) -> bytes:
    """A file in /proc or /sys, at a third of the cost of `open`."""
    fd = os.open(path, os.O_RDONLY)
    try:
        data = part = os.read(fd, 4096)
        while len(part) > 2048:  # A file of many records may stop short of the page.
            part = os.read(fd, 4096)
            data += part
        return data
    finally:
        os.close(fd)


def read_blocks(fd: int) -> Iterator[bytes]:
    """From the start, and without moving a position that another process may share."""
    offset = 0
    while block := os.pread(fd, 1 << 20, offset):
        offset += len(block)
        yield block


@contextlib.contextmanager
def _preparing(path: StrPath) -> Iterator[tuple[Path, Path]]:
    """The real path, and a scratch name beside it that is gone afterwards."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target):
        raise ProfilerError(f"cannot write {path}: it is a folder. Name a file inside it.")
    scratch = scratch_beside(target)
    try:
        with contextlib.suppress(FileExistsError):  # A file is in the way, which opening will say better.
            target.parent.mkdir(parents=True, exist_ok=True)
        yield target, scratch
    except OSError as error:
        raise ProfilerError(
            f"cannot write {path}: {error.strerror or error}. Mend that, or choose another path."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
