"""Three daemons and a DDP job in network namespaces, under real Prometheus with the shipped files."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from profiler_daemon.fleet.figures import queries
from profiler_daemon.units import MINUTE
from support import OPTIONAL, ROOT, cli, needs_perf, needs_program, needs_root, run, wait_for
from support.daemons import Daemon
from support.jobs import BUSY, running
from support.nvml import StandIn, build
from support.prometheus import Network, Server, Switch
from support.reporter import attached_job

pytestmark = [
    pytest.mark.system,
    pytest.mark.alone,
    needs_root,
    needs_program("prometheus", "prometheus"),
    needs_program("promtool", "prometheus"),
    needs_program("ip", "iproute2"),
    needs_program("gcc", "gcc"),
]
needs_pressure = pytest.mark.skipif(not os.path.exists("/proc/pressure"), reason=f"{OPTIONAL}needs a kernel with PSI")
HOSTS = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]
NEVER_UP = "10.77.0.1:9"
JOB = 'run "7"} or up{\\é\x1b[31m'
PATIENCE = 90


def start_rank(stack, daemon, rank):
    environment = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": HOSTS[0], "MASTER_PORT": "29500"}
    environment |= {"GLOO_SOCKET_IFNAME": "eth0", "SLURM_JOB_ID": JOB, "PROFILER_DAEMON_SOCKET": daemon.socket}
    command = [sys.executable, ROOT / "tests/support/trainer.py", "attach", "hurry"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, env=os.environ | environment, **pipes))
    stack.callback(process.kill)
    print("whole = train; train = lambda: (spin(0.02), whole())", file=process.stdin, flush=True)
    return process


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Ranks 0 and 1 run on the first two hosts, and rank 1 has a neighbour. The third host has hot GPUs."""
    folder = tmp_path_factory.mktemp("f")
    nvml = StandIn(build(folder), folder)
    nvml.control.reasons = 0x20
    with_gpus = ["env", *(f"{name}={value}" for name, value in nvml.environment.items())]
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(contextlib.closing(Switch()))
        server = Server(switch, folder, [*HOSTS, NEVER_UP])
        stack.callback(server.stop)
        daemons, ranks = [], []
        for index, host in enumerate(HOSTS):
            with stack.enter_context(contextlib.closing(switch.plug(index + 1))).entered():
                config = f'prometheus: {{listen: "{host}:9779"}}'
                wrap = (lambda command: [*with_gpus, *command]) if index == 2 else list
                daemons.append(Daemon(folder, config, name=f"d{index}", wrap=wrap))
                stack.callback(daemons[-1].stop)
                if index < 2:
                    ranks.append(start_rank(stack, daemons[-1], index))
        assert [int(rank.stdout.readline()) for rank in ranks] == [rank.pid for rank in ranks]
        neighbour = stack.enter_context(running(BUSY))
        for pid in (ranks[1].pid, neighbour.pid):
            os.sched_setaffinity(pid, {max(os.sched_getaffinity(0))})
        # The neighbour must outweigh whatever else the machine runs, and that must not hold up rank 0.
        os.setpriority(os.PRIO_PROCESS, ranks[1].pid, os.getpriority(os.PRIO_PROCESS, 0) + 5)
        with contextlib.suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, ranks[0].pid, -15)
        first = int(ranks[1].stdout.readline())
        steps = "profiler_daemon_job_step_seconds_count"
        wait_until(lambda: len(server.query(f"{steps} > {first + 20} and changes({steps}[5m]) > 2")) == 2)
        yield SimpleNamespace(switch=switch, server=server, daemons=daemons, neighbour=neighbour)


def wait_until(condition):
    """Each look costs Prometheus a query, and it has news only once a second."""
    return wait_for(lambda: condition() or time.sleep(0.3), PATIENCE)


def top(network, *words, url=Server.url, **options):
    with network.entered():
        return cli("fleet", "top", "--prometheus", url, *words, env={"no_proxy": "*"}, **options)


def survey(fleet, *words):
    return json.loads(top(fleet.switch, "--json", *words).stdout)


def test_promtool_passes_the_metrics_of_every_daemon(fleet):
    pages = [fleet.server.get(f"http://{host}:9779/metrics") for host in HOSTS]
    assert "job_step_seconds_bucket" in pages[0] and "gpu_throttled" in pages[2]
    for page in pages:
        run(["promtool", "check", "metrics"], input=page)


def test_top_names_the_rank_that_has_a_neighbour(fleet):
    slow, other = survey(fleet)["ranks"]
    assert (slow["job_id"], slow["rank"], slow["host"]) == (JOB, "1", HOSTS[1])
    assert (slow["figure"], slow["stands_out"], other["stands_out"]) == ("runnable", True, False)
    text = top(fleet.switch).stdout
    assert re.search(rf"\\x1b\[31m +1 +{HOSTS[1]} .* waiting for a CPU .* stands out\n", text), text
    assert "\x1b" not in text


def test_a_job_id_stays_text(fleet):
    found = survey(fleet, "--job", JOB)
    assert (found["counts"]["ranks"], {row["host"] for row in found["hosts"]}) == (2, set(HOSTS[:2]))
    for job in ('"} or up{job!="', ".*", "\udcff\n\ufffd"):
        done = top(fleet.switch, "--job", job, check=False)
        assert done.returncode == 1 and "no rank of job" in done.stderr


