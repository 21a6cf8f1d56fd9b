"""The chart on a real cluster. The tests share one installation, and the last three change it."""

import copy
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.ebpf import needs_ebpf
from support.kubernetes import NODE, PYTHON, SOCKET_FOLDER, pod
from support.merged import Trace

pytestmark = [*needs_ebpf, pytest.mark.timeout(400)]

HOME, TEAM = "profiling", "ml"  # The daemon's namespace, and the jobs'.
DAEMON = "daemonset/profiler-daemon"
VALUES = {"metrics": {"enabled": True}, "config": {"history": {"duration": "7m"}}}
LIMITED = "0.limited--1.5"  # As odd as a pod's name can be.

# A first capture would import torch._inductor, which takes seconds. In a real job the optimizer has done that.
TRAINER = """
import torch._inductor.config, profiler_daemon
profiler_daemon.attach()
weights = torch.ones(512, 512)
while True:
    for _ in range(40):
        weights @ weights
    profiler_daemon.step()
"""
RANK = """
import os, sys, time
os.environ["RANK"] = rank = os.environ["JOB_COMPLETION_INDEX"]
import torch._inductor.config, profiler_daemon
profiler_daemon.attach()
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=int(rank), world_size=2)
gradients = torch.zeros(1000)
while True:
    gradients.add_(1)
    time.sleep(0.3 if rank == "1" else 0.01)
    torch.distributed.all_reduce(gradients.zero_())
    profiler_daemon.step()
"""
STOCK = """
import time, torch
print("imported", flush=True)
while True:
    torch.ones(8).sum()
    time.sleep(0.02)
"""
HOG = """
import os, sys, time, profiler_daemon
profiler_daemon.attach()
while not os.path.exists(f"{sys.argv[1]}/grow"):
    time.sleep(0.1)
    profiler_daemon.step()
held = [b"x" * 2**20 for _ in range(1024)]
"""


def indexed_job(name, template):
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
    metadata = {"name": name, "namespace": TEAM}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"template": template}}


def in_daemon(cluster, *words, target=DAEMON, **options):
    return cluster.kubectl("exec", "--namespace", HOME, target, "--", "profiler-daemon", *words, **options).stdout


def flat(text):
    return " ".join(text.split())


def daemon_pod(cluster):
    (found,) = cluster.get("pods", "--namespace", HOME, "--field-selector=status.phase=Running")["items"]
    return found


def named_jobs(cluster):
    return [job for job in json.loads(cluster.cli("status", "--json").stdout)["jobs"] if "pod" in job]


def stepping(cluster):
    """The attached jobs that have made steps, by their pods' names."""
    return {job["pod"]["name"]: job for job in named_jobs(cluster) if (job.get("step") or 0) > 2}


def journal(cluster):
    """Each job by the name of its first pod."""
    return {job["pods"][0]["name"]: job for job in json.loads(in_daemon(cluster, "jobs", "--json"))["jobs"]}


@pytest.fixture(scope="module")
def shared():
    path = Path(tempfile.mkdtemp(prefix="pd-"))
    path.chmod(0o1777)
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="module")
def jobs(cluster, shared):
    """They start before the daemon does, as on a cluster that is in use."""
    cluster.add_namespace(TEAM)
    rank = pod("", [PYTHON, "-c", RANK, shared], uid=1001, shared=shared, env={"GLOO_SOCKET_IFNAME": "eth0"})
    little_cpu = {"limits": {"cpu": "400m"}}
    little_memory = {"limits": {"memory": "200Mi"}, "requests": {"cpu": "100m"}}
    cluster.apply(
        pod(LIMITED, [PYTHON, "-c", TRAINER], namespace=TEAM, resources=little_cpu),
        indexed_job("train", {"spec": rank["spec"]}),
        pod("hog", [PYTHON, "-c", HOG, shared], namespace=TEAM, uid=0, shared=shared, resources=little_memory),
        pod("stranger", ["sleep", "inf"], namespace=TEAM, uid=0),
    )
    try:
        cluster.install_chart(HOME, **VALUES)
        yield cluster.wait_for(lambda: len(found := stepping(cluster)) == 4 and found)
    finally:
        cluster.kubectl("delete", "jobs,pods", "--all", "--namespace", TEAM)
        cluster.run(["helm", "uninstall", "profiler-daemon", "--namespace", HOME, "--ignore-not-found"])
        cluster.kubectl("delete", "pods", "--all", "--namespace", HOME)


@pytest.fixture(scope="module")
def ranks(jobs):
    return sorted(name for name in jobs if name.startswith("train-"))


