"""The files that this installation runs from, and who can read and change them."""

import json
import os
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from profiler_daemon.errors import ProfilerError

_PACKAGE = Path(__file__).parents[1]
# The unit's ProtectHome= and PrivateTmp= empty these.
_EMPTIED = (Path("/home"), Path("/root"), Path("/run/user"), Path("/var/tmp"))

# Run as the service will be, so that nothing counts which only this shell's environment supplies.
_PROBE = """\
import json, os, sys
import profiler_daemon.cli.config, profiler_daemon.cli.serve
files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
with open("/proc/self/maps", errors="surrogateescape") as maps:
    files += [line.rstrip("\\n").split(None, 5)[-1] for line in maps if " r-xp " in line]
print(json.dumps({
    "package": profiler_daemon.__path__[0],
    "prefixes": [sys.prefix, sys.base_prefix],
    "imports": [entry for entry in sys.path if os.path.isdir(entry)],
    "files": [name for name in files if name and os.path.isabs(name) and os.path.isfile(name)],
}))
"""


@dataclass(frozen=True)
class Installation:
    python: Path
    prefixes: frozenset[Path]
    code: frozenset[Path]  # Folders that Python imports from.
    files: frozenset[Path]  # What the daemon is known to read.

    @property
    def folders(self) -> list[Path]:
        """Real paths that hold all of it."""
        parents = {file.resolve().parent for file in self.files}
        return _outermost(folder.resolve() for folder in self.prefixes | self.code | parents)

    def _links(self) -> set[Path]:
        return {link for path in self.prefixes | self.code | {self.python} for link in _links_to(path)}

    def mounts(self) -> tuple[list[Path], list[Path]]:
        """The closed folders to cover with empty ones, and the paths to show the service inside covered ones."""
        covers = {path: cover for path in _outermost([*self.folders, *self._links()]) if (cover := _cover(path))}
        return sorted(set(covers.values()) - set(_EMPTIED)), sorted(covers)

    def check_readable(self) -> None:
        """A mount gets past a closed folder above the installation, but not past one inside it."""
        folders = self.folders
        for path in sorted({file.resolve() for file in self.files} | {folder.resolve() for folder in self.code}):
            top = next(folder for folder in folders if path.is_relative_to(folder))
            for each in (*reversed(path.parents), path):
                wanted = stat.S_IXOTH if each.is_dir() else stat.S_IROTH
                if each.is_relative_to(top) and not each.stat().st_mode & wanted:
                    raise ProfilerError(
                        f"the service's user cannot read {each}. Run `chmod -R o+rX` on {top}, "
                        "or install into a new venv under /opt with umask 022."
                    )

    def writable_by_others(self) -> Path | None:
        """A path through which someone other than root could change what the service runs."""
        ends = {path.resolve() for path in self.prefixes | self.code | self.files}
        above = {parent for path in ends | self._links() for parent in path.parents}
        for path in sorted(above - ends):
            if _is_writable(path, trust_sticky=True):
                return path
        below = (path for top in _outermost(folder.resolve() for folder in self.code) for path in _walk(top))
        return next((Path(path) for paths in (sorted(ends), below) for path in paths if _is_writable(path)), None)


def find() -> Installation:
    """The installation that is running this code."""
    probe = subprocess.run([sys.executable, "-I", "-B", "-c", _PROBE], capture_output=True, text=True, cwd="/")
    remedy = "The service ignores PYTHONPATH and `pip install --user`: install into a venv, as docs/service.md shows."
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise ProfilerError(f"the daemon does not load in a clean environment ({cause}). {remedy}")
    found = json.loads(probe.stdout.splitlines()[-1])
    package = Path(found["package"])
    if package.resolve() != _PACKAGE.resolve():
        raise ProfilerError(f"the service would run {package}, not {_PACKAGE}. {remedy}")
    # In an editable install, some of these are links to elsewhere in the checkout.
    parts = {package, *(path for path in package.iterdir() if (path / "__init__.py").exists())}
    python = Path(sys.executable)
    files = {python, *map(Path, found["files"]), *(file for part in parts for file in part.rglob("*.py"))}
    files.update(path for prefix in found["prefixes"] if (path := Path(prefix, "pyvenv.cfg")).exists())
    return Installation(
        python,
        frozenset(map(Path, found["prefixes"])),
        frozenset({*map(Path, found["imports"]), *parts}),
        frozenset(files),
    )


def _outermost(paths: Iterable[Path]) -> list[Path]:
    every = set(paths)
    return sorted(path for path in every if every.isdisjoint(path.parents))


def _links_to(path: Path) -> Iterator[Path]:
    """Each symbolic link that the kernel follows on the way to `path`."""
    for step in (*path.parents, path):
        if step.is_symlink():
            folder = step.parent.resolve()
            yield folder / step.name
            yield from _links_to(folder / step.readlink())


def _cover(path: Path) -> Path | None:
    """The outermost folder that keeps the service from `path`."""
    for folder in reversed(path.parents):
        if folder in _EMPTIED or not folder.stat().st_mode & stat.S_IXOTH:
            return folder
    return path if path in _EMPTIED else None


def _walk(top: Path) -> Iterator[str]:
    for folder, folders, files in os.walk(top):
        yield from (f"{folder}/{name}" for name in folders + files)


def _is_writable(path: Path | str, trust_sticky: bool = False) -> bool:
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    if stat.S_ISLNK(status.st_mode):
        return False
    shared = status.st_mode & (stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0))
    return status.st_uid != 0 or bool(shared and not (trust_sticky and status.st_mode & stat.S_ISVTX))
