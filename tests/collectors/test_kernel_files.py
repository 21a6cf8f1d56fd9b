"""Copies of a collector's files read as the files did."""

import os

import pytest

from profiler_daemon.collectors.base import SampleBatch
from profiler_daemon.collectors.cgroup import CgroupCollector
from profiler_daemon.collectors.kernel_files import KernelFiles
from profiler_daemon.collectors.processes import Process
from profiler_daemon.config.schema import CollectorSettings

HOUR = 3600 * 10**9


def test_each_copy_gives_its_own_values(tree, tmp_path):
    roots = tree(
        {
            "proc/self/mountinfo": "30 24 0:26 / ROOT/cgroup rw - cgroup2 cgroup2 rw\n",
            "proc/7/cgroup": "0::/job\n",
            "cgroup/job/memory.max": "900\n",
            "cgroup/job/memory.current": "1\n",
        }
    )
    collector = CgroupCollector(CollectorSettings(), roots)

    def sample():
        collector.sample(batch := SampleBatch(), [Process(7, 0, 0)])
        return list(batch.rows[7].values)

    assert sample() == [900, 1]
    for used in (2, 3):
        (tmp_path / "cgroup/job/memory.current").write_text(str(used))
        collector.files.copy(0)
    tree({"cgroup/job/memory.current": "4", "cgroup/job/memory.max": "800"})
    with collector.files.reading(0) as times:
        assert [sample() for _ in times] == [[900, 2], [900, 3]]
        assert sample() == [800, 4]


def test_an_error_is_kept_and_files_are_closed_at_the_next_reading(tmp_path):
    files = KernelFiles()
    (tmp_path / "file").write_text("text")
    files.read(f"{tmp_path}/file")
    with pytest.raises(IsADirectoryError):
        files.read(str(tmp_path))
    files.copy(0)
    (fd,) = files._open.values()
    with files.reading(0) as times:
        next(times)
        assert files.read(f"{tmp_path}/file") == b"text"
        with pytest.raises(IsADirectoryError):
            files.read(str(tmp_path))
        assert not list(times)
    assert os.path.realpath(f"/proc/self/fd/{fd}") != f"{tmp_path}/file"


def test_a_copy_too_near_a_reading_is_left_out():
    files = KernelFiles()
    files.read("/proc/uptime")
    files.copy(0)
    with files.reading(HOUR) as times:
        assert not list(times)