def test_the_daemon_has_two_capabilities_and_lacks_nothing(cluster, jobs):
    status = json.loads(in_daemon(cluster, "status", "--json"))
    assert (status["host"], status["setup"], status["kineto"]["state"]) == (NODE, [], "off")
    assert status["history"]["duration_ns"] == 7 * 60 * 10**9
    assert {status["collectors"][name]["state"] for name in ("perf", "host", "process", "cgroup")} == {"ok"}
    facts = flat(cluster.run(["cat", f"/proc/{status['pid']}/status"]).stdout)
    assert f"CapEff: {1 << 38 | 1 << 39:016x}" in facts and "NoNewPrivs: 1 Seccomp: 2" in facts


def test_pods_are_named_and_the_ranks_of_a_job_share_its_id(cluster, jobs, ranks):
    assert jobs[LIMITED]["pod"] == {"namespace": TEAM, "name": LIMITED, "container": "main", "node": NODE}
    assert [(jobs[name]["rank"], jobs[name]["job_ids"][0]) for name in ranks] == [(0, "ml/train"), (1, "ml/train")]
    for words in (["status"], ["top", "--once"], ["jobs"]):
        shown = in_daemon(cluster, *words)
        assert f"ml/{LIMITED}" in shown and NODE in shown, shown
    train = journal(cluster)[ranks[0]]
    assert (train["job"], [each["name"] for each in train["pods"]]) == ("ml/train", ranks)


def test_metrics_name_pods_and_keep_what_the_rules_group_by(cluster, jobs, ranks):
    daemon = daemon_pod(cluster)
    page = cluster.run(["busybox", "wget", "-qO-", f"http://{daemon['status']['podIP']}:9779/metrics"]).stdout
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    found = {each.labels["pod"]: each.labels for each in samples if each.name.endswith("job_step_seconds_count")}
    place = {"namespace": TEAM, "container": "main", "node": NODE}
    assert found == {
        **{name: place | {"pod": name, "job_id": "ml/train", "rank": str(rank)} for rank, name in enumerate(ranks)},
        **{name: place | {"pod": name, "pid": str(jobs[name]["pid"])} for name in (LIMITED, "hog")},
    }
    assert "uplink" in {each.labels["device"] for each in samples if "host_network" in each.name}  # The node's.


def test_an_unrelated_root_pod_sees_none_of_them(cluster, jobs):
    def ask(*words):
        return cluster.kubectl("exec", "-n", TEAM, "stranger", "--", "profiler-daemon", *words, check=False)

    cluster.wait_until_running("stranger", TEAM)
    status = json.loads(ask("status", "--json").stdout)
    assert status["jobs"] == [] and {each["pod"]["name"] for each in status["busy"]} <= {"stranger"}
    assert json.loads(ask("jobs", "--json").stdout) == {"jobs": []}
    for words in (["trace", "--all", "-o", "/tmp/traces"], ["report", "--job", "ml/train"]):
        done = ask(*words)
        assert done.returncode and "train-" not in done.stdout + done.stderr and not done.stdout, done


def test_a_pod_with_a_cpu_limit_is_captured_through_kubectl(cluster, jobs, tmp_path):
    cluster.cli("trace", "--pod", f"ml/{LIMITED}", "--steps", 10, "--timeout", "2m", "--no-report", "-o", tmp_path)
    (path,) = tmp_path.glob("*.pt.trace.json")
    assert Trace(path).summary["pod"] == jobs[LIMITED]["pod"]
    report = flat(cluster.cli("report", path).stdout)
    assert f"resources.limits.cpu of pod ml/{LIMITED}, container main, which is 400m" in report, report


def test_two_ranks_in_two_pods_give_one_report_with_the_straggler(cluster, ranks, tmp_path):
    chosen = ["--pods", "job-name=train", "--namespace", TEAM]
    cluster.cli("fleet", "trace", *chosen, "--steps", 8, "--timeout", "2m", "--no-report", "-o", tmp_path)
    findings = json.loads(cluster.cli("report", tmp_path, "--json").stdout)["findings"]
    assert [each["rank"] for each in findings if each["cause"] == "straggler"][:1] == [1], findings
    assert f"ml/{ranks[1]}" in cluster.cli("report", tmp_path).stdout


def test_an_operator_captures_all_jobs_whatever_their_uids(cluster, jobs):
    done = in_daemon(
        cluster, "trace", "--all", "--steps", 2, "--timeout", "2m", "--json", "-o", "/tmp/all", check=False
    )
    captured = {each["pid"] for each in json.loads(done)["targets"] if each["file"]}
    assert captured >= {job["pid"] for name, job in jobs.items() if name != "hog"}  # That one has no torch.


