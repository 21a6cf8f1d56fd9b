import tempfile

import pytest
import torch

import profiler_daemon
from profiler_daemon.formats.xplane import space
from support.merged import Trace
from support.xplanes import OURS, Decoded


def cycles(profile, handler, count=1):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=count)
    with profile(schedule=schedule, on_trace_ready=handler) as prof:
        for _ in range(2 * count):
            with torch.profiler.record_function("my range"):
                torch.ones(1 << 20).sum()
            prof.step()


@pytest.mark.parametrize("is_ours", [True, False])
def test_each_cycle_is_a_run(tmp_path, is_ours, shared_daemon, monkeypatch):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", shared_daemon.socket)
    profile = profiler_daemon.profile if is_ours else torch.profiler.profile
    cycles(profile, profiler_daemon.xprof_trace_handler(tmp_path, "w0"), 2)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files] == ["w0.xplane.pb"] * 2
    for found in map(Decoded, files):
        assert len(found.named("my range")) == 1
        assert (OURS in found.names) == is_ours
        assert not [each for each in found.events if each.name.startswith("profiler_daemon::")]


def test_a_failed_conversion_keeps_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(space, "MOST_BYTES", 10)
    with pytest.warns(profiler_daemon.ProfilerWarning, match="2 GB.*kept as"):
        cycles(torch.profiler.profile, profiler_daemon.xprof_trace_handler(tmp_path))
    [kept] = tmp_path.iterdir()
    assert Trace(kept).slices("my range")


def test_a_bad_folder_keeps_the_trace_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.warns(profiler_daemon.ProfilerWarning, match="cannot write.*kept as"):
        cycles(torch.profiler.profile, profiler_daemon.xprof_trace_handler(tmp_path / "file" / "logs"))
    [kept] = tmp_path.glob("*.pt.trace.json")
    assert Trace(kept).slices("my range")
