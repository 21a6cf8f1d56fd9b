"""The collector through the real binding and a stand-in library. It runs in a child, so that pytest loads neither."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from profiler_daemon.capture.snapshots import ask_journal
from profiler_daemon.collectors.base import Roots, SampleBatch, UnavailableError
from profiler_daemon.collectors.nvidia import probe
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import NvidiaSettings
from profiler_daemon.daemon.isolated import IsolatedCollector
from profiler_daemon.records import DEFAULT_SOCKET
from profiler_daemon.reports.reading import report_journal
from support import OPTIONAL, ROOT, SHARED, needs_program, needs_root, run, wait_for
from support.booted import UNIT, Booted
from support.daemons import Client, load, of_type, rows
from support.lives import job
from support.nvml import CRASH, HANG, LOST, NO_PERMISSION, NOT_LOADED, UNKNOWN, UNSUPPORTED, StandIn, build

pytestmark = needs_program("gcc", "gcc")
GIB = 1 << 30


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(library, folder, monkeypatch):
    stand_in = StandIn(library, folder)
    for name, value in stand_in.environment.items():
        monkeypatch.setenv(name, value)
    return stand_in


class Reading:
    """`values[key]` and `series[key]` are by a series' name, then any label that is not its device's."""

    def __init__(self, batch):
        self.lacks, self.values, self.series = batch.unavailable, {}, {}
        for about, found in batch.rows.items():
            for series, key, value in zip(found.series, found.keys, found.values, strict=True):
                assert about == (key if series.scope == "process" else 0)
                extra = [text for label, text in series.labels if label not in ("accelerator", "device", "uuid", "pci")]
                name = " ".join([series.name.removeprefix("gpu_"), *extra])
                assert name not in self.values.setdefault(key, {})
                self.values[key][name] = value
                self.series.setdefault(key, {})[name] = series


@pytest.fixture
def read(nvml):
    """The first call starts the collector."""
    started = []

    def read(*pids, after=0):
        if not started:
            started.append(IsolatedCollector("nvidia", NvidiaSettings(), Roots()))
        time.sleep(after)
        started[0].sample(batch := SampleBatch(), [Process(pid, 0, 0) for pid in pids])
        return Reading(batch)

    yield read
    for collector in started:
        collector.close()


def test_every_value_follows_the_driver(nvml, read):
    read()
    for step in (1, 2):
        nvml.control.step = step
        reading = read(after=0.11)
        assert reading.lacks == {}
        assert reading.values[0]["utilization_ratio"] == pytest.approx(0.4 + step / 10)
        expected = {
            "utilization_ratio": 0.41 + step / 10,
            "memory_utilization_ratio": 0.2 + step / 100,
            "memory_used_bytes": (2 + step) * GIB,
            "memory_total_bytes": 80 * GIB,
            "power_watts": 300.5 + step,
            "energy_joules": 5e6 + 60.5 * step,
            "clock_hertz sm": (1400 + step) * 1e6,
            "max_clock_hertz": 1410e6,
            "clock_hertz memory": (2600 + step) * 1e6,
            "temperature_celsius": 60 + step,
            "pcie_sent_bytes": 3 * GIB * (step + 1),  # The driver's has wrapped.
            "pcie_received_bytes": 8 * GIB + step,
            "nvlink_sent_bytes": 4096 * (138 + step),
            "nvlink_received_bytes": 4096 * (139 + step),
            "ecc_corrected_events": 7 + step,
            "ecc_uncorrected_events": step,
            "xid_events": 0,
            "sm_activity_ratio": 0.1 + step / 100,
            "sm_occupancy_ratio": 0.15 + step / 100,
            "tensor_activity_ratio": 0.25 + step / 100,
            "dram_activity_ratio": 0.5 + step / 100,
        }
        found = {name: value for name, value in reading.values[1].items() if not name.startswith("throttled")}
        assert found == pytest.approx(expected, rel=1e-12)
    series = reading.series[1]
    identity = {"accelerator": "gpu", "device": "1", "uuid": f"GPU-00000000-0000-0000-0000-{1:012}"}
    assert dict(series["power_watts"].labels) == identity | {"pci": "0000:3b:00.0"}
    assert (series["utilization_ratio"].window, series["power_watts"].window) == (250_000_000, 0)
    assert series["sm_activity_ratio"].window >= 100_000_000
    manual = (ROOT / "docs/nvidia.md").read_text()
    for each in series.values():
        assert each.name.endswith(each.unit) or each.unit == "flag"
        assert f"`{each.name}`" in manual


def test_throttling_has_reasons_and_idleness_is_none(nvml, read):
    for bits, reasons in {
        0x1: set(),
        0x44: {"power_cap", "thermal"},
        0x88: {"hardware_slowdown", "power_brake"},
    }.items():
        nvml.control.reasons = bits
        flags = {name.split()[1]: value for name, value in read().values[0].items() if name.startswith("throttled")}
        assert flags == {reason: reason in reasons for reason in flags.keys() | reasons}
        assert len(flags) == 5


def test_gpm_samples_stay_apart_when_the_collector_runs_faster(read):
    readings = [read(after=0.02) for _ in range(14)]
    assert not any(reading.lacks for reading in readings)  # The stand-in refuses samples that are too close.
    assert any("sm_activity_ratio" in reading.values[0] for reading in readings)
    assert "sm_activity_ratio" not in readings[0].values[0]


def test_only_followed_processes_are_told_of(nvml, read):
    nvml.control.pids[:] = [500, 600]
    assert read().values.keys() == {0, 1}
    assert nvml.calls(1, "processes") == 0
    reading = read(500, 700)
    assert reading.values.keys() == {0, 1, 500}
    assert reading.values[500] == {"process_memory_bytes": GIB, "process_utilization_ratio": 0.3}
    assert dict(reading.series[500]["process_memory_bytes"].labels)["device"] == "1"
    reading = read(600)  # The driver has taken no sample since.
    assert (reading.values[600], reading.lacks) == ({"process_memory_bytes": 2 * GIB}, {})
    nvml.control.step, nvml.control.pids[:] = 1, [500, 500]  # On two MIG instances.
    assert read(500).values[500]["process_memory_bytes"] == 3 * GIB + 2


def test_what_is_unsupported_is_absent_and_not_asked_for_again(nvml, read):
    nvml.control.gpu[0].mig = 1
    nvml.fail(0, UNSUPPORTED, "nvlink", "tensor")
    nvml.fail(0, NO_PERMISSION, "energy")
    read()
    read(after=0.11)
    reading = read(after=0.11)
    absent = {"utilization_ratio", "memory_utilization_ratio", "energy_joules", "tensor_activity_ratio"}
    absent |= {"nvlink_sent_bytes", "nvlink_received_bytes"}
    assert reading.values[1].keys() - reading.values[0].keys() == absent
    parts = ("utilization", "energy", "tensor_activity", "nvlink_sent", "nvlink_received")
    assert reading.lacks.keys() == {f"gpu0.{part}" for part in parts}
    assert "MIG" in reading.lacks["gpu0.utilization"]
    assert [nvml.calls(0, call) for call in ("utilization", "energy", "nvlink")] == [1, 1, 2]


def test_a_lost_gpu_leaves_its_xid_and_the_other_gpus(nvml, read):
    read()
    whole = read(after=0.11).values[1].keys()
    nvml.control.gpu[0].xids = 2
    nvml.fail(0, LOST)
    nvml.fail(1, UNKNOWN, "temperature")
    reading = read(after=0.11)
    assert reading.values[0] == {"xid_seen_events 79": 2}
    assert whole - reading.values[1].keys() == {"temperature_celsius"}
    assert "the GPU is lost" in reading.lacks["gpu0.memory"]
    nvml.fail(0, 0)
    nvml.fail(1, 0)
    wait_for(lambda: not read().lacks)
    reading = read(after=0.11)
    assert reading.values[0].keys() >= whole
    assert reading.values[0]["xid_events"] == 2


def test_a_gpu_that_is_lost_from_the_start(nvml, read):
    nvml.fail(0, LOST)
    reading = read()
    assert (reading.values.keys(), reading.lacks.keys()) == ({1}, {"gpu0.device"})


def test_an_old_driver(nvml, read, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build(tmp_path, old=True)))
    nvml.control.reasons = 0x4
    for reading in (read(), read()):
        expected = {"power_watts": 250, "throttled power_cap": 1, "memory_used_bytes": 2 * GIB}
        assert reading.values[0].items() >= (expected | {"temperature_celsius": 60}).items()
        assert reading.series[0]["power_watts"].window == 1_000_000_000
        assert "too old" in reading.lacks["gpu0.gpm"]
        assert "too old" in reading.lacks["gpu0.pcie_sent"]


@pytest.mark.parametrize(("code", "reason"), [(NOT_LOADED, "driver is not loaded"), (0, "finds no GPU")])
def test_a_library_without_gpus_is_unavailable(nvml, read, code, reason):
    nvml.control.gpus = 0
    nvml.fail(0, code, "init")
    with pytest.raises(UnavailableError, match=reason):
        read()


@pytest.mark.parametrize("version", ["outline", "11.4.1", "11.5.3"])
def test_pypis_old_pynvml_does_not_hide_nvidias(read, tmp_path, monkeypatch, version):
    real = SHARED / f"packages/pynvml-{version}/pynvml"
    if version == "outline":
        (tmp_path / "pynvml").mkdir()
        (tmp_path / "pynvml/__init__.py").write_text("NVML_ERROR_NOT_SUPPORTED = 3")
    elif real.exists():
        shutil.copytree(real, tmp_path / "pynvml")
    else:
        pytest.skip(f"{OPTIONAL}pynvml {version} is not in ../shared/packages")
    shutil.copy(importlib.util.find_spec("pynvml").origin, tmp_path)  # As pip leaves them, side by side.
    monkeypatch.syspath_prepend(tmp_path)
    reading = read()
    assert (reading.values[1]["memory_used_bytes"], reading.lacks) == (2 * GIB, {})


def test_a_binding_that_is_too_old_is_named_with_the_remedy(read, tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text("NVML_ERROR_NOT_SUPPORTED = 3")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnavailableError, match="--force-reinstall nvidia-ml-py"):
        read()


IMPATIENT = """\
import sys
from profiler_daemon.collectors.base import Roots, SampleBatch
from profiler_daemon.collectors.nvidia import collector
from profiler_daemon.config.schema import NvidiaSettings
collector._IDLE = collector._REOPEN_WAIT = 100_000_000
nvidia = collector.NvidiaCollector(NvidiaSettings(), Roots())
for _ in sys.stdin:
    nvidia.sample(batch := SampleBatch(), [])
    print(*sorted({key for rows in batch.rows.values() for key in rows.keys}), *batch.unavailable, flush=True)
