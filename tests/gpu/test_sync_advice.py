import pytest

from profiler_daemon.reports.reading import make_report
from support.scenes import Play
from support.traces import op, text_of


@pytest.mark.parametrize(
    ("within", "call", "advice"),
    [
        (None, "cudaDeviceSynchronize", "Drop the call"),
        ("aten::nonzero", "cudaStreamSynchronize", "Use fixed shapes"),
        ("aten::item", "cudaStreamSynchronize", "only every few steps"),
    ],
)
def test_the_advice_fits_the_call_that_waited(tmp_path, within, call, advice):
    play = Play()
    for _ in play.steps(8):
        for _ in range(100):
            play.now += 200
            play.launch(10)
        for _ in range(20):
            play.launch(3000)
        start, play.now = play.now, play.now + 1
        play.synchronize(call)
        play.events += [op(within, start, play.now - start)] if within else []
    (tmp_path / "trace.json").write_bytes(text_of(play.events))
    (finding,) = (each for each in make_report([tmp_path / "trace.json"]).findings if each.cause == "device_sync")
    assert advice in finding.advice
