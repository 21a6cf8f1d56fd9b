"""How `fleet top` judges Prometheus's answers, and what it says of a server that gives none."""

import contextlib
import gzip
import http.server
import random
import threading
import time
import tracemalloc
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from profiler_daemon.cli import main
from profiler_daemon.fleet import prometheus, survey, survey_views
from profiler_daemon.fleet.outliers import compare
from profiler_daemon.fleet.prometheus import Sample, quoted
from support import needs_program, needs_root
from support.prometheus import Network


def fleet(ranks=(), hosts=(), gpus=False, job="7", **more):
    """`ranks` has each one's seconds for a step, which takes one second. Rank N is on the host nN."""
    answers = defaultdict(list, more)
    for rank, parts in enumerate(ranks):
        labels = {"instance": f"n{rank}", "job_id": job, "rank": str(parts.pop("rank", rank))}
        labels |= parts.pop("labels", {})
        for name, value in {"steps": 1, "step_seconds": 1, **parts, **({"busy_gpu": 1} if gpus else {})}.items():
            answers[name].append(Sample(labels, value))
    for index, figures in enumerate(hosts):
        for name, value in {"reporting": 1, "cpu_steal": 0, **figures}.items():
            answers[name].append(Sample({"instance": f"n{index}"}, value))
    return survey.read(answers, 0, "5m")


def flagged(rows):
    return [(row.host, row.figure) for row in rows if row.standing.stands_out]


@pytest.mark.parametrize("peers", [1, 2, 7])
@pytest.mark.parametrize(
    ("slow", "usual", "gpus", "figure"),
    [
        ({"on_cpu": 0.5, "runnable": 0.5}, {"on_cpu": 0.5, "runnable": 0}, False, "runnable"),
        ({"on_cpu": 0.5, "runnable": 0.5}, {"on_cpu": 1, "runnable": 0}, False, "runnable"),  # The peers spin.
        ({"on_cpu": 0.5, "runnable": 0.5}, {"on_cpu": 1, "runnable": 0}, True, "runnable"),
        ({"runnable": 0.5, "throttled": 3}, {"runnable": 0, "throttled": 0}, False, "throttled"),
        ({"on_cpu": 0.6, "data": 0.4}, {"on_cpu": 1, "data": 0}, True, "data"),
        ({"on_cpu": 1, "gc": 0.3}, {"on_cpu": 0.6, "gc": 0}, False, "gc"),
        ({"on_cpu": 1}, {"on_cpu": 0.6}, False, "on_cpu"),
        ({"on_cpu": 0.6}, {"on_cpu": 1}, True, "blocked"),
        ({"on_cpu": 0.15}, {"on_cpu": 0.44}, True, "blocked"),  # Backward runs on another thread.
    ],
)
def test_the_straggler_alone_stands_out(slow, usual, gpus, figure, peers):
    found = fleet([*(dict(usual) for _ in range(peers)), dict(slow)], gpus=gpus)
    assert flagged(found.ranks) == [(f"n{peers}", figure)]
    assert found.ranks[0].host == f"n{peers}"


def test_half_of_a_job_can_be_slow():
    assert flagged(fleet([{"data": each} for each in (0, 0, 0.4, 0.5)]).ranks) == [("n3", "data"), ("n2", "data")]


def test_noise_does_not_stand_out():
    assert flagged(fleet([{"runnable": 0.0001}, {"runnable": 0.05}]).ranks) == []
    noise = random.Random(1)
    found = fleet(hosts=[{"cpu_pressure": noise.gauss(0.4, 0.08)} for _ in range(3000)])
    assert (len(found.hosts), flagged(found.hosts)) == (3000, [])


def test_ranks_that_cannot_be_compared_get_a_note():
    found = fleet([{"data": 0, "rank": 0}, {"data": 0.9, "rank": 0}, {"steps": 0}])
    assert found.ranks == []
    assert ["1 rank ended no step" in found.notes[0], "ranks repeat" in found.notes[1]] == [True, True]


