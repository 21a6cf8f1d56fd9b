import os
import time

import pytest

import profiler_daemon
from profiler_daemon import ProfilerError, ProfilerWarning
from profiler_daemon.formats.xplane.space import Space
from support import COMMAND, run, wait_for
from support.recordings import BASE, PID
from support.traces import text_of, usual_recording
from support.xplanes import OURS, Decoded, plant

START = BASE + 1_000_000_123
UNKNOWN_FIELD = b"\xfa\x01\x03new"


def profile(folder, *devices, start=START, pid=PID, length=200_000_000):
    space = Space("profile")
    host = space.plane("/host:CPU")
    host.set_stats({"process_id": pid} if pid else {})
    host.add(host.line(0, "python"), "work", 0, 10**9, {})
    for plane in map(space.plane, devices):
        plane.add(plane.line(0, "XLA Ops", 1), "fusion", 0, 10**6, {"flops": 5})
    space.plane("Task Environment").set_stats({"profile_start_time": start, "profile_stop_time": start + length})
    (folder / "in").write_bytes(b"".join(space.finish()) + UNKNOWN_FIELD)
    return folder / "in"


def merged(folder, path, recording=None):
    saved = (recording or usual_recording()).save(folder / "run.msgpack")
    profiler_daemon.merge(path, saved, folder / "node.xplane.pb")
    return Decoded(folder / "node.xplane.pb")


@pytest.mark.parametrize("pid", [PID, None])
def test_tracks_land_on_the_profiles_clock_and_all_else_stays(tmp_path, pid):
    path = profile(tmp_path, pid=pid)
    found = merged(tmp_path, path)
    [blocked] = found.named("Blocked")
    assert (blocked.plane, blocked.start) == (OURS, BASE + 1_010_000_000)
    assert found.named("Host: Memory used (MiB)")
    assert found.named("page-faults (per s)")
    assert [each for each in found.events if each.plane != OURS] == Decoded(path).events
    assert found.names == [*Decoded(path).names, OURS]
    assert UNKNOWN_FIELD in (tmp_path / "node.xplane.pb").read_bytes()


@pytest.mark.parametrize(("kind", "index", "plane"), [("tpu", 1, "/device:TPU:1"), ("gpu", 5, "/device:GPU:0")])
def test_device_counters_join_the_plane_that_is_there(tmp_path, kind, index, plane):
    found = merged(tmp_path, profile(tmp_path, plane), plant(usual_recording(), kind, index, 0.37))
    assert found.names == ["/host:CPU", plane, "Task Environment", OURS]
    assert set(found.rows("Busy (%)")) == {(plane, 37)}
    assert found.stats[plane]["device_id"] == int(plane[-1])
    assert [each.stats for each in found.named("fusion")] == [{"flops": 5}]
    assert len({line.id for line in found.space.planes[1].lines}) == 3


def test_only_the_outputs_caches_are_removed(tmp_path):
    for name in ("node.SSTABLE", "node.trie.SSTABLE", "other.SSTABLE"):
        (tmp_path / name).touch()
    merged(tmp_path, profile(tmp_path))
    assert [path.name for path in tmp_path.glob("*.SSTABLE")] == ["other.SSTABLE"]


def test_another_process_gets_the_hosts_tracks(tmp_path):
    with pytest.warns(ProfilerWarning, match="pid 77"):
        found = merged(tmp_path, profile(tmp_path, pid=77))
    assert {each.name for each in found.events if each.plane == OURS} == {"Host: Memory used (MiB)"}


def test_no_overlap_names_both_spans(tmp_path):
    with pytest.raises(ProfilerError, match=r"do not overlap\. \S+/in covers 20.* to .*run\.msgpack covers 20.* to "):
        merged(tmp_path, profile(tmp_path, start=START + 10**12))
    assert not (tmp_path / "node.xplane.pb").exists()


def test_a_merged_cut_or_clockless_profile_is_refused(tmp_path):
    merged(tmp_path, path := profile(tmp_path))
    with pytest.raises(ProfilerError, match="merged already"):
        merged(tmp_path, tmp_path / "node.xplane.pb")
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ProfilerError, match="damaged or cut"):
        merged(tmp_path, path)
    with pytest.raises(ProfilerError, match="no profile_start_time"):
        merged(tmp_path, profile(tmp_path, start=0))


def test_json_that_opens_like_a_profile_is_json(tmp_path):
    (tmp_path / "trace").write_bytes(b"\n" + text_of())
    profiler_daemon.merge(tmp_path / "trace", usual_recording().save(tmp_path / "run"), tmp_path / "out")
    assert b'"profilerDaemon"' in (tmp_path / "out").read_bytes()


def test_the_command_reads_a_profile_from_a_pipe(tmp_path):
    command = [*COMMAND, "merge", "/dev/stdin", usual_recording().save(tmp_path / "run"), "-o", tmp_path / "out"]
    run(["sh", "-c", 'cat "$0" | "$@"', profile(tmp_path), *command])
    assert Decoded(tmp_path / "out").named("Blocked")


@pytest.mark.filterwarnings("ignore::profiler_daemon.ProfilerWarning")
def test_history_and_a_live_recording_merge_too(tmp_path, start_daemon, monkeypatch):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", start_daemon("collectors: {host: {interval: 100ms}}").socket)
    with profiler_daemon.record(perf_events=["page-faults"]) as recording:
        start = time.time_ns()
        time.sleep(0.5)
    path = profile(tmp_path, start=start, pid=os.getpid(), length=time.time_ns() - start)

    def has_host_tracks(source):
        profiler_daemon.merge(path, source, tmp_path / "out")
        return any(each.name.startswith("Host: ") for each in Decoded(tmp_path / "out").events)

    assert has_host_tracks(recording)
    assert wait_for(lambda: has_host_tracks(None))
