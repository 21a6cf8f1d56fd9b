"""Whatever befalls the daemon or the disk, the job goes on, and its trace says what is missing."""

import os
import resource
import signal
import sys
import warnings

import pytest
from torch.profiler import record_function

import profiler_daemon
from profiler_daemon import ProfilerWarning, clock
from profiler_daemon.client import recording, subscriber
from support import needs_perf, needs_program, needs_root, run, wait_for
from support.jobs import fresh_pages, touch
from support.merged import Trace

pytestmark = needs_perf


@pytest.fixture(autouse=True)
def _use_daemon(daemon, monkeypatch):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", daemon.socket)


def plant(name):
    memory = fresh_pages(100)
    with record_function(name):
        touch(memory)


def is_counted(trace, name):
    (count,) = trace.values(name, "page-faults")
    assert count is None or count >= 100
    return count is not None


def await_delivery():
    now, (running,) = clock.now(), recording._running
    wait_for(lambda: running._subscriber._whole_until > now)


def is_followed_by(daemon):
    return os.getpid() in [job["pid"] for job in daemon.status()["jobs"]]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_daemon_ends_mid_profile(daemon, profiled, number):
    def work():
        plant("before")
        await_delivery()
        with record_function("across the break"):
            daemon.stop(number)
        plant("meanwhile")  # A private daemon may or may not be ready for it.
        daemon.start()
        await_delivery()
        plant("after")

    with pytest.warns(ProfilerWarning, match="Samples were lost") as caught:
        trace = profiled(work)
    assert len(caught) == 1
    assert (is_counted(trace, "before"), is_counted(trace, "after")) == (True, True)
    assert trace.values("across the break", "page-faults") == [None]
    (meanwhile,) = trace.values("meanwhile", "page-faults")
    assert meanwhile is None or meanwhile >= 100
    assert trace.summary["lost"] == {"daemon": 1}
    with profiler_daemon.record():
        assert is_followed_by(daemon)


def test_the_daemon_is_stuck(daemon, profiled):
    assert subscriber.PATIENCE < 2

    def work():
        plant("before")
        await_delivery()
        daemon.process.send_signal(signal.SIGSTOP)
        plant("meanwhile")

    with pytest.warns(ProfilerWarning, match="may be stuck"):
        trace = profiled(work)
    assert (is_counted(trace, "before"), is_counted(trace, "meanwhile")) == (True, False)
    assert trace.summary["lost"] == {"daemon": 1}

    with pytest.warns(ProfilerWarning, match="Using a private daemon|slow to start"):
        assert is_counted(profiled(lambda: (await_delivery(), plant("still stuck"))), "still stuck")
    daemon.process.send_signal(signal.SIGCONT)

    def reconnects():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with profiler_daemon.record():
                return is_followed_by(daemon)

    wait_for(reconnects)


def test_a_stale_socket_file(daemon, profiled):
    daemon.stop(signal.SIGKILL)
    assert os.path.exists(daemon.socket)
    assert is_counted(profiled(lambda: (await_delivery(), plant("planted"))), "planted")


@pytest.mark.parametrize("left", [0, 1, 2, 3])
def test_the_job_has_no_descriptor_left(tmp_path, left):
    with profiler_daemon.profile():
        pass  # Imports need descriptors too.
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 10, limits[1]))
    held = []
    with warnings.catch_warnings(record=True) as caught:
        try:
            with pytest.raises(OSError, match="Too many"):
                while True:
                    held.append(os.open(os.devnull, os.O_RDONLY))
            for _ in range(left):
                os.close(held.pop())
            with profiler_daemon.profile() as prof:
                plant("planted")
        finally:
            for fd in held:
                os.close(fd)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        prof.export_chrome_trace(tmp_path / "trace.json")
    ours = [each for each in caught if each.category is ProfilerWarning]
    assert len(ours) == (not is_counted(Trace(tmp_path / "trace.json"), "planted"))


FULL_DISK = """\
import os, shutil, sys, tempfile, torch, profiler_daemon
disk, tempfile.tempdir = sys.argv[1], sys.argv[1]
for room in (0, 300_000, 10**6):
    with open(f"{disk}/filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(disk).free - room)
    with profiler_daemon.profile() as prof:
        for _ in range(300):
            torch.ones(1)
    prof.export_chrome_trace(f"{disk}/trace.json")
    del prof
    print(sorted(os.listdir(disk)))
    if os.path.exists(f"{disk}/trace.json"):
        shutil.move(f"{disk}/trace.json", f"{sys.argv[2]}/{room}.json")
"""


@needs_root
@needs_program("unshare", "util-linux")
def test_a_full_disk(tmp_path, folder):
    (folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=2m disk "$3" && exec "$0" "$@"'
    done = run(["unshare", "--mount", "sh", "-c", script, sys.executable, "-c", FULL_DISK, folder / "disk", tmp_path])
    assert done.stdout.splitlines() == ["['filler']", *["['filler', 'trace.json']"] * 2]
    assert done.stderr.count("ProfilerWarning") == 2
    assert "no trace was written" in done.stderr
    assert "PyTorch's own trace" in done.stderr
    plain, merged = (Trace(tmp_path / f"{room}.json") for room in (300_000, 10**6))
    assert (len(plain.slices("aten::ones")), plain.summary) == (300, None)
    assert None not in merged.values("aten::ones", "page-faults")