def test_the_rules_run_and_raise_the_planted_alerts(fleet):
    def alerts():
        return {
            (each["labels"]["alertname"], each["labels"]["instance"]) for each in fleet.server.api("alerts")["alerts"]
        }

    planted = {"StragglingRank": HOSTS[1], "GpuThrottled": HOSTS[2], "Down": NEVER_UP}
    wait_until(lambda: alerts() >= {(f"ProfilerDaemon{name}", host) for name, host in planted.items()})
    for rule in (rule for group in fleet.server.api("rules")["groups"] for rule in group["rules"]):
        assert not rule.get("lastError")
        if rule["type"] == "recording":
            wait_until(lambda rule=rule: fleet.server.query(rule["name"]))


@needs_pressure
def test_each_query_of_top_finds_its_series(fleet):
    wanted = queries(5 * MINUTE, 5 * MINUTE, None)
    del wanted["rdma_errors"]  # No host here has InfiniBand.
    wait_until(lambda: all(map(fleet.server.query, wanted.values())))


@needs_perf
@needs_pressure
def test_every_query_in_the_dashboard_returns_data(fleet):
    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    targets = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 20
    variables = [each for each in dashboard["templating"]["list"] if each["type"] == "query"]
    for variable in variables:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert fleet.server.api(f"label/{label}/values", **{"match[]": series})
    for query in targets:
        for name, value in {"__rate_interval": "1m", **{each["name"]: each["allValue"] for each in variables}}.items():
            query = query.replace(f"${name}", value)
        print(query)
        wait_until(lambda query=query: any(row["value"][1] != "NaN" for row in fleet.server.query(query)))


def test_a_stopped_daemon_shows_as_missing(fleet):
    """It goes last, since the fleet is not mended."""
    fleet.neighbour.kill()

    def missing():
        return {each["host"]: each["state"] for each in survey(fleet)["missing"]}

    wait_until(lambda: missing() == {NEVER_UP: "down"})
    fleet.daemons[2].stop()
    wait_until(lambda: missing() == {NEVER_UP: "down", HOSTS[2]: "down"})
    assert re.search(rf"Not reporting: .*{HOSTS[2]} +down", top(fleet.switch).stdout, re.DOTALL)
    fleet.server.scrape(HOSTS[:2])
    wait_until(lambda: missing() == {HOSTS[2]: "gone"})


def test_jobs_with_no_id_keep_their_own_step_times(tmp_path):
    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    (panel,) = (each for each in dashboard["panels"] if each["title"] == "Step time")
    drawn = [re.sub(r"\$(job_id|instance)", ".*", each["expr"]) for each in panel["targets"]]
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        with network.entered():
            daemon = Daemon(tmp_path, 'prometheus: {listen: "127.0.0.1:9779"}')
        stack.callback(daemon.stop)
        server = Server(network, tmp_path, ["127.0.0.1"])
        stack.callback(server.stop)
        quick, slow = (stack.enter_context(attached_job(daemon)) for _ in range(2))
        for job, seconds in ((quick, 0.01), (slow, 1)):
            job.do(f"import threading; loop = lambda: any((time.sleep({seconds}), step())[0] for _ in range(10**6))")
            job.do("threading.Thread(target=loop, daemon=True).start()")

        def are_apart(query):
            found = {int(row["metric"].get("pid", 0)): float(row["value"][1]) for row in server.query(query)}
            return found.keys() == {quick.pid, slow.pid} and found[quick.pid] < 0.9 < found[slow.pid]

        for query in ("rank:profiler_daemon_job_step_seconds:mean5m", *drawn):
            wait_until(lambda query=query: are_apart(query.replace("$__rate_interval", "1m")))
        notes = json.loads(top(network, "--json").stdout)["notes"]
        assert "Jobs with no id: 2 processes have no rank, and so no peers." in notes


def test_top_reaches_a_prometheus_that_has_tls_and_a_password(tmp_path):
    key, certificate, login = tmp_path / "key.pem", tmp_path / "certificate.pem", tmp_path / "login"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject])
    web = {
        "tls_server_config": {"cert_file": str(certificate), "key_file": str(key)},
        "basic_auth_users": {"ann": "$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW"},  # Of "secret".
    }
    (tmp_path / "web.yml").write_text(json.dumps(web))
    login.write_text("ann:secret\n")
    with contextlib.closing(Network()) as network:
        server = Server(network, tmp_path, [], [f"--web.config.file={tmp_path}/web.yml"])
        try:
            for scheme, words, expected in (
                ("http", [], "wants https://"),
                ("https", [], "is not trusted"),
                ("https", ["--ca-file", certificate], "wants credentials (HTTP 401)"),
                ("https", ["--ca-file", certificate, "--basic-auth-file", login], "has no series of profiler-daemon"),
            ):
                done = top(network, *words, url=f"{scheme}://127.0.0.1:9090", check=False)
                assert done.returncode == 1 and expected in done.stderr
        finally:
            server.stop()
