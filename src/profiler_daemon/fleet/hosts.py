"""Lists of hosts: `node[01-64],other`, or a file."""

import itertools
import os
import re
from collections.abc import Iterator

from profiler_daemon.files import read_bounded
from profiler_daemon.units import MIB

MOST = 65_536
_LONGEST = 255
_DEEPEST = 4
_LARGEST_FILE = 4 * MIB
_TOKEN = re.compile(r"[\[\],]|[^\[\],]+")
_RANGE = re.compile(r"([0-9]{1,18})-([0-9]{1,18})")
# ssh pastes the name into a ProxyCommand, which a shell runs. So quoting it on our side would not be enough.
_NAME = re.compile(r"(\w[\w.-]*@)?(\w[\w.-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)", re.ASCII)


def parse(text: str) -> list[str]:
    """The hosts of a list, or of the file that `text` names: each once, in order."""
    return _read(text) if "/" in text or os.path.isfile(text) else expand(text)


def expand(text: str) -> list[str]:
    text = re.sub(r"\s+", ",", text)
    names = [name for name in _list(itertools.chain(_TOKEN.findall(text), [""]), 0) if name]
    for name in names:
        if not _NAME.fullmatch(name):
            port = " Give a port as --ssh-option Port=N." * bool(re.fullmatch(r"[^:]+:[0-9]+", name))
            raise ValueError(f"{name[:60]!r} is not a host name. Write them as node[01-64],user@other.{port}")
    if not names:
        raise ValueError("it names no host")
    return list(dict.fromkeys(names))


def _list(tokens: Iterator[str], depth: int) -> list[str]:
    """Up to the closing bracket, or the empty token at the end. Sizes are checked before anything is multiplied out."""
    names: list[str] = []
    parts: list[list[str]] = []
    count, length = 1, 0
    while True:
        token = next(tokens)
        if token in (",", "]", ""):
            if token != "," and bool(token) != bool(depth):
                raise ValueError("its brackets do not match. Write a range as node[01-64]")
            if depth and not parts:
                raise ValueError("a range is empty. Write one as node[01-64]")
            if parts:
                names += map("".join, itertools.product(*parts))
            if token != ",":
                return names
            parts, count, length = [], 1, 0
            continue
        if token == "[" and depth == _DEEPEST:
            raise ValueError(f"its brackets are more than {_DEEPEST} deep")
        parts.append(_list(tokens, depth + 1) if token == "[" else _range(token) if depth else [token])
        count, length = count * len(parts[-1]), length + max(map(len, parts[-1]))
        _check_count(len(names) + count)
        if length > _LONGEST:
            raise ValueError(f"a name is longer than {_LONGEST} characters")


def _range(text: str) -> list[str]:
    if not (found := _RANGE.fullmatch(text)):
        if re.fullmatch(r"[0-9-]*-[0-9-]*", text):
            raise ValueError(f"[{text[:60]}] is not a range. Write one as node[01-64]")
        return [text]
    first, last = int(found[1]), int(found[2])
    if first > last:
        raise ValueError(f"[{text}] runs backwards. Write [{found[2]}-{found[1]}]")
    _check_count(last - first + 1)
    return [str(number).zfill(len(found[1])) for number in range(first, last + 1)]


def _check_count(count: int) -> None:
    if count > MOST:
        raise ValueError(f"it names more than {MOST} hosts. Name fewer")


def _read(path: str) -> list[str]:
    try:
        data = read_bounded(path, _LARGEST_FILE)
    except OSError as error:
        raise ValueError(f"cannot read {path[:200]}: {error.strerror}") from None
    if data is None:
        raise ValueError(f"{path} is too large for a list of hosts")
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    names: list[str] = []
    seen = set()  # Some schedulers write a host's line once for each of its CPUs.
    for number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"(?<=\s)[\w-]+=\S*", "", line.partition("#")[0]).strip()  # Open MPI's `slots=8`.
        line = re.sub(r"^([^:]+):[0-9]+$", r"\1", line)  # MPICH's `node:8`.
        if line and line not in seen:
            seen.add(line)
            try:
                names += expand(line)
                _check_count(len(names))
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
    if not names:
        raise ValueError(f"{path} names no host")
    return list(dict.fromkeys(names))