def test_a_wrong_set_up_is_named_by_doctor_and_in_the_log(cluster, jobs, request):
    right = cluster.get(DAEMON, "--namespace", HOME)["spec"]["template"]["spec"]
    own = ("socket", "state")  # So that they leave the real daemon alone.
    right["volumes"] = [{"name": v["name"], "emptyDir": {}} if v["name"] in own else v for v in right["volumes"]]
    specs = {lack: copy.deepcopy(right) for lack in ("hostPID", "cgroups", "PERFMON", "pod labels")}
    specs["hostPID"]["hostPID"] = False
    (container,) = specs["cgroups"]["containers"]
    container["volumeMounts"] = [each for each in container["volumeMounts"] if each["name"] != "cgroups"]
    specs["PERFMON"]["containers"][0]["securityContext"]["capabilities"]["add"] = ["BPF"]
    specs["pod labels"] |= {"serviceAccount": "default", "serviceAccountName": "default"}
    names = {lack: "no-" + lack.lower().replace(" ", "-") for lack in specs}
    request.addfinalizer(lambda: cluster.kubectl("delete", "pods", "--namespace", HOME, *names.values()))
    cluster.apply(
        *(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": names[lack], "namespace": HOME}, "spec": spec}
            for lack, spec in specs.items()
        )
    )
    for lack, name in names.items():
        said = "guessed from its name" if lack == "pod labels" else f"pod lacks {lack}"
        cluster.wait_for(lambda n=name, s=said: s in cluster.kubectl("logs", "-n", HOME, n, check=False).stdout)
        checks = json.loads(in_daemon(cluster, "doctor", "--json", target=name))["checks"]
        assert [each for each in specs if f"service {each}" in checks] == [lack], checks
        assert "pod" in checks[f"service {lack}"]["remedy"] and not re.search("systemctl|--cap-add", str(checks))


def test_a_pod_killed_at_its_memory_limit_reads_so_after_a_rollout(cluster, jobs, shared):
    (shared / "grow").touch()
    cluster.wait_for(lambda: journal(cluster)["hog"]["ended"])
    cluster.kubectl("delete", "pod", "hog", "--namespace", TEAM)
    before = json.loads(cluster.cli("status", "--json").stdout)["pid"]
    assert "unexpected error" not in cluster.kubectl("logs", "--namespace", HOME, DAEMON).stdout
    cluster.kubectl("rollout", "restart", "--namespace", HOME, DAEMON)
    cluster.kubectl("rollout", "status", "--namespace", HOME, DAEMON)
    status = json.loads(in_daemon(cluster, "status", "--json"))
    assert status["pid"] != before and status["host"] == NODE
    assert journal(cluster)["hog"]["ended"]["how"] == "out_of_memory"
    cluster.wait_for(lambda: stepping(cluster).keys() == jobs.keys() - {"hog"})


def test_a_stock_job_is_captured_with_the_ebpf_program_that_an_earlier_pod_compiled(cluster, jobs, tmp_path):
    def cached():
        return cluster.run(["find", "/var/lib/profiler-daemon", "-name", "ebpf-*.program", "-printf", "%i %T@"]).stdout

    compiled = cluster.wait_for(cached)
    cluster.install_chart(HOME, **VALUES, stockKineto={"enabled": True})
    folder = f"{SOCKET_FOLDER}/kineto"
    variables = {"KINETO_USE_DAEMON": 1, "KINETO_IPC_SOCKET_DIR": folder}
    cluster.apply(pod("stock", [PYTHON, "-c", STOCK], namespace=TEAM, env=variables, socket=False, shared=folder))
    cluster.wait_for(lambda: "imported" in cluster.kubectl("logs", "-n", TEAM, "stock", check=False).stdout)
    pid = cluster.wait_for(lambda: [each["pid"] for each in named_jobs(cluster) if each["kind"] == "stock"])[0]
    path = in_daemon(cluster, "trace", "--pid", pid, "--duration", "1s", "--timeout", "2m", "-o", "/tmp/stock").strip()
    (tmp_path / "trace.json").write_text(cluster.kubectl("exec", "-n", HOME, DAEMON, "--", "cat", path).stdout)
    trace = Trace(tmp_path / "trace.json")
    assert trace.summary["pod"]["name"] == "stock" and trace.slices("aten::sum") and trace.slices("Blocked: timer")
    assert cached() == compiled


def test_uninstalling_leaves_no_process(cluster, jobs):
    daemon = daemon_pod(cluster)

    def its_processes():
        return cluster.run(
            ["sh", "-c", f"grep -ls {daemon['metadata']['uid']} /proc/[0-9]*/cgroup"], check=False
        ).stdout

    assert its_processes()
    cluster.run(["helm", "uninstall", "profiler-daemon", "--namespace", HOME])
    cluster.wait_for(lambda: not its_processes())
    assert "daemon.sock" not in cluster.run(["ls", SOCKET_FOLDER]).stdout
    left = cluster.get("daemonsets,configmaps,serviceaccounts,clusterroles,clusterrolebindings", "--all-namespaces")
    assert [each["kind"] for each in left["items"] if "profiler-daemon" in each["metadata"]["name"]] == []
    running = cluster.get("pods", "--namespace", TEAM, "--field-selector=status.phase=Running")["items"]
    assert {each["metadata"]["name"] for each in running} >= jobs.keys() - {"hog"}
