"""Putting the service's files on a host or in an image, and taking them away."""

import contextlib
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from profiler_daemon import records
from profiler_daemon.collectors.perf import access
from profiler_daemon.config import loader
from profiler_daemon.errors import ProfilerError, warn
from profiler_daemon.files import write_whole
from profiler_daemon.systemd import installation, kernel, render

NAME = "profiler-daemon"
_UNITS = Path("/etc/systemd/system")
_SERVICE = _UNITS / f"{NAME}.service"
_SOCKET = _UNITS / f"{NAME}.socket"
_SYS_ADMIN = _UNITS / f"{NAME}.service.d/sys-admin.conf"
_SYS_PTRACE = _SYS_ADMIN.with_name("sys-ptrace.conf")
_SYSUSERS = Path(f"/etc/sysusers.d/{NAME}.conf")
_STATE = Path(f"/var/lib/{NAME}")
_DEFAULT_CONFIG = Path(loader.__file__).with_name("default.yaml")


class Installer:
    """With a `root`, it only handles files under it. `report` gets a line for each thing done."""

    def __init__(self, root: Path | None, report: Callable[[str], None]) -> None:
        self._is_live = root is None
        self._root = root or Path("/")
        self._report = report
        if self._is_live and os.geteuid() != 0:
            raise ProfilerError("only root can change the system's services. Run this with sudo, or give --root DIR.")
        if self._is_live and not (os.path.isdir("/run/systemd/system") and shutil.which("systemctl")):
            raise ProfilerError(
                "systemd is not running here. Run `profiler-daemon serve` under this machine's own supervisor, "
                "or give `--root /` while building an image."
            )

    def install(self, sys_admin: bool | None) -> None:
        """`sys_admin` adds or removes that drop-in. None leaves it as it is.

        Another goes with it, for CAP_SYS_PTRACE, only if the running kernel needs that. An image's kernel is not known.
        """
        ours = installation.find()
        ours.check_readable()
        files = {
            _SYSUSERS: render.shipped("sysusers.conf"),
            _SOCKET: render.socket_unit(),
            _SERVICE: render.service_unit(ours),
        }
        if sys_admin:
            files[_SYS_ADMIN] = render.shipped("sys-admin.conf")
        has_sys_admin = self._at(_SYS_ADMIN).exists() if sys_admin is None else sys_admin
        needs_ptrace = self._is_live and has_sys_admin and kernel.needs_ptrace()
        if sys_admin and needs_ptrace:
            files[_SYS_PTRACE] = render.shipped("sys-ptrace.conf")
        for path in map(self._at, files):
            if path.is_symlink():
                raise ProfilerError(f"{path} is a link. Remove it, or run `systemctl unmask` if the unit is masked.")
        with _public_umask():
            self._install_config()
            for path, text in files.items():
                self._write(self._at(path), text.encode())
        if sys_admin is False:
            self._remove(_SYS_ADMIN)
        if sys_admin is False or (self._is_live and not needs_ptrace):
            self._remove(_SYS_PTRACE)
        if self._is_live:
            _run("systemd-sysusers", str(_SYSUSERS))
            _run("systemctl", "daemon-reload")
            self._check_kernel(needs_ptrace)
        if writable := ours.writable_by_others():
            warn(
                f"a user other than root can change {writable}, and so run code with the service's capabilities. "
                f"On a shared host, install as root into a venv of its own, such as /opt/{NAME}."
            )

    def next_step(self) -> str:
        if not self._is_live:
            return f"To start it at boot: systemctl --root {self._root} enable {NAME}"
        if subprocess.run(["systemctl", "is-active", "--quiet", NAME]).returncode == 0:
            return f"It is running. To apply any change: systemctl restart {NAME}"
        return f"To start it: systemctl start {NAME}\nTo start it at each boot too: systemctl enable {NAME}"

    def uninstall(self) -> None:
        units = [unit for unit in (_SOCKET, _SERVICE) if self._at(unit).is_file()]
        if self._is_live and units:
            _run("systemctl", "stop", *(unit.name for unit in units))
            # Else a unit that had failed stays listed. This fails for one that is no longer loaded.
            subprocess.run(["systemctl", "reset-failed", *(unit.name for unit in units)], capture_output=True)
        for unit in (_SOCKET, _SERVICE):
            for link in self._at(_UNITS).glob(f"*.wants/{unit.name}"):
                self._remove(_UNITS / link.parent.name / link.name)
        for path in (*units, _SYS_ADMIN, _SYS_PTRACE, _SYSUSERS):
            self._remove(path)
        config = self._at(loader.SYSTEM_CONFIG)
        if _holds(config, _DEFAULT_CONFIG.read_bytes()):
            self._remove(loader.SYSTEM_CONFIG)
        elif os.path.lexists(config):
            self._report(f"kept {config}: it differs from the default")
        for empty in (config.parent, self._at(Path(records.DEFAULT_SOCKET).parent)):
            with contextlib.suppress(OSError):
                empty.rmdir()
        for cached in self._at(_STATE).glob("ebpf-*.program"):
            self._remove(_STATE / cached.name)
        for folder in map(self._at, (_SYS_ADMIN.parent, _STATE)):
            with contextlib.suppress(OSError):
                folder.rmdir()
            if folder.exists():
                self._report(f"kept {folder}: it is not empty")
        if self._is_live:
            _run("systemctl", "daemon-reload")
            if units:
                self._report(f"kept the user {NAME}, so that no other gets its id. To remove it: userdel {NAME}")

    def _at(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _install_config(self) -> None:
        config = self._at(loader.SYSTEM_CONFIG)
        if not os.path.lexists(config):
            self._write(config, _DEFAULT_CONFIG.read_bytes())
            return
        self._report(f"kept {config}")
        try:
            loader.load(config)
        except ProfilerError as error:
            warn(f"the service will not start until its config is mended:\n{error}")
            return
        status = config.stat()
        if not (status.st_uid or status.st_gid or status.st_mode & stat.S_IROTH):
            warn(f"only root can read {config}, so the service will not start. Run `chmod o+r {config}`.")

    def _check_kernel(self, needs_ptrace: bool) -> None:
        if _SYS_ADMIN.exists():
            self._report(f"the service has CAP_SYS_ADMIN, from {_SYS_ADMIN}")
            if _SYS_PTRACE.exists():
                self._report(f"the service has CAP_SYS_PTRACE, which this kernel needs, from {_SYS_PTRACE}")
            elif needs_ptrace:
                warn(access.NO_PTRACE)
        elif reason := kernel.why_sys_admin():
            warn(
                f"{reason}. The service will start, but cannot count jobs' perf events. "
                f"Run `{NAME} service install --sys-admin` to give it CAP_SYS_ADMIN, and if need be CAP_SYS_PTRACE."
            )

    def _write(self, path: Path, data: bytes) -> None:
        if _holds(path, data):
            self._report(f"unchanged {path}")
            return
        with write_whole(path) as file:
            file.write(data)
        self._report(f"wrote {path}")

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._at(path).unlink()
            self._report(f"removed {self._at(path)}")


def _holds(path: Path, data: bytes) -> bool:
    return not path.is_symlink() and path.is_file() and path.read_bytes() == data


@contextlib.contextmanager
def _public_umask() -> Iterator[None]:
    """The service's user must be able to read its config, whatever root's umask is."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ProfilerError(f"`{' '.join(command)}` failed: {done.stderr.strip()}\nMend that, and run this again.")
