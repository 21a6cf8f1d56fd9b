"""Kernels that are not to be had here, through stand-ins: those before Linux 5.9, and those with backports."""

import errno
import os
import struct
from pathlib import Path

import pytest
from perf.harness import Job, Recorder, needs_host_wide, notes

from profiler_daemon.collectors.base import Roots, UnavailableError
from profiler_daemon.collectors.ebpf import access as ebpf
from profiler_daemon.collectors.perf import abi, access
from profiler_daemon.collectors.perf.counting import CountingFollower
from profiler_daemon.collectors.perf.follower import PerfFollower
from profiler_daemon.systemd import installer, kernel
from support import needs_perf, needs_root
from support.daemons import of_type

DROP_INS = "etc/systemd/system/profiler-daemon.service.d"


def with_btf(root, names, types=b""):
    (root / ebpf.BTF).parent.mkdir(parents=True)
    header = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names))
    (root / ebpf.BTF).write_bytes(header + types + names)
    return Roots(sys=root)


def set_release(monkeypatch, release):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "node", release, "#1", "x86_64")))


@pytest.mark.parametrize("before", [1, (1 << 16) - 5], ids=["in one block", "across two"])
def test_ebpf_takes_an_old_kernel_with_backports(tmp_path, monkeypatch, before):
    set_release(monkeypatch, "5.14.0-427.13.1.el9_4.x86_64")
    assert ebpf.why_not_this_kernel(with_btf(tmp_path, bytes(before) + b"bpf_task_pt_regs\0", bytes(100))) is None


def test_ebpf_refuses_a_kernel_that_only_numbers_the_helper(tmp_path, monkeypatch):
    set_release(monkeypatch, "6.1.0")
    roots = with_btf(tmp_path, b"\0BPF_FUNC_task_pt_regs\0bpf_task_pt_regs_proto\0")
    assert "has no bpf_task_pt_regs. Run on Linux 5.15" in ebpf.why_not_this_kernel(roots)


def test_ebpf_refuses_a_kernel_without_btf(tmp_path):
    assert "CONFIG_DEBUG_INFO_BTF" in ebpf.why_not_this_kernel(Roots(sys=tmp_path))


@pytest.fixture
def before_5_9(monkeypatch):
    """Events on another process are refused without CAP_SYS_PTRACE."""
    open_event = abi.open_event

    def checked(attr, pid, *rest, **options):
        if pid > 0 and "CAP_SYS_PTRACE" not in access.capabilities():
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return open_event(attr, pid, *rest, **options)

    monkeypatch.setattr(abi, "open_event", checked)


@pytest.fixture
def job(before_5_9, monkeypatch):
    """Another user's, as the service sees it."""
    monkeypatch.setattr(access, "capabilities", lambda: {"CAP_SYS_ADMIN"})
    job = Job()
    yield job
    job.kill()


@needs_host_wide
def test_without_ptrace_the_cpus_events_follow_the_job(job):
    recorder = Recorder(job.pid)
    PerfFollower(recorder.assignment).close()
    assert [note["strategy"] for note in notes(recorder.records)] == ["cpu"]


@needs_perf
def test_without_ptrace_inherited_events_name_the_remedy(job):
    with pytest.raises(UnavailableError, match=r"only with CAP_SYS_PTRACE.*service install --sys-admin"):
        PerfFollower(Recorder(job.pid, strategy="inherit").assignment)


@needs_perf
@pytest.mark.parametrize("kind", [PerfFollower, CountingFollower])
def test_without_ptrace_each_threads_gap_names_the_remedy(job, kind):
    recorder = Recorder(job.pid, strategy="thread")
    kind(recorder.assignment).close()
    assert {gap["reason"] for gap in of_type(recorder.records, "gap")} == {access.NO_PTRACE}


@needs_perf
def test_another_refusal_is_not_blamed_on_ptrace(monkeypatch):
    monkeypatch.setattr(access, "capabilities", lambda: {"CAP_PERFMON"})
    assert "PTRACE" not in access.explain_for_thread(OSError(errno.EACCES, ""), os.getpid())


@needs_root
@needs_perf
def test_the_installer_finds_the_need_for_ptrace_by_trying(request):
    held = access.capabilities()
    assert not kernel.needs_ptrace()
    request.getfixturevalue("before_5_9")
    assert kernel.needs_ptrace() == ("CAP_SYS_PTRACE" in held)
    assert access.capabilities() == held


def test_the_service_has_ptrace_only_when_asked_and_while_the_kernel_needs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(installer, "_run", lambda *_: None)
    monkeypatch.setattr(installer, "warn", lambda _: None)
    found = installer.installation.Installation(Path("/usr/bin/python3"), frozenset(), frozenset(), frozenset())
    monkeypatch.setattr(installer.installation, "find", lambda: found)

    def install(sys_admin, is_needed, is_live=True):
        monkeypatch.setattr(kernel, "needs_ptrace", lambda: is_needed)
        ours = installer.Installer(tmp_path, lambda _: None)
        ours._is_live = is_live  # Its files still go under the root.
        ours.install(sys_admin)
        return {path.stem for path in (tmp_path / DROP_INS).glob("*")}

    both = {"sys-admin", "sys-ptrace"}
    assert install(None, True) == set()
    assert install(True, False) == install(True, True, is_live=False) == {"sys-admin"}
    assert install(None, True) == {"sys-admin"}
    assert install(True, True) == install(None, True) == both
    assert install(None, False) == {"sys-admin"}
    assert (install(True, True), install(False, True)) == (both, set())
    install(True, True)
    installer.Installer(tmp_path, lambda _: None).uninstall()
    assert not (tmp_path / DROP_INS).exists()
