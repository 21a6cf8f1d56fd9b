"""An emulated x86-64 machine with Debian 12's own kernel, Linux 6.1: cgroup v2 alone, Yama, and paranoid level 3.

It has no network. It sees this host's files, and what it writes to them stays in its memory.
"""

import lzma
import shlex
import shutil
import subprocess
import sys

from support import ROOT, arm_machine, run

# Each after those that it depends on.
MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay"),
)
INIT = """#!/bin/busybox sh
set -e
export PATH=/bin
busybox mkdir /host /scratch /merged
for name in {modules}; do busybox insmod /$name.ko; done
busybox mount -t 9p host /host -o ro,trans=virtio,cache=loose,msize=262144
busybox mount -t tmpfs none /scratch
busybox mkdir /scratch/files /scratch/work
busybox mount -t overlay none /merged -o lowerdir=/host,upperdir=/scratch/files,workdir=/scratch/work
cd /merged
busybox mount -t proc none proc
busybox mount -t sysfs none sys
busybox mount -t cgroup2 none sys/fs/cgroup -o nsdelegate
busybox mount -t devtmpfs none dev
busybox mkdir dev/shm dev/results
busybox mount -t tmpfs none dev/shm
busybox mount -t tmpfs none run
busybox mount -t 9p results dev/results -o trans=virtio,msize=262144
busybox cp -a /project /bin/busybox dev/
exec busybox switch_root . /bin/sh -c {command}
"""


def _fetch(work):
    packages, tree = arm_machine.unpack_debs(work, "amd64", "linux-image-amd64", ["busybox-static"]), work / "system"
    (tree / "bin").mkdir(parents=True)
    shutil.copy(packages / "bin/busybox", tree / "bin")
    for name in MODULES:
        shutil.copy(next(work.glob(f"kernel/lib/modules/*/kernel/**/{name}.ko")), tree)
    arm_machine.archive(tree, work / "image/system.cpio")
    # It would take seconds to unpack itself at each boot. QEMU also boots the plain ELF file inside.
    packed = (kernel := work / "image/kernel").read_bytes()
    kernel.write_bytes(lzma.LZMADecompressor().decompress(packed[packed.index(b"\xfd7zXZ\0\0") :]))
    return work / "image"


def run_script(work, scripts, timeout):
    """Runs the first as root, with this Python. Returns the console's text, and what the guest has as /dev/results."""
    system, tree, results = arm_machine.cached_image("amd64", MODULES, _fetch), work / "tree", work / "results"
    results.mkdir()
    shutil.copytree(
        ROOT / "src/profiler_daemon", tree / "project/profiler_daemon", ignore=shutil.ignore_patterns("__pycache__")
    )
    for script in scripts:
        shutil.copy(script, tree / "project")
    environment = "PATH=/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 PYTHONPATH=/dev/project PYTHONDONTWRITEBYTECODE=1"
    python = shlex.join([sys.executable, "-u", f"/dev/project/{scripts[0].name}"])
    command = f"{environment} {python} </dev/null; /dev/busybox poweroff -f"
    (tree / "init").write_text(INIT.format(modules=" ".join(MODULES), command=shlex.quote(command)))
    run(["chmod", "-R", "a+rX", tree])
    (tree / "init").chmod(0o755)
    arm_machine.archive(tree, shutil.copy(system / "system.cpio", work / "initrd"))
    # While the guest computes, its clock moves 1 ns for each instruction. So a busy host trips none of its timeouts.
    machine = ["-cpu", "Nehalem", "-icount", "shift=0", "-m", "2G", "-nic", "none", "-nographic", "-no-reboot"]
    shares = ["/,mount_tag=host,readonly=on,multidevs=remap", f"{results},mount_tag=results"]
    folders = [word for share in shares for word in ("-virtfs", f"local,security_model=none,path={share}")]
    line = "console=ttyS0 quiet panic=-1 cryptomgr.notests mitigations=off"
    linux = ["-kernel", system / "kernel", "-initrd", work / "initrd", "-append", line]
    done = run(
        ["qemu-system-x86_64", *machine, *folders, *linux], stdin=subprocess.DEVNULL, timeout=timeout, errors="replace"
    )
    return done.stdout, results
