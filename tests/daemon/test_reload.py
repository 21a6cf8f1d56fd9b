import time

from support import cli
from support.daemons import Client, rows


def test_a_reload_swaps_settings_and_keeps_clients_and_history(daemon):
    with Client(daemon.socket) as client:
        client.subscribe(interval=50_000_000).until("samples")
        daemon.await_history("host_memory_total_bytes")
        before = time.monotonic_ns()
        daemon.reload("collectors: {cgroup: {enabled: false}, host: {interval: 30ms}}")
        after = time.monotonic_ns()
        client.await_sample("host_memory_total_bytes", after)
        client.stop()
    assert daemon.status()["collectors"]["cgroup"]["state"] == "off"
    assert rows(daemon.history(), "host_memory_total_bytes")[0][0] < before
    assert "interval: 30ms" in cli("config", "show", "--socket", daemon.socket).stdout


def test_a_bad_file_leaves_the_old_settings_and_says_why(start_daemon):
    daemon = start_daemon("collectors: {cgroup: {enabled: false}}")
    daemon.reload("collectors: {cgroup: {enabled: true}}\nhistory: {duration: 5}")
    reason = f"{daemon.config}:2: history.duration: 5 needs a unit"
    assert reason in daemon.log
    assert reason in daemon.status()["config_error"]
    assert daemon.status()["collectors"]["cgroup"]["state"] == "off"
    daemon.reload("")
    assert (daemon.status()["config_error"], daemon.status()["collectors"]["cgroup"]["state"]) == (None, "ok")


def test_a_group_that_does_not_exist_is_logged(start_daemon):
    daemon = start_daemon("operators: no-such-group")
    assert 'there is no group "no-such-group"' in daemon.log
    assert 'there is no group "no-such-group"' in cli("config", "check", daemon.config).stderr
