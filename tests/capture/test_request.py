import subprocess
import sys

import msgspec
import pytest

from profiler_daemon.capture.request import DURATION, STEPS, TIMEOUT, CaptureRequest
from profiler_daemon.daemon.requests import Trace


@pytest.mark.parametrize(("key", "bounds"), [("duration", DURATION), ("timeout", TIMEOUT), ("steps", STEPS)])
def test_the_daemon_holds_a_request_to_the_shared_bounds(key, bounds):
    def decoded(value):
        return msgspec.convert(CaptureRequest(**{key: value}).record() | {"type": "trace"}, Trace)

    assert [getattr(decoded(value), key) for value in bounds] == list(bounds)
    for value in (bounds.least - 1, bounds.most + 1):
        with pytest.raises(msgspec.ValidationError, match=key):
            decoded(value)


def test_a_record_has_the_keys_that_version_1s_agent_and_hook_read_and_no_unset_one():
    request = CaptureRequest(start_step=0)
    assert request.record().keys() == {"duration", "timeout", "activities", "options", "start_step", "stack_rate"}
    assert CaptureRequest.from_record(request.record() | {"events": None, "of a later version": 1}) == request


def test_the_request_loads_neither_numpy_nor_the_client():
    code = "import sys, profiler_daemon.capture.request; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "profiler_daemon.client"} & set(loaded)
