import pytest

from profiler_daemon.collectors.base import Roots, SampleBatch
from profiler_daemon.config.schema import CollectorSettings


@pytest.fixture
def read():
    """One reading by a new collector: its values by name and label values, and why any is absent."""

    def read(collector_class, processes=(), roots=None):
        batch = SampleBatch()
        collector = collector_class(CollectorSettings(), roots or Roots())
        collector.sample(batch, processes)
        collector.close()
        values = {
            " ".join([series.name, *(value for _, value in series.labels)]): value
            for rows in batch.rows.values()
            for series, value in zip(rows.series, rows.values, strict=True)
        }
        return values, batch.unavailable

    return read


@pytest.fixture
def tree(tmp_path):
    """Writes files under fake /proc and /sys roots."""

    def tree(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("ROOT", str(tmp_path)))
        return Roots(tmp_path / "proc", tmp_path / "sys")

    return tree
