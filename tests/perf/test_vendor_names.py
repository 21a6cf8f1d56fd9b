"""Vendors' names through the real libpfm4, which can be told to act as if on another CPU."""

import ctypes.util
import json
import platform
import sys

import pytest
from perf.harness import fake_sys

from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf import access, libpfm
from profiler_daemon.collectors.perf.encoding import encode
from profiler_daemon.events import parse_event, parse_events
from support import OPTIONAL, run

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{OPTIONAL}these are x86 events")
needs_libpfm = pytest.mark.skipif(not ctypes.util.find_library("pfm"), reason="needs the package libpfm4")
CORE = {"cpu/type": 4, "cpu/format/event": "config:0-7", "cpu/format/any": "config:21"}
HYBRID = {"cpu_core/type": 4, "cpu_core/cpus": "0-3", "cpu_atom/type": 10, "cpu_atom/cpus": "4-7"}
SKYLAKE = {"LIBPFM_FORCE_PMU": "skx"}
# The library reads its environment once, so each CPU takes a process.
ENCODE = """
import json, pathlib, sys
from profiler_daemon.collectors.base import UnavailableError
from profiler_daemon.collectors.perf.encoding import encode
from profiler_daemon.events import parse_event

def outcome(name):
    try:
        [found] = encode(parse_event(name), pathlib.Path(sys.argv[1]))
    except UnavailableError as error:
        return str(error)
    return [found.pmu, found.attr.type, found.attr.config, found.attr.flags, found.per_thread]

print(json.dumps({name: outcome(name) for name in sys.argv[2:]}))
"""


def machine(root, pmus=CORE):
    return fake_sys(root, {f"bus/event_source/devices/{name}": text for name, text in pmus.items()})


def encoded(root, names, env):
    return json.loads(run([sys.executable, "-c", ENCODE, root, *names], env=env).stdout)


@needs_x86
@needs_libpfm
def test_each_spelling_gives_intels_code(tmp_path):
    expected = {
        "LONGEST_LAT_CACHE:MISS": ["cpu", 4, 0x412E, 0, True],
        "longest_lat_cache.miss": ["cpu", 4, 0x412E, 0, True],
        "skx::LONGEST_LAT_CACHE:MISS:u": ["cpu", 4, 0x412E, 32 | 64, True],
        "longest_lat_cache.reference:k": ["cpu", 4, 0x4F2E, 16 | 64, True],
        "LONGEST_LAT_CACHE:MISS:c=2": ["cpu", 4, 0x200412E, 0, True],
        "LONGEST_LAT_CACHE:MISS:t=1": ["cpu", 4, 0x20412E, 0, False],
    }
    assert encoded(machine(tmp_path), expected, SKYLAKE) == expected


@needs_x86
@needs_libpfm
def test_a_mistake_gets_its_remedy(tmp_path):
    expected = {
        "LONGEST_LAT_CASHE:MISS": 'Did you mean "LONGEST_LAT_CACHE:MISS"',
        "LONGEST_LAT_CACHE:MIS": "takes the unit masks MISS, REFERENCE",
        "LONGEST_LAT_CACHE:u=1:MISS": "End the name with :u or :k",
        "NO_SUCH.EVENT": "no event of that name",
        "spr::EXE:AMX_BUSY": "This machine's cores are: skx",
    }
    found = encoded(machine(tmp_path), expected, SKYLAKE)
    assert {name: found[name] for name, said in expected.items() if said not in found[name]} == {}


@needs_x86
@needs_libpfm
def test_a_model_can_be_named_but_not_the_librarys_own_perf_pmu(tmp_path):
    found = encoded(machine(tmp_path), ["spr::EXE:AMX_BUSY", "perf::CPU-CLOCK"], {"LIBPFM_ENCODE_INACTIVE": 1})
    assert found["spr::EXE:AMX_BUSY"][:3] == ["cpu", 4, 0x2B7]
    assert "an event of the kernel's" in found["perf::CPU-CLOCK"]


@needs_x86
@needs_libpfm
def test_hybrid_cores_need_the_kind_named(tmp_path):
    names = ["LONGEST_LAT_CACHE:MISS", "skx::LONGEST_LAT_CACHE:MISS"]
    plain, named = encoded(machine(tmp_path, HYBRID), names, SKYLAKE).values()
    assert "several kinds of core" in plain
    assert named[:3] == ["cpu_core", 4, 0x412E]


def test_without_the_library_the_reason_has_the_install_line(tmp_path, monkeypatch):
    monkeypatch.setattr(libpfm, "LIBRARY", "libpfm-absent.so")
    libpfm._load.cache_clear()
    with pytest.raises(UnavailableError, match="apt install libpfm4"):
        encode(parse_event("LONGEST_LAT_CACHE:MISS"), machine(tmp_path))


def test_other_names_load_nothing(tmp_path):
    code = (
        f"{ENCODE}\nprint([name for name in sys.modules if name.endswith(('libpfm', 'tracepoints', 'deferred_close'))])"
    )
    done = run([sys.executable, "-c", code, machine(tmp_path), "cycles", "page-faults", "cpu/event=1/"])
    assert done.stdout.splitlines()[-1] == "[]"


@needs_x86
def test_no_thread_may_count_its_sibling_hyperthread(tmp_path):
    wanted = parse_events("r20003c,cpu/event=0x3c,any/,cpu/config=0x20003c/u")
    found, reasons = access.usable(wanted, machine(tmp_path), per_thread=True)
    assert found == []
    assert ["both hyperthreads" in reason for reason in reasons.values()] == [True] * 3
