"""What the Helm chart renders. tests/kubernetes/test_cluster.py installs it."""

import json
import re

import pytest
import yaml

from profiler_daemon import __version__
from profiler_daemon.config import loader
from support import ROOT, needs_program, run
from support.kubernetes import CHART, TOOLS, needs_helm
from support.manual import blocks, code_in, prose
from support.prometheus import DEPLOY

pytestmark = needs_helm

PAGE = ROOT / "docs/kubernetes.md"
ON = {"enabled": True}
EVERYTHING = {
    "metrics": ON | {"port": 9000, "annotations": True, "podMonitor": ON},
    "hostNetwork": True,
    **dict.fromkeys(("alerts", "dashboard", "nvidia", "stockKineto"), ON),
}


def helm(*words, values, **options):
    return run([TOOLS / "helm", *words, CHART, "--values=-"], input=json.dumps(values), **options)


def render(values, release="profiler-daemon", namespace="profiling"):
    """By kind, with the suffix of its name if it has one."""
    text = helm("template", release, "--namespace", namespace, values=values).stdout
    found = filter(None, yaml.safe_load_all(text))
    return {each["kind"] + each["metadata"]["name"].rpartition("profiler-daemon")[2]: each for each in found}


def pod_of(rendered):
    template = rendered["DaemonSet"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    return template["metadata"], template["spec"], container


def settings(rendered, folder):
    (folder / "config.yaml").write_text(rendered["ConfigMap"]["data"]["config.yaml"])
    return loader.load(folder / "config.yaml")


@pytest.fixture(scope="module")
def default():
    return render({})


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["default", "everything"])
def test_lint_passes(values):
    helm("lint", "--strict", values=values)


def test_with_no_values_the_daemon_has_only_the_rights_that_it_needs(default, tmp_path):
    _, spec, container = pod_of(default)
    assert default.keys() == {"DaemonSet", "ConfigMap", "ServiceAccount", "ClusterRole", "ClusterRoleBinding"}
    assert container["securityContext"] == {
        "runAsUser": 0,
        "privileged": False,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"], "add": ["PERFMON", "BPF"]},
    }
    assert spec["securityContext"] == {"seccompProfile": {"type": "RuntimeDefault"}}
    assert spec["hostPID"] and "hostNetwork" not in spec and "ports" not in container
    assert default["ClusterRole"]["rules"] == [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]
    paths = {each["name"]: each["hostPath"]["path"] for each in spec["volumes"] if "hostPath" in each}
    assert {
        paths[each["name"]]: each.get("readOnly") for each in container["volumeMounts"] if each["name"] in paths
    } == {
        "/run/profiler-daemon": None,
        "/var/lib/profiler-daemon": None,
        "/sys/fs/cgroup": True,
        "/var/log/containers": True,
    }
    found = settings(default, tmp_path)
    assert (found.kineto.enabled, found.prometheus.listen, found.state_dir) == (False, None, "/var/lib/profiler-daemon")


def test_with_no_values_it_has_probes_requests_and_a_place_on_gpu_nodes(default):
    _, spec, container = pod_of(default)
    assert {"startupProbe", "livenessProbe"} <= container.keys()
    assert container["resources"]["requests"].keys() == {"cpu", "memory"}
    assert {"key": "nvidia.com/gpu", "operator": "Exists"} in spec["tolerations"]
    assert container["image"] == f"profiler-daemon:{__version__}"


def test_values_turn_on_the_rest(default, everything, tmp_path):
    metadata, spec, container = pod_of(everything)
    found = settings(everything, tmp_path)
    assert found.kineto.enabled and found.kineto.socket_dir == "/run/profiler-daemon/kineto"
    assert container["securityContext"]["capabilities"]["add"] == ["PERFMON", "BPF", "SYS_PTRACE"]
    assert found.prometheus.listen.port == container["ports"][0]["containerPort"] == 9000
    assert metadata["annotations"]["prometheus.io/port"] == "9000"
    assert metadata["annotations"]["checksum/config"] != pod_of(default)[0]["annotations"]["checksum/config"]
    assert spec["hostNetwork"] and spec["runtimeClassName"] == "nvidia"
    assert {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "utility"} in container["env"]
    monitor = everything["PodMonitor"]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= metadata["labels"].items()
    assert endpoint["honorLabels"] and endpoint["port"] == container["ports"][0]["name"]


