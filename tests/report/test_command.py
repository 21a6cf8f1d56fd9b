import gzip
import json

import pytest

from profiler_daemon.cli import main
from profiler_daemon.reports.reading import make_report
from support import SHARED, needs_shared
from support.recordings import ON_CPU, RUNNABLE, Builder
from support.scenes import Play, assert_adds_up
from support.traces import Merge, text_of, usual_recording

HOSTILE = "\x1b[2Jmm\n"


@pytest.fixture
def merged(tmp_path):
    play = Play()
    for number in play.steps(10):
        play.op(HOSTILE, 20_000, runnable=30_000 * (number in (4, 5)))
    play.report(tmp_path)
    return play.merged.path


def test_json(merged, capsys):
    assert main(["report", str(merged), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    (finding,) = document["findings"]
    assert (finding["cause"], finding["steps"], finding["ops"]) == ("cpu_contention", [4, 5], [HOSTILE])
    assert finding["extra_us"] == pytest.approx(30_000, abs=1)
    assert [step["step"] for step in document["steps"]] == list(range(1, 11))
    assert all(sum(step["parts_us"].values()) == pytest.approx(step["dur_us"], abs=0.01) for step in document["steps"])


def test_names_cannot_steer_the_terminal(merged, capsys):
    main(["report", str(merged)])
    assert "\\x1b[2Jmm\\n was interrupted" in " ".join(capsys.readouterr().out.split())


def test_a_folder_and_ordinary_variations_read_the_same(merged, tmp_path):
    data, folder = merged.read_bytes(), tmp_path / "copies"
    folder.mkdir()
    (folder / "packed.json.gz").write_bytes(gzip.compress(data))
    (folder / "windows.json").write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    (folder / "sorted.json").write_text(json.dumps(json.loads(data), sort_keys=True, indent=2), "utf-16")
    (folder / "notes.txt").write_text("not a trace")
    (clean,) = make_report([merged]).findings
    assert [(each.message, each.extra_us) for each in make_report([folder]).findings] == [
        (clean.message, clean.extra_us)
    ] * 3


@pytest.mark.parametrize(
    ("content", "words", "complaint"),
    [
        (b"", [], "it is empty"),
        (b"step,loss\n", [], "is not a trace"),
        (usual_recording().packed(), [], "holds no steps. Record a job that has called profiler_daemon.attach()"),
        (usual_recording().packed(), ["--step", "x"], "is a recording, which has no ranges"),
        (text_of(profilerDaemon={"version": 2}), [], "version 2 merged trace"),
        (text_of(profilerDaemon={"lost": 5}), [], "is damaged"),
        (text_of(), ["--html", "FILE"], "would be lost"),
    ],
    ids=range(7),
)
def test_bad_input(tmp_path, capsys, content, words, complaint):
    path = tmp_path / "input"
    path.write_bytes(content)
    assert main(["report", str(path), *(str(path) if word == "FILE" else word for word in words)]) == 1
    assert complaint in capsys.readouterr().err
    assert path.read_bytes() == content


def test_a_trace_without_ops_says_so(tmp_path):
    (tmp_path / "trace").write_bytes(text_of([]))
    assert "no CPU ops" in make_report([tmp_path / "trace"]).all_notes()[0]


REAL = sorted((SHARED / "traces/real").glob("*.gz"))


@needs_shared
@pytest.mark.parametrize("path", REAL + sorted((SHARED / "traces/odd").glob("[!n]*.json")), ids=lambda path: path.name)
def test_an_outside_trace_gets_no_cause_without_data(path):
    report = make_report([path])
    of_kernels = {"host_bound", "device_sync", "device_copy", "device_allocator"} if report.runs[0].device else set()
    assert {finding.cause for finding in report.findings} <= {"dataloader", "communication", "unexplained", *of_kernels}
    assert set(report.runs[0].steps.parts) <= {
        "device",
        "device_queued",
        "collective",
        "dataloader",
        "unmeasured",
        *of_kernels,
    }
    assert any("not merged" in note for note in report.all_notes())
    assert_adds_up(report)


@needs_shared
def test_preemption_behind_a_real_traces_kernels_is_no_finding(tmp_path):
    path = SHARED / "traces/real/v100_resnet50_2021.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    steps = [each for each in events if each["name"].startswith("ProfilerStep#")]
    kernels = sorted((each["ts"], each["dur"]) for each in events if each.get("cat") == "Kernel")
    changes = [change for ts, dur in kernels if dur > 100 for change in ((ts + 1, RUNNABLE), (ts + dur - 1, ON_CPU))]
    pid = steps[0]["pid"]
    recording = Builder(steps[0]["ts"] - 1e5, steps[-1]["ts"] + 1e6, 0).thread(pid, pid).switches(changes, pid)
    merged = Merge(tmp_path, path, recording)
    waited = sum(each["args"].get("runnable_us", 0) for each in merged.ops if each["name"].startswith("ProfilerStep#"))
    assert waited > 0.4 * sum(each["dur"] for each in steps)
    report = make_report([merged.path])
    assert report.runs[0].steps.part("cpu_contention").sum() < 0.001 * waited
    assert not [each for each in report.findings if each.cause.startswith("cpu")]


def test_one_bad_file_does_not_cost_the_others(merged, tmp_path, capsys):
    (tmp_path / "empty.json").touch()
    assert main(["report", str(tmp_path), "--json"]) == 3
    document = json.loads(capsys.readouterr().out)
    assert (len(document["findings"]), "empty.json is not a trace" in document["notes"][0]) == (1, True)
