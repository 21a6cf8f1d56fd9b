"""Jobs under torch.compile."""

import time

import pytest
import torch

import profiler_daemon
from profiler_daemon.reports.reading import make_report


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", str(tmp_path / "none.sock"))
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())

    def report(step):
        with profiler_daemon.profile() as prof:
            for number in range(12):
                step(model, optimizer, number)
        prof.export_chrome_trace(tmp_path / "trace.json")
        return make_report([tmp_path / "trace.json"])

    yield report
    torch.compiler.reset()


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_compiled_optimizer_still_has_steps(trained, clears_first):
    update = torch.compile(lambda optimizer: optimizer.step(), backend="eager")

    def step(model, optimizer, _):
        if clears_first:
            optimizer.zero_grad()
        model(torch.ones(8)).sum().backward()
        update(optimizer)
        if not clears_first:
            optimizer.zero_grad()

    (run,) = trained(step).runs
    assert "zero_grad" in run.step_source
    assert len(run.steps) == 12


def test_a_recompilation_is_named(trained):
    def slowly(graph, _):
        time.sleep(0.2)
        return graph

    loss = torch.compile(lambda output: output.square().sum(), backend=slowly)

    def step(model, optimizer, number):
        loss(model(torch.ones(4 if number < 7 else 5, 8))).backward()
        optimizer.step()

    findings = trained(step).findings
    assert [list(each.steps) for each in findings if each.cause == "torch_compile"] == [[7]]
    assert "more_work" not in [each.cause for each in findings]
