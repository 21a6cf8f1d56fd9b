import contextlib
import gzip
import socket
from pathlib import Path

import psutil
import pytest

from profiler_daemon.daemon.metrics.port import MAX_CONNECTIONS
from support import OPTIONAL, cli, free_port, wait_for


def ports(daemon):
    return [each.laddr.port for each in psutil.Process(daemon.pid).net_connections() if each.status == "LISTEN"]


def test_a_reload_turns_it_on_moves_it_and_turns_it_off(start_daemon):
    daemon = start_daemon()
    assert (ports(daemon), daemon.status()["prometheus"]["state"]) == ([], "off")
    assert "/_ssl." not in Path(f"/proc/{daemon.pid}/maps").read_text()  # prometheus-client would bring it.
    for _ in range(2):
        port = free_port()
        daemon.reload(f"prometheus: {{listen: 'localhost:{port}'}}")
        assert ports(daemon) == [port]
    assert f"ok: /metrics on 127.0.0.1:{port}" in cli("status", "--socket", daemon.socket).stdout
    daemon.reload("")
    assert (ports(daemon), daemon.status()["prometheus"]["state"]) == ([], "off")


def test_a_port_in_use_is_reported_and_tried_again(start_daemon):
    with socket.create_server(("127.0.0.1", port := free_port())):
        daemon = start_daemon(f"prometheus: {{listen: '127.0.0.1:{port}'}}")
        found = daemon.status()["prometheus"]
        assert found["state"] == "failed"
        assert f"127.0.0.1:{port}: Address already in use. Free it" in found["reason"]
    wait_for(lambda: daemon.status()["prometheus"]["state"] == "ok")
    assert (daemon.log.count("cannot listen"), ports(daemon)) == (1, [port])


@pytest.mark.skipif(not Path("/proc/net/if_inet6").exists(), reason=f"{OPTIONAL}this kernel has no IPv6")
def test_ipv6(serve):
    if " lo\n" not in Path("/proc/net/if_inet6").read_text():
        pytest.skip(f"{OPTIONAL}loopback has no IPv6 address")
    served = serve()
    served.daemon.reload(f"prometheus: {{listen: '[::1]:{served.port}'}}")
    assert served.ask(host="::1")[0].status == 200


def test_it_answers_only_get_and_head_of_metrics(serve):
    served = serve()
    response, body = served.ask(path="/metrics?a=b", headers={"Accept-Encoding": "gzip"})
    assert response.headers["Content-Encoding"] == "gzip"
    assert b"profiler_daemon_build_info" in gzip.decompress(body)
    assert b"build_info" in served.ask(headers={"Accept-Encoding": "gzip;q=0"})[1]
    assert [served.ask(method, body=b"x" * 100)[0].status for method in ("POST", "PUT", "DELETE")] == [405] * 3
    assert [served.ask(path=path)[0].status for path in ("/", "/metrics/x", "/-/reload")] == [404] * 3
    answers = {b"HEAD /metrics HTTP/1.0\r\n\r\n": b"200", b"\xff\x00\n\n": b"400", b"GET /" + b"a" * 20_000: b"400"}
    for request, code in answers.items():
        with socket.create_connection(("127.0.0.1", served.port), 20) as sock, sock.makefile("rb") as file:
            sock.sendall(request)
            answer = file.read()
        assert answer.split()[1] == code
        assert answer.endswith(b"\r\n\r\n") == request.startswith(b"HEAD")


def test_idle_and_slow_scrapers_hold_up_nobody_and_are_bounded(serve):
    served = serve("collectors: {host: {interval: 20ms}}")
    before = wait_for(lambda: served.value("host_page_faults_total"))
    process = psutil.Process(served.daemon.pid)
    with contextlib.ExitStack() as stack:
        for index in range(3 * MAX_CONNECTIONS):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", served.port), 20))
            sock.sendall((b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n")[index % 3])
        wait_for(lambda: served.value("host_page_faults_total") > before)
        assert len(process.net_connections()) <= MAX_CONNECTIONS + 1
        assert process.num_threads() < 20
    wait_for(lambda: len(process.net_connections()) == 1)