def test_without_rbac_it_asks_for_no_rights():
    assert render({"rbac": {"create": False}}).keys() == {"DaemonSet", "ConfigMap", "ServiceAccount"}


def test_the_dashboard_is_the_shipped_one(everything):
    (text,) = everything["ConfigMap-dashboard"]["data"].values()
    assert text == (ROOT / "deploy/grafana/dashboard.json").read_text()


@needs_program("promtool", "prometheus")
def test_the_rules_are_the_shipped_ones_with_a_remedy_for_pods(everything, tmp_path):
    def expressions(groups):
        return [rule["expr"] for group in groups for rule in group["rules"]]

    spec = everything["PrometheusRule"]["spec"]
    shipped = [yaml.safe_load((DEPLOY / f"{kind}-rules.yml").read_text())["groups"] for kind in ("recording", "alert")]
    assert expressions(spec["groups"]) == expressions(shipped[0] + shipped[1])
    assert "systemctl" not in str(spec)
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(spec))
    run(["promtool", "check", "rules", tmp_path / "rules.yml"])


@pytest.mark.parametrize("odd", ["a: 'b' \"c\" \\ #d\n---\nkind: {{ .Release.Name }} $(e) %s <é>\t", "true", "010"])
def test_odd_values_stay_text(everything, odd):
    labels = {"labels": {"odd": odd}}
    values = EVERYTHING | {
        "image": {"repository": odd, "tag": odd, "pullPolicy": odd},
        "config": {"operators": odd},
        "metrics": ON | {"podMonitor": ON | labels | {"interval": odd}},
        "alerts": ON | labels,
        "dashboard": ON | labels,
        "nvidia": ON | {"runtimeClassName": odd},
        "priorityClassName": odd,
        **dict.fromkeys(("podLabels", "podAnnotations", "nodeSelector"), labels["labels"]),
        **dict.fromkeys(("command", "extraCapabilities"), (odd,)),
        **dict.fromkeys(("extraEnv", "extraVolumes", "extraVolumeMounts", "imagePullSecrets"), ({"name": odd},)),
    }
    rendered = render(values, release="123", namespace="456")
    metadata, spec, container = pod_of(rendered)
    assert rendered.keys() == everything.keys()
    assert (metadata["labels"]["app.kubernetes.io/instance"], rendered["DaemonSet"]["metadata"]["namespace"]) == (
        "123",
        "456",
    )
    assert container["image"] == f"{odd}:{odd}"
    assert {
        yaml.safe_load(rendered["ConfigMap"]["data"]["config.yaml"])["operators"],
        rendered["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["interval"],
        *(
            rendered[kind]["metadata"]["labels"]["odd"]
            for kind in ("PodMonitor", "PrometheusRule", "ConfigMap-dashboard")
        ),
        *(each["odd"] for each in (metadata["labels"], metadata["annotations"], spec["nodeSelector"])),
        *(spec[key] for key in ("runtimeClassName", "priorityClassName")),
        *(each[-1]["name"] for each in (container["env"], container["volumeMounts"], spec["volumes"])),
        spec["imagePullSecrets"][0]["name"],
        container["imagePullPolicy"],
        container["command"][0],
        container["livenessProbe"]["exec"]["command"][0],
        container["securityContext"]["capabilities"]["add"][-1],
    } == {odd}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"metrics": {"enable": True}}, "enable"),
        ({"metrics": {"podMonitor": ON}}, "Set metrics.enabled"),
        ({"config": {"kineto": ON}}, "Set stockKineto.enabled"),
        ({"config": {"prometheus": {"listen": ":1"}}}, "metrics.port"),
    ],
)
def test_a_wrong_value_is_named(values, words):
    done = helm("template", values=values, check=False)
    assert done.returncode and words in done.stderr


def test_the_manual_has_each_value_and_its_example_renders(tmp_path):
    named = {re.split(r"\W", code)[0] for code in code_in(prose(PAGE))}
    assert yaml.safe_load((CHART / "values.yaml").read_text()).keys() <= named
    assert settings(render(yaml.safe_load(blocks(PAGE, "yml")[0])), tmp_path).prometheus.listen


def test_the_images_context_holds_each_folder_that_the_package_links_to():
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert {path.resolve().name for path in (ROOT / "src/profiler_daemon").iterdir() if path.is_symlink()} <= kept


def test_a_tag_may_be_a_number():
    _, _, container = pod_of(render({"image": {"tag": 20300131}}))
    assert container["image"] == "profiler-daemon:20300131"
