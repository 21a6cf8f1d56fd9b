"""A merged trace holds what the report needs as data, whatever was drawn."""

import base64
import contextlib
import json
import random
import zlib

import numpy as np
import pytest

from profiler_daemon.errors import ProfilerError
from profiler_daemon.readers import embedded
from profiler_daemon.reports import json_view
from profiler_daemon.reports.reading import make_report
from support.damage import mutate
from support.recordings import RUNNABLE
from support.scenes import Play, found
from support.traces import op


@pytest.fixture
def play(tmp_path):
    """Its thread is preempted so often that the tracks are thinned."""
    play = Play()
    for number in play.steps(30):
        start = play.now
        for _ in range(400 if 17 <= number < 25 else 0):
            play.state(RUNNABLE, play.now + 70, play.now + 100)
            play.now += 100
        play.now += 28_000 * (not 17 <= number < 25)
        play.events.append(op("aten::mm", start, play.now - start))
    play.pauses.append((play.now - 500, play.now - 100))
    play.whole = play.report(tmp_path, play.recording().host_memory(100, 200))
    assert play.merged.summary["state_resolution_ns"]
    return play


def report_of(play, **changes):
    play.merged.path.write_text(json.dumps(play.merged.document | changes))
    return make_report([play.merged.path])


def test_the_report_is_exact_and_needs_nothing_that_was_drawn(play):
    np.testing.assert_allclose(
        play.whole.runs[0].steps.part("cpu_contention"), [0] * 16 + [12_000] * 8 + [0] * 6, atol=0.01
    )
    undrawn = report_of(play, traceEvents=play.merged.ops)
    assert "".join(json_view.pieces(undrawn)) == "".join(json_view.pieces(play.whole))


def test_a_trace_without_the_data_is_read_from_its_tracks(play):
    summary = {key: value for key, value in play.merged.summary.items() if key != "profile"}
    report = report_of(play, profilerDaemon=summary)
    assert found(report) == found(play.whole) == [("cpu_contention", 17, 24, 12)]
    (memory,) = (each for each in report.runs[0].series if each.name == "host_memory_used_bytes")
    assert memory.values.tolist() == [100 * 2**20, 200 * 2**20]


def test_too_many_states_are_kept_as_mixtures(play, tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_MOST_STATES", 3000)
    size = len(play.merged.summary["profile"]["data"])
    report = play.report(tmp_path)
    assert len(play.merged.summary["profile"]["data"]) != size
    assert report.runs[0].steps.part("cpu_contention").sum() == pytest.approx(96_000, rel=1e-4)


def test_damaged_or_newer_data_is_refused_or_read_and_never_crashes(tmp_path):
    play = Play()
    for number in play.steps(6):
        play.pauses.append((play.op("aten::mm", 900, runnable=300 * number, blocked=50, faults=3), play.now - 200))
    play.report(tmp_path, play.recording().host_memory(100, 200))
    summary = play.merged.summary
    with pytest.raises(ProfilerError, match="holds a version 2 profile"):
        report_of(play, profilerDaemon=summary | {"profile": {"version": 2}})
    plain, refused = zlib.decompress(base64.b64decode(summary["profile"]["data"])), 0
    for seed in range(150):
        data = base64.b64encode(zlib.compress(mutate(plain, random.Random(seed)))).decode()
        refused += 1
        with contextlib.suppress(ProfilerError):
            json.loads(
                "".join(
                    json_view.pieces(
                        report_of(play, profilerDaemon=summary | {"profile": {"version": 1, "data": data}})
                    )
                )
            )
            refused -= 1
    assert 0 < refused < 150