def test_jobs_with_no_id_on_one_host_stay_apart():
    def alone(pid, **more):
        return {"data": 0.9, "rank": "", "labels": {"instance": "n0", "pid": pid}, **more}

    found = fleet([{"data": 0}, {"data": 0.5}, alone("11"), alone("12"), alone("13", steps=0)], job="")
    assert (len(found.ranks), flagged(found.ranks)) == (2, [("n1", "data")])
    assert ["1 rank ended no step" in found.notes[0], "2 processes have no rank" in found.notes[1]] == [True, True]
    found = fleet([{"data": 0}, {"data": 0.5}, alone("11", rank=0)], job="")
    assert found.ranks == [] and "ranks repeat" in found.notes[0]


def test_a_host_is_shown_with_its_figure_and_its_peers():
    found = fleet(hosts=[{"gpu_temperature": each, "io_pressure": 0.01} for each in (61, 88, 60, 62)])
    lines = survey_views.as_text(found, 2).splitlines()
    assert "Hosts: 1 of 4 stands out" in lines and "  and 2 more. See --limit." in lines
    assert "n1 GPU temperature 88 C 61 C 13.5 stands out" in [" ".join(line.split()) for line in lines]
    first = survey_views.as_json(found, None)["hosts"][0]
    assert (first["host"], first["value"], first["peers"], first["figures"]["io_pressure"]["distance"]) == (
        "n1",
        88,
        61,
        0,
    )


def test_missing_hosts_are_found_under_any_scrape_job():
    def samples(job, **values):
        return [Sample({"job": job, "instance": host}, value) for host, value in values.items()]

    found = fleet(
        hosts=[{}],
        known=samples("gpus", n0=1, stopped=1, removed=1, replaced=1) + samples("pods", pod=1),
        targets=samples("gpus", n0=1, stopped=0, never=0, replaced=1) + samples("pods", pod=0, web=1, db=1, cache=0),
    )
    assert found.missing == {
        "never": "down",
        "pod": "down",
        "removed": "gone",
        "replaced": "foreign",
        "stopped": "down",
    }


@given(st.text(min_size=1))
def test_labels_stay_text_on_the_terminal(job):
    text = survey_views.as_text(fleet([{"data": 0}, {"data": 1}, {"steps": 0}], job=job), 10)
    assert text.replace("\n", "").isprintable() and text.count("\n") == 9


@given(st.text())
def test_a_quoted_string_holds_its_text_and_cannot_end_early(text):
    inner = quoted(text)[1:-1]
    assert '"' not in inner and inner.isprintable() and inner.encode().decode("unicode_escape") == text


@given(st.lists(st.floats(0, 1e6), min_size=2, max_size=30), st.floats(1e-3, 1e3))
def test_only_a_minority_well_above_the_rest_stands_out(values, floor):
    far = [each for each in compare(dict(enumerate(values)), floor).values() if each.stands_out]
    assert len(far) <= len(values) / 2
    assert all(each.value - each.peers >= floor * 0.999 for each in far)
    assert compare(dict(enumerate([*values, 1e9])), floor)[len(values)].stands_out