"""


def test_nvml_is_closed_while_nobody_reads_and_then_finds_the_gpus_anew(nvml):
    control = nvml.control
    with subprocess.Popen([sys.executable, "-c", IMPATIENT], stdin=-1, stdout=-1, bufsize=0) as child:

        def read():
            child.stdin.write(b"\n")
            return child.stdout.readline().decode().split()

        wait_for(lambda: read() == ["0", "1"])
        wait_for(lambda: control.closes == control.opens)
        control.gpus, control.open_delay, before = 3, 900_000, control.opens
        assert read() == ["start"]
        wait_for(lambda: control.closes == control.opens > before)  # Nobody came back for it.
        control.open_delay = 0
        wait_for(lambda: read() == ["0", "1", "2"])


def test_turning_it_off_lets_go_of_the_gpus_until_it_is_turned_on(nvml, start_daemon):
    daemon = start_daemon("collectors: {nvidia: {enabled: true}}")

    def holders():
        family = [psutil.Process(daemon.pid), *psutil.Process(daemon.pid).children()]
        return [each for each in family if any(probe.LIBRARY in part.path for part in each.memory_maps())]

    wait_for(lambda: daemon.status()["collectors"]["nvidia"]["state"] == "ok" and nvml.calls(0, "memory"))
    (holder,) = holders()
    original = daemon.config.read_text()
    daemon.config.write_text(original.replace("enabled: true", "enabled: false"))
    os.kill(daemon.pid, signal.SIGHUP)
    wait_for(lambda: not holder.is_running())
    assert holders() == []
    daemon.config.write_text(original)
    os.kill(daemon.pid, signal.SIGHUP)
    wait_for(lambda: nvml.control.opens == 2)


def test_the_probe_looks_where_the_loader_does(library, tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_SYSTEM_FOLDERS", [])
    monkeypatch.setattr(probe, "_LOADER_CACHE", tmp_path / "cache")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{library}")
    probe.probe(None, Roots())
    monkeypatch.delenv("LD_LIBRARY_PATH")
    with pytest.raises(UnavailableError, match="install the driver"):
        probe.probe(None, Roots())
    (tmp_path / "cache").write_bytes(b"\0/opt/driver/libnvidia-ml.so.1\0")
    probe.probe(None, Roots())


@pytest.mark.parametrize(("fault", "reason"), [(HANG, "it hung"), (CRASH, "it crashed with SIGSEGV")])
def test_the_daemon_outlives_the_driver(nvml, start_daemon, fault, reason):
    daemon = start_daemon()
    nvml.control.pids[:] = [os.getpid(), os.getppid()]

    def state():
        return daemon.status()["collectors"]["nvidia"]["state"]

    with Client(daemon.socket) as client:
        client.subscribe(follow=True, per_op=False, events=[], interval=50_000_000)

        client.await_sample("gpu_process_memory_bytes", time.monotonic_ns())
        nvml.fail(1, fault, "energy")
        broken = time.monotonic_ns()
        wait_for(lambda: state() == "failed")
        client.await_sample("host_memory_total_bytes", time.monotonic_ns())
        mended = time.monotonic_ns()
        nvml.fail(1, 0)
        nvml.control.step = 1
        wait_for(lambda: state() == "ok")
        client.await_sample("gpu_temperature_celsius", mended)
        records = client.stop()
    gap = next(gap for gap in of_type(records, "gap") if gap["source"] == "nvidia")
    assert reason in gap["reason"]
    if fault == HANG:  # The others were read while the call was stuck, and not only after it was killed.
        assert sum(broken < each[0] < broken + 3e9 for each in rows(records, "host_memory_total_bytes")) >= 3
    assert rows(records, "gpu_temperature_celsius")[-1][1:] == (1, 61)
    assert {key for _, key, _ in rows(records, "gpu_process_memory_bytes")} == {os.getpid()}
    assert len(psutil.Process(daemon.pid).children()) == 1


@pytest.mark.system
@needs_root
@needs_program("systemd-analyze", "systemd")
def test_under_the_shipped_unit(library):
    with Booted() as machine:
        machine.cli("service", "install")
        inside = machine.path("/run/nvml")
        inside.mkdir()
        (inside / probe.LIBRARY).write_bytes((library / probe.LIBRARY).read_bytes())
        StandIn(inside, inside).control.step = 3
        machine.run(["chmod", "-R", "a+rX", "/run/nvml"])
        with machine.drop_in("Environment=LD_LIBRARY_PATH=/run/nvml NVML_STAND_IN=/run/nvml/nvml-control"):
            machine.systemctl("restart", UNIT)

            def activity():
                return rows(Client(str(machine.path(DEFAULT_SOCKET))).ask("history"), "gpu_sm_activity_ratio")

            assert {each[1:] for each in wait_for(activity)} == {(0, 0.13), (1, 0.13)}


def test_a_private_daemon_has_read_the_gpus_before_a_recording_begins_or_says_that_it_has_not(nvml, folder):
    code = (
        "import sys, time, profiler_daemon as p\nwith p.record() as r: print(time.monotonic_ns())\nr.save(sys.argv[1])"
    )
    began = int(run([sys.executable, "-c", code, folder / "run.msgpack"]).stdout)
    records = load(folder / "run.msgpack")
    was_read = any(each[0] < began for each in rows(records, "gpu_memory_used_bytes"))
    said = {each["name"] for each in of_type(records, "unavailable")}
    was_late = "nvidia.start" in said or any(gap["source"] == "daemon" for gap in of_type(records, "gap"))
    assert was_read or was_late


def test_the_journal_keeps_the_jobs_own_gpu_and_no_other(nvml, start_daemon):
    daemon = start_daemon()

    def devices():
        runs = report_journal(ask_journal(daemon.socket, "7")).runs if ask_journal(daemon.socket) else []
        return {each.owner.name for run in runs for each in run.series if each.name == "gpu_utilization_ratio"}

    code = "import time, profiler_daemon as p; p.attach()\nwhile True: time.sleep(0.02); p.step()"
    with job(daemon, "-c", code, SLURM_JOB_ID="7") as process:
        nvml.control.pids[:] = [process.pid, os.getppid()]
        assert wait_for(devices) == {"GPU 1"}
