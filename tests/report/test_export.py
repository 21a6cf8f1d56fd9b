"""`export` on a file that is cut short."""

import gzip
from pathlib import Path

import pytest

from profiler_daemon.reports.reading import make_report
from support import cli

RUNS = Path(__file__).with_name("runs")
TRACE, RECORDING = "healthy-lstm-2t-schedule.trace.json.gz", "healthy-cnn-1t-attached.msgpack.gz"


@pytest.mark.parametrize(
    ("name", "is_gzip", "kind"),
    [(TRACE, False, "parquet"), (TRACE, True, "parquet"), (RECORDING, False, "parquet"), (TRACE, False, "xplane")],
)
def test_it_warns_once_of_the_file_that_is_cut_short(tmp_path, name, is_gzip, kind):
    data = (RUNS / name).read_bytes() if is_gzip else gzip.decompress((RUNS / name).read_bytes())
    (tmp_path / "cut").write_bytes(data[: len(data) * 9 // 10])
    done = cli("export", RUNS / name, "./cut", "--format", kind, "-o", "out", cwd=tmp_path)
    (warning,) = done.stderr.splitlines()
    assert "warning: ./cut is cut short" in warning
    assert all((tmp_path / line).is_file() for line in done.stdout.splitlines())
    if kind == "parquet":
        assert any("cut is cut short" in note for note in make_report([tmp_path / "out"]).all_notes())
