"""Finding a process's cgroups, v1 or v2, and the CPU quota that binds it."""

import errno
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from profiler_daemon.files import read_kernel_file

UNIFIED = ""  # The controller list of the v2 hierarchy in /proc/PID/cgroup.
MOUNT_IN_POD = "Mount the node's /sys/fs/cgroup there in the daemon's pod, read-only, from a hostPath volume."


class Mount(NamedTuple):
    point: Path
    root: PurePosixPath  # The cgroup that is at the mount point: in a container, not "/".
    own: str = "/"  # In a cgroup namespace that is below the mount: its root, which /proc's paths start from.

    def lineage(self, cgroup: str) -> list[Path]:
        """The folders of a cgroup and its ancestors, innermost first. Empty if this mount does not show it."""
        path = PurePosixPath(cgroup if self.own == "/" else os.path.normpath(self.own + cgroup))
        if ".." in path.parts or not path.is_relative_to(self.root):
            return []
        inside = path.relative_to(self.root)
        return [self.point / part for part in (inside, *inside.parents)]


def find_mounts(proc: Path) -> dict[str, Mount]:
    """By v1 controller, with v2 under ""."""
    mounts: dict[str, Mount] = {}
    for line in (proc / "self/mountinfo").read_text(errors="surrogateescape").splitlines():
        where, _, what = line.partition(" - ")
        if what.startswith(("cgroup ", "cgroup2 ")):
            root, point = (re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), path) for path in where.split()[3:5])
            mount = _mount(Path(point), PurePosixPath(root))
            for controller in [UNIFIED] if what.startswith("cgroup2") else what.split()[-1].split(","):
                if controller not in mounts or mounts[controller].point == Path(point):  # A later one covers it.
                    mounts[controller] = mount
    return mounts


def _mount(point: Path, root: PurePosixPath) -> Mount:
    """A pod has a cgroup namespace of its own, from which the node's mount has a root such as /../../.. .

    Nothing names the way back down, so the cgroup that holds this process is sought at that depth.
    """
    if set(root.parts[1:]) != {".."}:
        return Mount(point, root)
    for folder in point.glob("/".join("*" * len(root.parts[1:])) + "/"):
        if b"%d" % os.getpid() in words(folder, "cgroup.procs"):
            return Mount(point, PurePosixPath("/"), f"/{folder.relative_to(point)}")
    return Mount(point, root)


def contents(path: str, read: Callable[[str], bytes] = read_kernel_file) -> bytes:
    """Empty where the controller is not enabled."""
    try:
        return read(path)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        return b""


def words(folder: Path, name: str) -> list[bytes]:
    return contents(f"{folder}/{name}").split()


def table(text: bytes) -> dict[bytes, int]:
    """From lines of a name and a number."""
    found = text.split()
    return dict(zip(found[::2], map(int, found[1::2]), strict=True))


class Place(NamedTuple):
    lineage: list[Path]
    v2: bool


def locate(membership: bytes, controller: str, mounts: dict[str, Mount]) -> Place | None:
    """`membership` is the text of /proc/PID/cgroup. None if no mount shows that cgroup."""
    paths = {}
    for line in membership.decode(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    hierarchy = controller if controller in paths else UNIFIED
    if hierarchy in mounts and hierarchy in paths and (lineage := mounts[hierarchy].lineage(paths[hierarchy])):
        return Place(lineage, hierarchy == UNIFIED)
    return None


class Quota(NamedTuple):
    cores: float
    period: float  # Seconds.
    folder: Path


def tightest_quota(place: Place) -> Quota | None:
    """Slurm and Kubernetes set theirs on an ancestor."""
    quotas = []
    for folder in place.lineage:
        names = ["cpu.max"] if place.v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        found = [word for name in names for word in words(folder, name)]
        if len(found) == 2 and found[0].isdigit():
            quotas.append(Quota(int(found[0]) / int(found[1]), int(found[1]) / 1e6, folder))
    return min(quotas, key=lambda quota: quota.cores, default=None)


def throttled_seconds(stat: bytes) -> float | None:
    """From the text of cpu.stat, which has microseconds in v2 and nanoseconds in v1."""
    match = _THROTTLED.search(stat)
    return int(match[2]) / (1e6 if match[1] == b"usec" else 1e9) if match else None


_THROTTLED = re.compile(rb"throttled_(usec|time) (\d+)")