@pytest.mark.parametrize("url", ["ann:secret@host", "file:///etc/hosts", "http://", "http://host:port", "http://a b"])
def test_a_bad_address_is_wrong_usage(url, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fleet", "top", "--prometheus", url])
    assert "secret" not in capsys.readouterr().err


GZIPPED = b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n"


class Mock(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        self.server.headers = self.headers
        if self.server.answer is None:
            self.rfile.read()
        elif callable(self.server.answer):
            with contextlib.suppress(OSError):
                self.server.answer(self.wfile)
        else:
            self.wfile.write(self.server.answer)


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with contextlib.closing(Network()) as network, network.entered():
        server = http.server.HTTPServer(("127.0.0.1", 9090), Mock)
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        server.server_close()


@needs_root
@needs_program("ip", "iproute2")
class TestServers:
    def fail(self, capsys, *words, url="127.0.0.1:9090"):
        assert main(["fleet", "top", "--prometheus", url, *map(str, words)]) == 1
        message = capsys.readouterr().err
        assert message.count("\n") == 1
        return message

    @pytest.mark.parametrize(
        ("answer", "expected"),
        [
            (b"HTTP/1.0 200 OK\r\n\r\n<html>", "does not answer as Prometheus does"),
            (b'HTTP/1.0 200 OK\r\n\r\n{"status": "ok"}', "does not answer as Prometheus does"),
            (b"HTTP/1.0 404 No\r\n\r\n", "does not answer as Prometheus does (HTTP 404)"),
            (b"SSH-2.0\r\n", "does not speak HTTP"),
            (b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n\x1f\x8b", "cannot reach"),
            (b"HTTP/1.0 503 No\r\n\r\n", "not ready"),
            (b"HTTP/1.0 302 Found\r\nLocation: http://127.0.0.1:9090/login\r\n\r\n", "redirects to"),
            (b'HTTP/1.0 422 No\r\n\r\n{"status": "error", "error": "too\\nmany"}', "could not run a query: too\\nmany"),
            (b"", "cannot reach"),
        ],
    )
    def test_a_strange_answer_is_explained(self, mock, capsys, answer, expected):
        mock.answer = answer
        assert expected in self.fail(capsys)
        assert len(mock.asked) == 1

    def test_a_silent_server_times_out(self, mock, capsys):
        mock.answer = None
        assert "did not answer in 0.05 s" in self.fail(capsys, "--timeout", "50ms")

    def test_a_server_that_trickles_times_out(self, mock, capsys):
        def trickle(out):
            out.write(b"HTTP/1.0 200 OK\r\n\r\n")
            while out.write(b" "):
                time.sleep(0.01)

        mock.answer = trickle
        assert "did not answer in 0.2 s" in self.fail(capsys, "--timeout", "200ms")

    def test_a_compressed_answer_is_read(self, mock):
        answer = b'{"status": "success", "data": {"result": [{"metric": {}, "value": [1, "5"]}]}}'
        mock.answer = GZIPPED + gzip.compress(answer)
        assert prometheus.Prometheus("http://127.0.0.1:9090", 30).now() == 5

    def test_the_size_limit_bounds_decompression(self, mock, capsys, monkeypatch):
        monkeypatch.setattr(prometheus, "_MOST_BYTES", 1 << 20)
        mock.answer = GZIPPED + gzip.compress(bytes(1 << 20)) * 200
        tracemalloc.start()
        try:
            assert "its answer does not end" in self.fail(capsys)
            assert tracemalloc.get_traced_memory()[1] < 50 << 20
        finally:
            tracemalloc.stop()

    def test_the_environments_proxy_is_used_with_its_login(self, mock, capsys, monkeypatch):
        mock.answer = b"HTTP/1.0 503 No\r\n\r\n"
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", "ann:a%40b@127.0.0.1:9090")
        assert "not ready" in self.fail(capsys, url="127.0.0.1:9")
        assert mock.asked[0][0].startswith("http://127.0.0.1:9/api/v1/query?")
        assert mock.headers["Proxy-Authorization"] == "Basic YW5uOmFAYg=="
        monkeypatch.setenv("http_proxy", "http://ann:secret@127.0.0.1:port")
        message = self.fail(capsys)
        assert "$http_proxy is not an HTTP address" in message and "secret" not in message

    def test_a_closed_port_is_explained(self, mock, capsys):
        assert "cannot reach http://127.0.0.1:9: Connection refused" in self.fail(capsys, url="127.0.0.1:9")

    def test_a_token_is_sent_and_never_shown(self, mock, capsys, tmp_path, monkeypatch):
        mock.answer = b"HTTP/1.0 401 No\r\n\r\n"
        monkeypatch.setenv("PROFILER_DAEMON_PROMETHEUS_TOKEN", "first")
        assert "refused the credentials" in self.fail(capsys, url="http://127.0.0.1:9090/under/graph?g0.expr=up")
        (tmp_path / "token").write_text("second\n")
        self.fail(capsys, "--token-file", tmp_path / "token")
        (tmp_path / "token").write_text("third\nline")
        assert "third" not in self.fail(capsys, "--token-file", tmp_path / "token")
        assert [(path.partition("?")[0], token) for path, token in mock.asked] == [
            ("/under/api/v1/query", "Bearer first"),
            ("/api/v1/query", "Bearer second"),
        ]
