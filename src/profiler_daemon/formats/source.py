"""A trace file's bytes, as UTF-8, whatever it was stored as."""

import codecs
import contextlib
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO

from profiler_daemon.errors import ProfilerError
from profiler_daemon.files import Handed, StrPath
from profiler_daemon.units import MIB

BLOCK = MIB


class Source:
    """It can be read more than once."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        try:
            source = os.dup(path.fd) if isinstance(path, Handed) else path
            self._file: IO[bytes] = open(source, "rb")  # noqa: SIM115
            if not self._file.seekable():
                with self._file as pipe:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    shutil.copyfileobj(pipe, self._file)
        except OSError as error:
            raise ProfilerError(f"cannot read {path}: {error.strerror}.") from error

    def blocks(self) -> Iterator[bytes]:
        decoder = None
        for index, block in enumerate(self._stored()):
            if index == 0:
                block = block.removeprefix(codecs.BOM_UTF8)
                if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    decoder = codecs.getincrementaldecoder("utf-16")(errors="replace")
            yield decoder.decode(block).encode() if decoder else block

    def _stored(self) -> Iterator[bytes]:
        try:
            self._file.seek(0)
            is_gzip = self._file.read(2) == b"\x1f\x8b"
            self._file.seek(0)
            yield from self._unpacked() if is_gzip else iter(lambda: self._file.read(BLOCK), b"")
        except (zlib.error, gzip.BadGzipFile) as error:
            raise ProfilerError(f"{self.path} is a damaged gzip file ({error}). Copy it again.") from error
        except OSError as error:
            raise ProfilerError(f"cannot read {self.path}: {error.strerror}.") from error

    def _unpacked(self) -> Iterator[bytes]:
        block = bytearray()
        # A file that is cut short gives up what it has only to read1, and its JSON then shows the cut.
        with gzip.GzipFile(fileobj=self._file, mode="rb") as file, contextlib.suppress(EOFError):
            while part := file.read1(BLOCK):
                block += part
                if len(block) >= BLOCK:
                    yield bytes(block)
                    block.clear()
        yield bytes(block)

    def close(self) -> None:
        self._file.close()
