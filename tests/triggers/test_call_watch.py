"""A watched function is heard, and is otherwise what it was. Finding it by its name."""

import inspect
import pickle
import sys
import types

import pytest
import torch

from profiler_daemon.capture import no_capture
from profiler_daemon.capture.request import CaptureRequest
from profiler_daemon.client.hook import planned
from profiler_daemon.client.hook.call_watch import Listener, watch_function
from profiler_daemon.client.hook.step_lookup import StepLookup
from support import run

CODE = """
import torch

class Base(torch.nn.Module):
    def generate(self): return 1

class Net(Base):
    def forward(self): return 2
    def generate(self): return super().generate()

def predict(a, b=2, *, c=3): return a / b + c

"""


@pytest.fixture
def heard():
    return []


@pytest.fixture
def listener(heard):
    return Listener(lambda _: heard.append("before") or "after", heard.append)


@pytest.fixture
def job(monkeypatch):
    module = types.ModuleType("job")
    module.__file__ = "/home/me/job.py"
    monkeypatch.setitem(sys.modules, "job", module)
    exec(CODE, vars(module))
    return module


def test_a_watched_function_keeps_its_identity_signature_and_errors(job, listener, heard):
    held, saved = job.predict, pickle.dumps(job.predict)
    watch_function(job.predict, listener)
    assert (held(4), held(a=4, b=4, c=0), heard) == (5, 1, ["before", "after"] * 2)
    assert (str(inspect.signature(held)), pickle.dumps(held)) == ("(a, b=2, *, c=3)", saved)
    with pytest.raises(ZeroDivisionError):
        held(1, 0)
    assert heard == ["before", "after"] * 3
    assert pickle.loads(pickle.dumps(listener)) is False


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("predict", "predict(1)"),
        ("job.predict", "predict(1)"),
        ("generate", "Base().generate()"),
        ("Net.generate", "Net().generate()"),
        ("job.Net.generate", "Net().generate()"),
        ("forward", "Net()()"),
        ("Net", "Net()()"),
        ("Base", "Net()()"),
    ],
)
def test_a_name_finds_its_function_and_no_other(job, listener, heard, name, call, monkeypatch):
    lookup = StepLookup(name, listener, listener)
    # The other tests' modules and torch's classes must stay as they are.
    monkeypatch.setattr(lookup, "_own_modules", lambda: [vars(job)])
    monkeypatch.setattr(lookup, "_is_own", {"job": True})
    monkeypatch.setattr(lookup, "_watch_stand_ins", lambda: None)
    monkeypatch.setattr("profiler_daemon.client.hook.step_lookup._subclasses", lambda _: [job.Base, job.Net])
    lookup.look()
    torch.nn.ReLU()(torch.ones(1))
    assert heard == []
    eval(call, vars(job))
    assert heard == ["before", "after"]


@pytest.mark.system
def test_dynamo_and_torchscript_do_not_see_the_watch(tmp_path):
    (tmp_path / "job.py").write_text("""
import torch
from torch.profiler import record_function
from profiler_daemon.client.hook.call_watch import Listener, watch_function, watch_instances

class Inner(torch.nn.Module):
    def forward(self, x):
        with record_function("inner"):
            return double(x)

def double(x, by: int = 2):
    return torch.mul(x, by)

heard, graphs, x = [], [], torch.ones(1)
listener = Listener(heard.append, heard.append)
for each in (double, Inner.forward, record_function.__enter__, record_function.__exit__):
    watch_function(each, listener)
watch_instances(Inner, listener)
model = torch.nn.Sequential(Inner())
compiled = torch.compile(lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
scripted = torch.jit.script(model)
compiled(x)
heard.clear()
print(compiled(x).item(), scripted(x).item(), len(graphs), sum(each[0] is x for each in heard))
""")
    assert run([sys.executable, tmp_path / "job.py"]).stdout == "2.0 2.0 1 0\n"


@pytest.mark.parametrize(
    ("request_", "name", "known", "said"),
    [
        (CaptureRequest(steps=5), None, "", "use --duration 2s, or --step NAME"),
        (CaptureRequest(start_step=0), None, "", "neither called an nn.Module"),
        (CaptureRequest(start_step=3), None, "", "Leave out --skip"),
        (CaptureRequest(), "f", '{"is_found": true}', "no call of it was seen"),
        (CaptureRequest(), "f", '{"is_found": false, "returns_at_once": true}', "generator or a coroutine"),
        (CaptureRequest(), "f", '{"is_found": false, "returns_at_once": false, "names": ["Net"]}', "It has Net."),
    ],
)
def test_no_capture_comes_with_its_remedy(tmp_path, request_, name, known, said):
    (tmp_path / planned.HAS_TORCH).touch()
    (tmp_path / f"{planned.NO_NAMED_STEP}1").write_text(known)
    assert said in no_capture.why(tmp_path, request_, name)
