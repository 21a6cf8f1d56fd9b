"""The manual's Python and YAML examples, and its links."""

import re

import pytest

from profiler_daemon.collectors.base import Roots, Sheet
from profiler_daemon.config import loader
from profiler_daemon.config.schema import Settings
from support import needs_perf, wait_for
from support.jobs import running
from support.manual import PAGES, blocks, name_of, prose
from support.merged import Trace

EXAMPLES = [*blocks("README.md", "python"), *blocks("docs/python.md", "python")]


def test_the_example_of_attach_reports_its_steps(shared_daemon, monkeypatch):
    (code,) = [code for code in EXAMPLES if "attach" in code]
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", shared_daemon.socket)
    with running(f"{code}input()"):
        wait_for(lambda: [job.get("step") for job in shared_daemon.status()["jobs"]] == [3])


@needs_perf
@pytest.mark.filterwarnings("error:profiler-daemon")
@pytest.mark.parametrize("code", [code for code in EXAMPLES if "attach" not in code], ids=lambda _: "")
def test_the_python_examples_write_traces(code, tmp_path, monkeypatch, shared_daemon):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", shared_daemon.socket)
    exec(code, {})
    assert any(Trace(path).summary for path in tmp_path.rglob("*.json*"))


def test_the_example_collector_reads_its_figure():
    names, sheet = {}, Sheet()
    exec(blocks("docs/collectors.md", "python")[0], names)
    names["FilesCollector"](None, Roots()).sample(sheet, [])
    assert sheet.rows[0].values[0] > 0


def test_ten_lines_of_plain_msgpack_subscribe(shared_daemon, monkeypatch):
    code = blocks("docs/protocol.md", "python")[0]
    assert len([line for line in code.splitlines() if line]) <= 10
    monkeypatch.setenv("PROFILER_DAEMON_SOCKET", shared_daemon.socket)
    with running(code) as client:
        assert any("('host_memory_total_bytes', " in line for line in client.stdout)


def test_the_yaml_examples_are_valid(tmp_path):
    examples = [text for page in PAGES for text in blocks(page, "yaml")]
    assert examples
    for text in examples:
        (tmp_path / "a.yaml").write_text(text)
        assert loader.load(tmp_path / "a.yaml") != Settings()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors(page):
    """As GitHub makes them from the headings."""
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall("(?m)^#+ (.*)", prose(page))}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_to_a_section_name_a_heading(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)", page.read_text())
    assert [(file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))] == []
