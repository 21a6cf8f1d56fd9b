"""Kineto tells nobody that it has written its trace, so a capture must look for the file while the daemon is silent."""

import contextlib
import os
from types import SimpleNamespace

from profiler_daemon.capture.fetch import Fetch
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.client.connection import QuietDaemonError


def test_the_file_is_looked_for_many_times_a_second_and_then_the_daemon_is_stopped(tmp_path):
    target = {"pid": 7, "local_pid": 7, "rank": None, "kind": "stock", "uid": os.geteuid()}
    fetch, waits, sent = Fetch("", target, CaptureRequest(), tmp_path, False, lambda _: None), [], []

    def receive(patience):
        if not fetch.stock_path:
            return {"type": "capture", "state": "delivered", "path": "/tmp/trace.json"}
        if sent:
            return {"type": "end", "reason": "stopped"}
        waits.append(patience)
        if len(waits) == 3:
            (tmp_path / "trace.json").write_text("{}")
        raise QuietDaemonError

    with contextlib.ExitStack() as fetch._stack:
        fetch._job_folder = fetch._keep(os.open(tmp_path, os.O_PATH))
        assert fetch._listen(SimpleNamespace(receive=receive, send=sent.append)) == "stopped"
    assert (len(waits), max(waits) <= 0.1, sent) == (3, True, [{"type": "stop"}])
    assert not (tmp_path / "trace.json").exists()
