"""Whether eBPF can run here, found without loading bcc, which would load LLVM."""

import functools
import importlib.machinery
import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from profiler_daemon import pods
from profiler_daemon.collectors.base import Roots
from profiler_daemon.collectors.perf import access

BTF = "kernel/btf/vmlinux"
INSTALL = pods.remedy(
    "Run `sudo apt install python3-bpfcc`. PyPI's bcc is another project.",
    "Build the daemon's image with Debian's python3-bpfcc, as deploy/Containerfile does.",
)
NO_RIGHTS = pods.remedy(
    f"eBPF needs CAP_BPF and CAP_PERFMON, which the service has. {access.START_SERVICE}",
    "eBPF needs two capabilities. Add BPF and PERFMON to securityContext.capabilities.add in the daemon's pod.",
)
_SITES = ("usr/lib/python3/dist-packages", "usr/lib*/python3*/site-packages")
_MACHINES = ("x86_64", "aarch64")
_NEWEST_HELPER = "bpf_task_pt_regs"  # Of those that waits.c calls. It came with Linux 5.15, and RHEL 9's 5.14 has it.
_BTF_HEADER = struct.Struct("=4xI8xI")  # Its own length, and where the names begin after it.


def find_bcc(root: Path = Path("/"), search: Sequence[str] = sys.path) -> Path | None:
    """Its folder, which is usually outside the venv. PyPI's "bcc" has no libbcc module."""
    spec = importlib.machinery.PathFinder.find_spec("bcc", list(search))
    folders = [Path(path) for path in (spec and spec.submodule_search_locations) or ()]
    folders += [folder for site in _SITES for folder in root.glob(f"{site}/bcc")]
    return next((folder for folder in folders if os.path.isfile(folder / "libbcc.py")), None)


@functools.cache
def _has_function(btf: Path, name: str) -> bool:
    """Reads only the names, a block at a time: the whole file has 4 to 6 MB."""
    wanted, tail = b"%s\0" % name.encode(), b""
    with open(btf, "rb", buffering=0) as file:
        file.seek(sum(_BTF_HEADER.unpack(file.read(_BTF_HEADER.size).ljust(_BTF_HEADER.size, b"\0"))))
        while block := file.read(1 << 16):
            if wanted in tail + block:
                return True
            tail = block[-len(wanted) :]
    return False


def why_not_this_kernel(roots: Roots) -> str | None:
    if (machine := os.uname().machine) not in _MACHINES:
        return f"the eBPF collector does not know the system calls of {machine}. Run on {' or '.join(_MACHINES)}."
    if not (roots.sys / BTF).exists():
        return "this kernel does not describe its types. Run on a kernel with CONFIG_DEBUG_INFO_BTF."
    if not _has_function(roots.sys / BTF, _NEWEST_HELPER):
        return f"this kernel's eBPF has no {_NEWEST_HELPER}. Run on Linux 5.15 or later, or on RHEL 9."
    return None


def has_rights(roots: Roots) -> bool:
    held = access.capabilities(roots.proc)
    return "CAP_SYS_ADMIN" in held or {"CAP_BPF", "CAP_PERFMON"} <= held


def why_unavailable(roots: Roots) -> str | None:
    if not find_bcc():
        return f"bcc is not installed. {INSTALL}"
    return why_not_this_kernel(roots) or (None if has_rights(roots) else NO_RIGHTS)
