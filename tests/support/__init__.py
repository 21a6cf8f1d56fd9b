"""What the tests share."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support.differential")

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-m", "profiler_daemon"]
# Ids that need no account. A daemon sees the whole machine, so tests that run side by side each have their own.
USER = 61501 + 10 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
OTHER_USER = USER + 1
# Below the ports that the kernel hands out, and apart from those of the tests that run beside these.
_PORTS = itertools.cycle(range(_FIRST_PORT := 10_000 + os.getpid() % 2000 * 10, _FIRST_PORT + 10))
# Seconds after which a wait fails. Only a broken test waits so long, however busy the machine is.
PATIENCE = 60

# CI installs all that a test can need, and fails on any skip whose reason does not begin like this.
OPTIONAL = "optional: "

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{OPTIONAL}the outside data in ../shared is absent")


def needs_program(name, package):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return pytest.mark.skipif(not found, reason=f"needs {name}, from the package {package}")


def _why_no_perf():
    from profiler_daemon.collectors.perf.access import why_forbidden

    return why_forbidden()


needs_perf = pytest.mark.skipif(_why_no_perf() is not None, reason=f"needs perf events: {_why_no_perf()}")


def as_user(uid, command):
    """The command, run by that user. For root's use only."""
    return [sys.executable, str(Path(__file__).with_name("become.py")), str(uid), *map(str, command)]


def unprivileged(command):
    return as_user(USER, command) if os.geteuid() == 0 else list(map(str, command))


def run(command, check=True, timeout=120, env=None, **options):
    """`env` adds to the environment."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, env=environment, **options
    )
    assert not check or done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def cli(*words, check=True, **options):
    return run([*COMMAND, *words], check=check, **options)


def free_port():
    """Nothing else takes it before the test does."""
    for port in itertools.islice(_PORTS, 10):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("all ten of this process's ports are in use")


def wait_for(condition, timeout=PATIENCE):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value
