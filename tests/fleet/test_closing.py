import signal

from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.fleet import capture, messages
from profiler_daemon.fleet.launch import Launcher


class Stubborn:
    """A session whose agent has answered, and whose launcher ends only when it is killed."""

    ended, began, heard = 3.0, 1.0, 2.0

    def __init__(self):
        self.signals = []

    def end(self, reason, message):
        pass

    def is_running(self):
        return signal.SIGKILL not in self.signals

    def signal(self, number):
        self.signals.append(number)


def test_a_launcher_is_asked_to_end_before_it_is_killed(tmp_path, monkeypatch):
    """A killed srun would leave its step running on the node."""
    monkeypatch.setattr(capture, "_GRACE", 0)
    ask = messages.Ask(None, None, None, 10**9, False, False)
    closing = capture.Capture(Launcher("srun", {}, None), ask, CaptureRequest(), tmp_path, 1, print)
    closing.sessions = [session := Stubborn()]
    closing._close()
    assert session.signals == [signal.SIGTERM, signal.SIGKILL]
