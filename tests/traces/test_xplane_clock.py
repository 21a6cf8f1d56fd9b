import profiler_daemon
from profiler_daemon.formats.xplane.space import Space
from support.recordings import BASE, PID, Builder
from support.xplanes import Decoded


def test_merged_tracks_begin_with_the_profile_and_keep_their_times(tmp_path):
    space, start = Space("profile"), BASE + 1_000_000_123
    space.plane("/host:CPU").set_stats({"process_id": PID})
    space.plane("Task Environment").set_stats({"profile_start_time": start, "profile_stop_time": start + 200_000_000})
    (tmp_path / "in").write_bytes(b"".join(space.finish()))
    recording = Builder().thread().host_memory(100, 200).pauses((1_050_000, 1_060_000)).save(tmp_path / "recording")
    profiler_daemon.merge(tmp_path / "in", recording, tmp_path / "out")
    merged = Decoded(tmp_path / "out")
    assert [each.start for each in merged.named("Python GC")] == [BASE + 1_050_000_000]
    assert 0 <= min(each.start for each in merged.events) - start < 100  # Nanoseconds.
