"""A capture ends while there is still memory to save it."""

import pytest

from profiler_daemon.client.hook.memory_room import MemoryRoom

MB = 1024  # In /proc's kB.


@pytest.mark.parametrize(
    ("available", "limit", "is_short"),
    [(1500, "max", False), (1300, "max", True), (1500, 2000 << 20, True), (1500, 2500 << 20, False)],
)
def test_growth_is_held_against_the_host_and_the_cgroup(tmp_path, available, limit, is_short):
    files = {
        "self/cgroup": "0::/job\n",
        "self/mountinfo": f"1 1 0:1 / {tmp_path}/cgroup rw - cgroup2 cgroup2 rw\n",
        "self/status": f"RssAnon: {900 * MB} kB\n",
        "meminfo": f"MemAvailable: {available * MB} kB\n",
        "cgroup/job/memory.max": f"{limit}\n",
        "cgroup/job/memory.stat": f"anon {1000 << 20}\nfile {900 << 20}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    room = MemoryRoom(tmp_path)
    assert not room.is_short()
    (tmp_path / "self/status").write_text(f"RssAnon: {1000 * MB} kB\n")
    assert room.is_short() == is_short
