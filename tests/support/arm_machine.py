"""An emulated aarch64 machine whose PMU counts, for hosts that have no hardware counters.

Its kernel and Python are Debian's arm64 packages, fetched through this host's own apt sources and unpacked
under ~/.cache. Nothing is installed on the host.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import msgpack

from support import ROOT, run

PYTHON = "3.11"
DEBS = (
    *(f"python{PYTHON}-minimal", f"libpython{PYTHON}-minimal", f"libpython{PYTHON}-stdlib"),
    *("busybox-static", "libatomic1", "libc6", "libexpat1", "libffi8", "libgcc-s1", "zlib1g"),
)
WHEELS = ("msgpack", "msgspec", "psutil", "PyYAML")
INIT = f"""#!/bin/busybox sh
/bin/busybox mkdir -p /proc /sys /dev /tmp
/bin/busybox mount -t proc none /proc
/bin/busybox mount -t sysfs none /sys
/bin/busybox mount -t devtmpfs none /dev
/bin/busybox chmod 1777 /tmp
PYTHONPATH=/wheels:/project /usr/bin/python{PYTHON} /project/SCRIPT
/bin/busybox poweroff -f
"""


def has_packages():
    """Whether apt's sources are those of the Debian release that has this Python."""
    release = Path("/etc/debian_version")
    return release.exists() and release.read_text().startswith("12")


def compile_all(tree):
    """Compiling is slow in a guest. It ignores these files if our Python is of another version."""
    run([sys.executable, "-m", "compileall", "-qq", "--invalidation-mode", "unchecked-hash", tree], check=False)


def archive(tree, target):
    compile_all(tree)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    with open(target, "ab") as out:
        subprocess.run(["cpio", "--quiet", "-o", "-H", "newc"], input=names.encode(), stdout=out, cwd=tree, check=True)


def unpack_debs(work, architecture, kernel_package, names):
    """The kernel's package goes to `kernel`, the kernel itself to `image/kernel`, and the others to `tree`."""
    tree, debs = work / "tree", work / "debs"
    for folder in (tree, debs, work / "apt/partial", work / "image"):
        folder.mkdir(parents=True)
    (work / "installed").touch()
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Sandbox::User": "root",
        "Dir::Cache": work,
        "Dir::State::lists": work / "apt",
        "Dir::State::status": work / "installed",
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    run(["apt-get", *options, "-qq", "update"])
    wanted = run(["apt-cache", *options, "depends", kernel_package]).stdout
    kernel = re.search(r"Depends: (linux-image-\S+)", wanted)[1]
    run(["apt-get", *options, "-qq", "download", kernel, *names], cwd=debs, timeout=600)
    for deb in debs.iterdir():
        run(["dpkg-deb", "--extract", deb, work / "kernel" if deb.name.startswith(kernel) else tree])
    next(work.glob("kernel/boot/vmlinuz-*")).rename(work / "image/kernel")
    return tree


def _fetch(work):
    tree = unpack_debs(work, "arm64", "linux-image-cloud-arm64", DEBS)
    for unused in ("usr/share", "usr/lib/aarch64-linux-gnu/gconv"):
        shutil.rmtree(tree / unused)
    platforms = [f"--platform={tag}_aarch64" for tag in ("manylinux2014", "manylinux_2_28")]
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", f"--python-version={PYTHON}"]
    run([*pip, *platforms, "--target", tree / "wheels", *WHEELS], timeout=600)
    archive(tree, work / "image/system.cpio")
    return work / "image"


def cached_image(name, contents, fetch):
    """A folder with `kernel` and `system.cpio`. It is fetched again when `contents` changes."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "profiler-daemon-tests"
    found = cache / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:12]}"
    if not found.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as work:
            built = fetch(Path(work))
            if not found.exists():  # Another run may have got there first.
                built.rename(found)
    return found


def image():
    return cached_image("arm", (DEBS, WHEELS), _fetch)


def run_script(work, scripts, is_counting):
    """Runs the first beside the product, and returns what it printed."""
    system, tree = image(), work / "tree"
    skipped = shutil.ignore_patterns("__pycache__", "traces", "report")
    shutil.copytree(ROOT / "src/profiler_daemon", tree / "project/profiler_daemon", ignore=skipped)
    for script in scripts:
        shutil.copy(script, tree / "project")
    (tree / "init").write_text(INIT.replace("SCRIPT", scripts[0].name))
    (tree / "init").chmod(0o755)
    archive(tree, shutil.copy(system / "system.cpio", work / "initrd"))
    machine = ["-machine", "virt", "-cpu", "max,pauth=off,sve=off", "-m", "512", "-nic", "none", "-nographic"]
    # qemu counts instructions only with -icount. At shift=0 the guest's clock moves 1 ns for each.
    counting = ["-icount", "shift=0,sleep=off"] * is_counting
    linux = ["-kernel", system / "kernel", "-initrd", work / "initrd", "-no-reboot"]
    line = "console=ttyAMA0 quiet panic=-1 cryptomgr.notests"
    return run(
        ["qemu-system-aarch64", *machine, *counting, *linux, "-append", line], stdin=subprocess.DEVNULL, timeout=600
    ).stdout


def boot(work):
    """The results of the tests of hardware counters."""
    console = run_script(work, [ROOT / "tests/perf" / name for name in ("arm_guest.py", "job.py")], is_counting=True)
    result = re.search(r"^RESULT ([0-9a-f]+)$", console, re.MULTILINE)
    assert result and "Traceback" not in console, console[:20_000]
    return msgpack.unpackb(zlib.decompress(bytes.fromhex(result[1])), strict_map_key=False)
