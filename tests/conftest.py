import contextlib
import functools
import gc
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from profiler_daemon.cgroups import find_mounts
from support import OPTIONAL, ROOT, USER, wait_for
from support.daemons import Daemon

# No test may reach a service that happens to run on this machine.
os.environ["PROFILER_DAEMON_SOCKET"] = "/nonexistent/daemon.sock"
# Remedies speak of a pod's spec where the tests themselves run in one.
os.environ.pop("KUBERNETES_SERVICE_HOST", None)
# Each private daemon would start a compiler.
os.environ["PROFILER_DAEMON_EBPF"] = "0"

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws constants from the modules imported so far, which depend on the tests that ran before.
assert providers._get_local_constants
providers._get_local_constants = lambda: providers._local_constants

# The files that take longest. They start first, so that no worker is left to run one alone at the end.
LONGEST = [
    "kernels/test_debian.py",
    "stacks/test_findings.py",
    "harm/test_differential_eager.py",
    "harm/test_awkward_jobs.py",
    "journal/test_lives.py",
    "project/test_docs_commands.py",
    "harm/test_differential_compiled.py",
    "harm/test_differential_torch_2_5.py",
    "project/test_examples.py",
    "triggers/test_attached.py",
    "triggers/test_stock.py",
    "triggers/test_run_inference.py",
    "triggers/test_run_signals.py",
    "triggers/test_rules.py",
    "triggers/test_hook.py",
]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips for want of root or a package")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The collector would go through all of torch again and again, and pause tests for tenths of a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {ROOT / "tests" / name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def _refuse_skip(report, config):
    if report.skipped and config.getoption("--no-skips") and OPTIONAL not in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)


def _open_folder():
    path = Path(tempfile.mkdtemp(prefix="pd-"))
    path.chmod(0o1777)
    return path


@pytest.fixture
def folder():
    """Any user can write here, and a socket's path in it is short enough."""
    path = _open_folder()
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="module")
def shared_daemon():
    """For tests that leave it as they found it."""
    path = _open_folder()
    daemon = Daemon(path)
    yield daemon
    daemon.stop()
    assert "unexpected error" not in daemon.log, daemon.log
    shutil.rmtree(path)


@pytest.fixture
def start_daemon(folder):
    started = []

    def start(config="", **options):
        started.append(Daemon(folder, config, name=f"daemon{len(started)}", **options))
        return started[-1]

    yield start
    for daemon in started:
        daemon.stop()
        assert "unexpected error" not in daemon.log, daemon.log


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def setuid_python(folder):
    """Only the test's user may run it, and it runs as another user with no account."""
    if os.statvfs(folder).f_flag & os.ST_NOSUID:
        pytest.skip(f"{OPTIONAL}the temporary folder is mounted nosuid")
    path = shutil.copy(os.path.realpath(sys.executable), folder / "python")
    os.chown(path, USER + 7, USER)
    path.chmod(0o4550)
    return path


@pytest.fixture
def cpu_cgroup():
    mount = find_mounts(Path("/proc")).get("cpu")
    if mount is None or not os.access(mount.point, os.W_OK):
        pytest.skip(f"{OPTIONAL}needs a writable cgroup v1 cpu hierarchy")
    lines = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
    ours = next(path for _, controllers, path in lines if "cpu" in controllers.split(","))
    folder = mount.lineage(ours)[0] / f"profiler-daemon-test-{os.getpid()}"
    folder.mkdir()
    yield folder
    for path, _, _ in os.walk(folder, topdown=False):
        wait_for(functools.partial(_is_removed, path))


def _is_removed(cgroup):
    """It is busy until the helpers of a job that has ended have ended too."""
    with contextlib.suppress(OSError):
        os.rmdir(cgroup)
    return not os.path.exists(cgroup)


@pytest.fixture
def quarter_core(cpu_cgroup):
    (cpu_cgroup / "cpu.cfs_quota_us").write_text("25000")
    (cpu_cgroup / "cpu.shares").write_text("100000")  # On a busy machine too, a job gets enough CPU to reach its quota.
    return cpu_cgroup


@pytest.fixture
def kineto(folder):
    """A daemon's config and a job's environment for a socket folder of the test's own, polled every second."""
    (folder / "kineto.conf").write_text("ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS=1\n")
    environment = {
        "KINETO_USE_DAEMON": 1,
        "KINETO_CONFIG": folder / "kineto.conf",
        "KINETO_IPC_SOCKET_DIR": folder / "k",
    }
    return f"kineto: {{socket_dir: {folder}/k}}", environment


@pytest.fixture(scope="module")
def browser():
    from support.browser import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    from support.browser import showing

    with showing(browser, tmp_path) as show:
        yield show
